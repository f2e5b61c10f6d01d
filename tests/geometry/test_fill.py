import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Outline
from scipy.spatial.transform import Rotation

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry import contours
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid, triple

GRID = Grid((8, 20, 20), (3.0, 1.0, 1.0))


def square(z, low=2.5, high=12.5):
    return np.array([(low, low, z), (high, low, z), (high, high, z), (low, high, z)], dtype=float)


def counts(*polygons, grid=GRID):
    return Contours(polygons).on(grid).to_array().sum(axis=(1, 2)).tolist()


@given(st.integers(0, 10_000))
def test_random_polygons_on_tilted_grids_match_matplotlib(seed):
    rng = np.random.default_rng(seed)
    a, b, c = map(triple, Rotation.from_rotvec(rng.normal(size=3)).as_matrix())
    grid = Grid((3, 17, 23), triple(rng.uniform(0.5, 4, 3)), triple(rng.normal(0, 200, 3)), (a, b, c))
    expected, polygons = np.zeros(grid.shape, bool), []
    centres = np.indices(grid.shape[1:]).reshape(2, -1).T
    for k in rng.integers(0, 3, 5):
        corners = rng.uniform(-8, 30, (rng.integers(3, 9), 2))  # crossing themselves, each other and the edge
        expected[k] ^= Outline(corners).contains_points(centres).reshape(grid.shape[1:])
        polygons.append(grid.to_patient(np.insert(corners, 0, k, axis=1)))
    assert np.array_equal(Contours(tuple(polygons)).on(grid).to_array(), expected)


def test_an_island_in_a_hole_is_inside():
    assert counts(square(0), square(0, 4.5, 10.5), square(0, 6.5, 8.5))[0] == 100 - 36 + 4


def test_a_keyhole_through_voxel_centres_leaves_no_channel():
    outer, inner = square(0), square(0, 4.5, 10.5)
    assert counts(np.vstack([outer, outer[0], inner[0], inner[::-1]]))[0] == 100 - 36


def test_structures_that_share_an_edge_through_centres_share_no_voxel():
    whole = square(0, 2, 12)
    upper, lower = (Contours((whole[part],)).on(GRID).to_array() for part in ([0, 1, 2], [0, 2, 3]))
    assert not (upper & lower).any()
    assert (upper | lower).sum() == 100


def test_a_skipped_slice_stays_empty():
    assert counts(square(0), square(6), square(12)) == [100, 0, 100, 0, 100, 0, 0, 0]


def test_a_rounded_height_still_makes_a_hole():
    assert counts(square(3), square(3.04, 4.5, 10.5))[:3] == [0, 64, 0]


def test_uneven_slices_keep_their_own_contours():
    grid = Grid.from_planes([0, 1, 2, 7, 12], GRID)
    assert counts(square(2), square(7, 2.5, 4.5), grid=grid) == [0, 0, 100, 4, 0]


def test_contours_finer_than_the_slices_give_the_nearest_and_never_cancel():
    cone = [square(z / 5, 0.5, 0.5 + z // 5) for z in range(10, 51)]
    assert counts(*cone) == [0, 9, 36, 81, 0, 0, 0, 0]


def test_coarse_contours_between_slices_fill_their_slabs():
    assert counts(square(4), square(11.5), square(19, 2.5, 4.5)) == [0, 100, 100, 100, 100, 100, 4, 4]


def test_distant_pieces_between_slices_are_not_joined():
    assert counts(square(1), square(19)) == [100, 0, 0, 0, 0, 0, 100, 0]


def test_contours_past_the_end_do_not_reach_the_last_slice():
    assert counts(square(18), square(24), square(27)) == [0] * 6 + [100, 0]


@pytest.mark.parametrize("polygons", [(), (square(90),), (square(0, 50, 60),)])
def test_nothing_within_the_grid_gives_an_empty_mask(polygons):
    assert Contours(polygons).on(GRID).empty


def test_a_sagittal_contour_is_refused():
    with pytest.raises(InputError, match="out of the slice plane"):
        counts(square(5)[:, ::-1])


def test_too_many_crossings_are_refused(monkeypatch):
    monkeypatch.setattr(contours, "MAX_CROSSINGS", 19)
    with pytest.raises(InputError, match="limit"):
        counts(square(0))
