"""Which scan a CT is, and which scan a mask belongs to."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.belonging import require_on_scan, same_scan
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.grid import Grid, box_between
from nnunet_pelvic.geometry.volume import Mask, Volume

GRID = Grid((10, 40, 44), (3, 2, 2), (-40, -40, 100))
BOX = box_between((2, 8, 10), (8, 30, 34))


def scan(seed, grid=GRID):
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=grid.shape), 2)
    return Volume(np.clip(texture / texture.std() * 600, -1024, 3000).astype(np.int16), grid)


def full(grid):
    return Mask(np.ones(grid.shape, bool), grid)


def test_the_digest_never_changes():
    values = np.arange(2 * 256 * 256).reshape(2, 256, 256) % 3500 - 1200
    assert scan_digest(Volume(values, Grid(values.shape, (1, 1, 1)))) == "9fb5c9a8818e577cafc33d47cd546ada"


def test_the_digest_ignores_orientation_type_position_and_padding():
    ct = scan(0)
    copies = [
        ct.reoriented([(1, 0, 0), (0, 0, -1), (0, -1, 0)]),
        Volume(ct.array.astype(float), replace(GRID, origin=(0, 0, 0))),
        Volume(np.where(ct.array < -1000, -3024, ct.array), GRID),
    ]
    assert {scan_digest(copy) for copy in copies} == {scan_digest(ct)}


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_an_evened_copy_has_the_digest_of_its_original(dtype):
    ct = scan(0, Grid.from_planes([0, 2, 4, 7, 10, 13], Grid((1, 300, 260), (1, 1, 1))))
    assert scan_digest(Volume(ct.array.astype(dtype), ct.grid).evened()) == scan_digest(ct)


def test_scans_that_differ_on_one_slice_have_different_digests():
    ct = scan(0)
    other = ct.array.copy()
    other[3, 20, 20] += 1
    assert scan_digest(Volume(other, GRID)) != scan_digest(ct)


def test_a_cropped_or_resampled_copy_is_the_same_scan():
    ct = scan(0)
    assert same_scan(ct, ct.crop(BOX))
    assert same_scan(ct.on(GRID.with_shape((15, 30, 33))), ct)


def test_another_patient_on_the_same_grid_is_not_the_same_scan():
    assert not same_scan(scan(0), scan(1))


def test_one_outline_with_other_organs_is_not_the_same_scan():
    other = scan(0).array.copy()
    other[3:6, 10:18, 10:18] += 200
    assert not same_scan(scan(0), Volume(other, GRID))


def test_the_same_image_in_another_place_is_not_the_same_scan():
    assert not same_scan(scan(0), scan(0, replace(GRID, origin=(-40, -40, 400))))


@pytest.mark.parametrize("vouched", [True, False])
@pytest.mark.parametrize("grid", [GRID, GRID.crop(BOX), GRID.with_shape((20, 80, 88))])
def test_the_scans_grid_a_box_of_it_and_finer_voxels_belong(grid, vouched):
    require_on_scan([full(grid)], GRID, "mask", vouched=vouched)


@pytest.mark.parametrize(
    "grid",
    [
        replace(GRID, origin=(-40, -40, 103)),
        replace(GRID, spacing=(3, 1, 1)),
        Grid((44, 40, 10), (1, 1, 1), (0, 0, 100)),
        Grid((6, 22, 24), (1, 1, 1)),
        Grid((20, 22, 24), (1, 1, 1), (0.3, 0.3, 84)),
    ],
    ids=["a slice higher", "other pixels", "transposed", "outside", "mostly outside"],
)
def test_a_mask_that_lost_its_position_does_not_belong(grid):
    with pytest.raises(InputError, match="lost its position"):
        require_on_scan([full(grid)], GRID, "mask")


def test_whole_slices_within_the_scan_belong_only_if_something_vouches_for_them():
    slab = full(GRID.crop(box_between((2, 0, 0), (8, 40, 44))))
    require_on_scan([slab], GRID, "mask")
    with pytest.raises(InputError, match="another scan"):
        require_on_scan([slab], GRID, "mask", vouched=False)
