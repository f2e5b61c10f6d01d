import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.path import Path as Polygon

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.keyholes import join_holes
from nnunet_pelvic.geometry.trace import trace, trace_mask
from nnunet_pelvic.geometry.volume import Mask, Volume

SHAPE = (1, 13, 14)
GRID = Grid(SHAPE, (3.0, 0.9, 1.3), (-7.0, 11.0, 40.0))
seeds = st.integers(0, 2**32 - 1)


def rings_of(contours, grid=GRID):
    return [grid.to_index(polygon)[:, 1:] for polygon in contours.polygons]


def filled(rings):
    """Even-odd at voxel centres, by Matplotlib."""
    centres = np.argwhere(np.ones(SHAPE[1:]))
    inside = [Polygon(np.vstack([ring, ring[:1]])).contains_points(centres) for ring in rings]
    return (sum(inside, np.zeros(len(centres), int)) % 2 == 1).reshape(SHAPE)


def area(ring):
    return (ring[:, 1] @ np.roll(ring[:, 0], -1) - ring[:, 0] @ np.roll(ring[:, 1], -1)) / 2


def noise(seed):
    random = np.random.default_rng(seed)
    field = random.normal(size=SHAPE) + random.uniform(-1, 1.5)
    return field.round() if seed % 2 else field


@given(seeds)
def test_a_traced_mask_is_exact_at_voxel_centres_and_in_area(seed):
    voxels = noise(seed) > 0
    rings = rings_of(trace_mask(Mask.from_array(voxels, GRID)))
    assert np.array_equal(filled(rings), voxels)
    assert sum(map(area, rings)) == pytest.approx(voxels.sum())


def test_a_rectangle_has_its_four_corners_only():
    (ring,) = rings_of(trace_mask(Mask(np.ones((1, 3, 5), bool), GRID, (0, 2, 4))))
    assert ring == pytest.approx(np.array([[1.5, 3.5], [1.5, 8.5], [4.5, 8.5], [4.5, 3.5]]))


def test_voxels_that_touch_diagonally_get_a_square_each():
    voxels = np.indices((1, 4, 4)).sum(axis=0) % 2 == 0
    assert [len(polygon) for polygon in trace_mask(Mask(voxels, GRID)).polygons] == [4] * 8


@given(arrays(np.float32, SHAPE, elements=st.floats(width=32)), st.sampled_from([0.0, 0.5, -3.0]))
def test_a_smooth_outline_agrees_with_the_threshold_for_any_values(field, level):
    rings = rings_of(trace(Volume(field, GRID), level))
    assert np.array_equal(filled(rings), field > level)
    assert all(len(ring) >= 3 for ring in rings)


def test_a_smooth_outline_finds_a_circle_between_voxels_with_few_points():
    grid = Grid((1, 80, 80), (3.0, 1.0, 1.0))
    rows, columns = np.indices(grid.shape)[1:]
    (ring,) = rings_of(trace(Volume(30.3 - np.hypot(rows - 40.2, columns - 39.6), grid)), grid)
    assert np.abs(np.hypot(*(ring - (40.2, 39.6)).T) - 30.3).max() < 0.07
    assert abs(area(ring)) == pytest.approx(np.pi * 30.3**2, rel=0.002)
    assert len(ring) < 120  # it crosses grid lines 242 times


def test_a_smooth_outline_closes_on_the_edge_of_its_box():
    (ring,) = rings_of(trace(Volume(np.full(SHAPE, 9.0), GRID)))
    assert np.array([ring.min(axis=0), ring.max(axis=0)]) == pytest.approx(np.array([[-0.5, -0.5], [12.5, 13.5]]))


def test_nothing_inside_gives_no_contours():
    assert trace(Volume(np.zeros(SHAPE), GRID)).empty
    assert trace_mask(Mask.from_array(np.zeros(SHAPE), GRID)).empty


@given(seeds, st.booleans())
def test_keyholes_keep_the_voxels_and_the_area_and_leave_no_hole(seed, smooth):
    field = noise(seed)
    rings = rings_of(trace(Volume(field, GRID)) if smooth else trace_mask(Mask.from_array(field > 0, GRID)))
    joined = join_holes(rings)
    assert np.array_equal(filled(joined), field > 0)
    assert sum(abs(area(ring)) for ring in joined) == pytest.approx(abs(sum(map(area, rings))), abs=1e-3)


def test_keyholes_need_no_particular_direction_and_spare_islands():
    squares = [np.array([[a, a], [a, b], [b, b], [b, a]], float) for a, b in ((0, 10), (2, 8), (4, 6))]
    assert [abs(area(ring)) for ring in join_holes(squares)] == [100 - 36, 4]
