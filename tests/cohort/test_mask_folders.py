import json
from pathlib import PureWindowsPath

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume

HU = np.random.default_rng(0).integers(-1000, 1000, (4, 6, 8)).astype(np.int16)
INSIDE = (HU > 500).astype(np.uint8)


def save(array, file, orientation="LPS", origin=(5, -7, 11)):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing((1, 2, 3))
    image.SetOrigin(origin)
    file.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), file)
    return file


def load(file):
    return sitk.GetArrayFromImage(sitk.ReadImage(file))


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha"])
@pytest.mark.parametrize("orientation", ["RAS", "SLP"])
def test_any_format_and_orientation_reads_the_same(tmp_path, suffix, orientation):
    save(HU, tmp_path / "p" / f"ct{suffix}", orientation)
    save(INSIDE * 255, tmp_path / "p" / "masks" / f"PTV 1.5{suffix}", "RPI")
    (case,) = find_cases(tmp_path).cases
    (structure,) = case.structures()
    assert (case.name, structure.name) == ("p", "PTV 1.5")
    assert case.grid().matches(Grid((4, 6, 8), (3, 2, 1), (5, -7, 11)))
    assert np.array_equal(case.ct().array, HU)
    assert np.array_equal(structure.shape.on(case.grid()).to_array(), INSIDE)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha"])
def test_an_image_cut_short_is_refused(tmp_path, suffix):
    file = save(HU, tmp_path / f"ct{suffix}")
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(InputError, match="cannot be read"):
        find_cases(tmp_path).cases[0].ct()


@pytest.mark.parametrize("ending", ["_0000.nii.gz", ".nrrd"])
def test_a_folder_of_bare_cts_is_a_case_for_each(tmp_path, ending):
    files = [save(HU, tmp_path / f"{name}{ending}") for name in "abc"]
    assert [(case.name, case.has_ct) for case in find_cases(tmp_path).cases] == [(name, True) for name in "abc"]
    assert [case.name for case in find_cases(files[1]).cases] == ["b"]


def test_loose_masks_are_one_case_without_a_ct(tmp_path):
    for name in ("Brain", "Lens", "Orbit"):
        save(INSIDE.astype(np.float32), tmp_path / "p" / f"{name}.nrrd")
    (case,) = find_cases(tmp_path).cases
    assert (case.has_ct, [s.name for s in case.structures()]) == (False, ["Brain", "Lens", "Orbit"])


@pytest.mark.parametrize(
    ("array", "origin", "cause"),
    [(INSIDE + (HU > 800), (5, -7, 11), "label map"), (INSIDE, (0, 0, 9), "lost its position")],
)
def test_a_label_map_or_a_misplaced_mask_is_refused(tmp_path, array, origin, cause):
    save(HU, tmp_path / "ct.nii.gz")
    save(array, tmp_path / "masks" / "A.nii.gz", origin=origin)
    with pytest.raises(InputError, match=cause):
        find_cases(tmp_path).cases[0].structures()


def test_awkward_names_come_back_exactly_from_files_that_every_system_accepts(tmp_path):
    names = ["a/b", "a_b", "A_B", "a_b", "../x", "CON", "nul.1", "z: <5%?", ".", "é" * 200, "e\u0301", "é", "a_b-2"]
    grid = Grid((1, 1, len(names)), (1, 1, 1))
    masks = [Mask.from_array(row[None, None], grid) for row in np.eye(len(names))]
    write_mask_folder(Case("p", structures=tuple(map(Structure, names, masks))), tmp_path / "p")
    files = [file.name for file in (tmp_path / "p" / "masks").iterdir()]
    assert len({name.casefold() for name in files}) == len(names)
    assert not any(PureWindowsPath(name).is_reserved() or set(name) & set('<>:"/\\|?*') for name in files)
    found = sorted(find_cases(tmp_path).cases[0].structures(), key=lambda structure: structure.shape.start)
    assert [structure.name for structure in found] == names


def test_a_legend_from_a_newer_release_is_refused(tmp_path):
    save(INSIDE, tmp_path / "masks" / "A.nii.gz")
    (tmp_path / "structures.json").write_text(json.dumps({"format_version": 2, "masks": {}}))
    with pytest.raises(InputError, match="newer release"):
        find_cases(tmp_path).cases[0].structures()


def test_overwriting_leaves_no_stale_mask_or_dose(tmp_path):
    ct = Volume(HU, Grid(HU.shape, (1, 1, 1)))
    mask = Mask.from_array(INSIDE, ct.grid)
    write_mask_folder(Case("p", ct, (Structure("Old", mask),), ct), tmp_path)
    write_mask_folder(Case("p", ct, (Structure("New", mask),)), tmp_path, overwrite=True)
    assert sorted(file.name for file in tmp_path.rglob("*.gz")) == ["New.nii.gz", "ct.nii.gz"]


def test_masks_writes_ct_dose_and_each_roi_that_has_voxels(cli, export, tmp_path):
    rois = [("Bladder", export.squares()), ("Empty", [])]
    export.save(tmp_path / "in", export.structure_set(rois), *export.plan_and_dose("A", 10))
    outcome = cli("masks", tmp_path / "in", "-o", tmp_path / "out")
    expected = np.zeros((5, 8, 12))
    expected[1:3, 2:5, 5:9] = 1
    assert outcome.status == 0 and "Empty" in outcome.err
    assert [file.name for file in (tmp_path / "out" / "masks").iterdir()] == ["Bladder.nii.gz"]
    assert np.array_equal(load(tmp_path / "out" / "masks" / "Bladder.nii.gz"), expected)
    assert np.array_equal(load(tmp_path / "out" / "ct.nii.gz"), export.hu)
    assert load(tmp_path / "out" / "dose.nii.gz").max() == 10
    assert "already exists" in cli("masks", tmp_path / "in", "-o", tmp_path / "out").err


def test_masks_keeps_every_true_plane_of_uneven_slices(cli, new_export, tmp_path):
    export = new_export(z=(0, 2, 4, 7, 10))
    export.save(tmp_path / "in", export.structure_set([("A", export.squares([4, 7]))]))
    assert cli("masks", tmp_path / "in", "-o", tmp_path / "out").status == 0
    assert np.array_equal(load(tmp_path / "out" / "ct.nii.gz")[export.z], export.hu)
    assert load(tmp_path / "out" / "masks" / "A.nii.gz").any(axis=(1, 2)).nonzero()[0].tolist() == [4, 5, 6, 7, 8]


def test_masks_goes_on_past_a_bad_patient_and_fails_at_the_end(cli, export, new_export, tmp_path):
    new_export("P2").save(tmp_path / "in" / "anna")
    export.save(tmp_path / "in" / "bo", export.structure_set())
    outcome = cli("masks", tmp_path / "in", "-o", tmp_path / "out")
    assert outcome.status == 1 and "no structure set" in outcome.err
    assert [folder.name for folder in (tmp_path / "out").iterdir()] == ["bo"]
