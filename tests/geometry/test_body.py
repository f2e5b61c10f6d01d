import tracemalloc

import numpy as np
import pytest

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Volume

GRID = Grid((24, 150, 260), (5.0, 1.5, 1.5))
K, Y, X = np.ogrid[:24, :150, :260]


def ellipse(y, x, height, width):
    return np.broadcast_to(((Y - y) / height) ** 2 + ((X - x) / width) ** 2 <= 1, GRID.shape)


LEGS = (ellipse(70, 92, 30, 32) | ellipse(70, 168, 30, 32)) & (K < 8)
TRUNK = ellipse(75, 130, 50, 80) & (Y < 120) & (K >= 8)


def outline(*parts):
    ct = np.full(GRID.shape, -1000, np.int16)
    for where, hu in parts:
        ct[np.broadcast_to(where, GRID.shape)] = hu
    return body_mask(Volume(ct, GRID)).to_array()


def test_both_legs_and_an_arm_apart_are_kept():
    patient = LEGS | TRUNK | (ellipse(60, 238, 14, 14) & (K > 15))
    assert np.array_equal(outline((patient, 20)), patient)


@pytest.mark.parametrize("patient", [LEGS | TRUNK, TRUNK[-1]], ids=["touching in part", "touching throughout"])
@pytest.mark.parametrize("hu", [0, 400])
def test_the_couch_is_left_out_where_the_patient_lies_on_it(patient, hu):
    shell = (abs(X - 130) < 125) & (((Y >= 120) & (Y < 122)) | ((Y >= 140) & (Y < 142)))
    rails = (abs(abs(X - 130) - 120) < 5) & (Y >= 120) & (Y < 142)
    assert np.array_equal(outline((shell | rails, hu), (patient, 20)), np.broadcast_to(patient, GRID.shape))


def test_gas_and_lungs_that_reach_the_end_of_the_scan_are_inside():
    lungs = (ellipse(75, 95, 30, 25) | ellipse(75, 165, 30, 25)) & (K > 15)
    assert np.array_equal(outline((TRUNK, 20), (lungs, -850), (ellipse(50, 130, 8, 8), -1000)), TRUNK)


def test_a_lung_behind_a_thin_wall_is_inside():
    lung = ellipse(75, 130, 47, 77) & (X > 150) & (Y < 110) & (K > 15)
    assert np.array_equal(outline((TRUNK, 20), (lung, -850)), TRUNK)


@pytest.mark.parametrize(("half_width", "slices"), [(2, K > 8), (9, abs(K - 15) < 2)], ids=["nostril", "open mouth"])
def test_an_airway_that_opens_to_the_outside_is_inside(half_width, slices):
    throat = ellipse(60, 130, 10, 10) & (K > 8)
    opening = (abs(X - 130) <= half_width) & (Y < 60) & slices
    assert outline((TRUNK, 20), (throat | opening, -1000))[throat].all()


def test_an_ear_is_kept_and_a_dense_object_beside_the_patient_is_not():
    ear = (abs(Y - 75) < 2) & (X > 205) & (X < 228) & (abs(K - 15) < 3)
    block = (abs(Y - 30) < 10) & (abs(X - 25) < 10) & (K > 15)
    assert np.array_equal(outline((TRUNK | ear, 0), (block, 900)), TRUNK | ear)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 2), (40, 2, 64), (3, 64, 64)])
@pytest.mark.parametrize("hu", [-1000, 0, 1500])
def test_a_uniform_image_is_all_body_or_all_air(shape, hu):
    found = body_mask(Volume(np.full(shape, hu, np.float32), Grid(shape, (3.0, 1.0, 1.0))))
    assert (found.to_array() == (hu > -1000)).all()


def test_a_real_pelvis_has_two_legs_all_its_organs_and_no_couch(data):
    from scipy.ndimage import label

    (case,) = find_cases(data / "pelvis-raystation-b").cases
    ct = case.ct()
    body = body_mask(ct)
    voxels = body.to_array()
    assert label(voxels[0])[1] == 2
    assert body.box[1].stop < 396  # the couch fills the rows from there on
    for structure in case.structures():
        mask = structure.shape.on(ct.grid)
        share = voxels[mask.box][mask.voxels].mean()
        if structure.kind == "EXTERNAL":
            assert share > 0.995 and body.volume_cc == pytest.approx(mask.volume_cc, rel=0.005)
        else:
            assert share == 1, structure.name


@pytest.mark.parametrize("patient", ["pt_293", "pt_304", "pt_333"])
def test_a_partly_blanked_scan_keeps_every_organ(data, patient):
    (case,) = find_cases(data / "head-neck-cohort" / "test" / patient).cases
    body = body_mask(case.ct())
    for structure in case.structures():
        mask = structure.shape
        assert body.within(mask.box)[mask.voxels].mean() > 0.995, structure.name


def test_the_outline_of_a_long_scan_needs_less_memory_than_its_ct():
    y, x = np.ogrid[-128:128, -128:128]
    plane = np.where(np.hypot(x, 1.5 * y) < 100, 0, -1000).astype(np.int16)
    ct = Volume(np.repeat(plane[None], 200, axis=0), Grid((200, 256, 256), (1, 1, 1)))
    tracemalloc.start()
    body_mask(ct)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * ct.array.nbytes
