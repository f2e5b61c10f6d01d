import numpy as np
import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.limits import require_plausible
from nnunet_pelvic.geometry.resample import resize_positions, sample_axes
from nnunet_pelvic.geometry.volume import Mask, Volume

FINE = Grid((64, 64, 64), (1.5, 1.5, 1.5))
CENTRES = np.random.default_rng(0).uniform(35, 60, (12, 3))
PAIRS = {
    "halved": (FINE, FINE.with_shape((32, 32, 32))),
    "quartered": (FINE, FINE.with_shape((16, 16, 64))),
    "doubled about the same centres": (Grid((32, 32, 32), (3, 3, 3)), FINE),
}


def ball(grid, centre):
    points = grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))
    return Mask.from_array(np.linalg.norm(points - centre, axis=-1) < 25, grid)


def as_mask(mask, grid):
    return mask.on(grid)


def as_codes(mask, grid):
    return Mask.from_array(Volume(mask.to_array() * np.uint8(7), mask.grid).on(grid, order=0).array, grid)


@pytest.mark.parametrize("move", [as_mask, as_codes])
@pytest.mark.parametrize("pair", PAIRS)
def test_even_ratios_neither_shift_nor_resize_labels(pair, move):
    source, target = PAIRS[pair]
    balls = [ball(source, centre) for centre in CENTRES]
    moved = [move(mask, target) for mask in balls]
    assert np.abs(np.mean([b.centre - a.centre for a, b in zip(balls, moved, strict=True)], axis=0)).max() < 0.12
    assert sum(m.volume_cc for m in moved) == pytest.approx(sum(m.volume_cc for m in balls), rel=0.01)


def test_halving_an_image_by_nearest_voxels_keeps_a_ramps_mean():
    ramp = np.arange(64.0)[:, None, None]
    halved = sample_axes(ramp, [resize_positions(64, 32), np.zeros(1), np.zeros(1)], [0, 0, 0])
    assert halved.mean() == ramp.mean()


@pytest.mark.parametrize("pair", PAIRS)
def test_masks_that_abut_still_do(pair):
    source, target = PAIRS[pair]
    whole = ball(source, CENTRES[0])
    middle = source.shape[0] // 2
    lower, upper = (
        part.on(target).to_array() for part in (whole.between(0, middle), whole.between(middle + 1, np.inf))
    )
    assert np.array_equal(lower.astype(int) + upper, whole.on(target).to_array())


def uneven(planes):
    return Grid.from_planes(planes, Grid((1, 2, 2), (1, 1, 1)))


def test_evening_keeps_true_slices_and_interpolates_between_them():
    planes = np.array([0, 2, 4, 7, 10])
    ct = Volume(np.broadcast_to(planes[:, None, None] ** 2, (5, 2, 2)).astype(np.int16), uneven(planes)).evened()
    assert ct.grid.spacing[0] == 1
    assert ct.array.dtype == np.int16
    assert ct.array[:, 0, 0].tolist() == [0, 2, 4, 10, 16, 27, 38, 49, 66, 83, 100]


def test_slices_that_only_jitter_are_not_interpolated():
    values = np.arange(16).reshape(4, 2, 2)
    assert np.array_equal(Volume(values, uneven([0, 3.1, 5.9, 9])).evened().array, values)


def test_a_last_slice_far_away_is_refused():
    with pytest.raises(InputError, match="neighbouring slices"):
        require_plausible(uneven([0, 3, 6, 9, 1e6]), "ct")
