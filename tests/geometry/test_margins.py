from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from benchmarks import analytic
from benchmarks.analytic import GRIDS, box, draw_box, draw_sphere, largest_error, sphere
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.margins import with_margin
from nnunet_pelvic.geometry.solid import Solid
from nnunet_pelvic.geometry.trace import trace
from nnunet_pelvic.geometry.volume import Volume

GRID = GRIDS["2 x 2 x 3 mm"]  # its slices lie at multiples of 3 mm, from -51 to 54


def ball(centre, radius, grid=GRID):
    return Solid.of(draw_sphere(centre, radius, grid), grid)


def block(low, high):
    return Solid.of(draw_box(low, high, GRID), GRID)


@pytest.mark.parametrize(("name", "seed"), [("2 x 2 x 3 mm", 1), ("uneven", 2)])
def test_spheres_and_boxes_lie_within_half_a_millimetre(name, seed):
    for job, solid, truth in analytic.random_jobs(np.random.default_rng(seed), GRIDS[name]):
        assert largest_error(solid.contours(), truth, GRIDS[name]) < 0.5, job


@pytest.mark.parametrize("height", [0.05, 0.7, 1.5, 2.9])
def test_a_pole_is_found_wherever_it_lies_between_slices(height):
    centre = (1.3, -2.1, height)
    assert largest_error(with_margin([ball(centre, 15)], 4).contours(), sphere(centre, 19), GRID) < 0.3


def test_a_margin_on_one_side_leaves_the_others():
    grown = with_margin([block((-20, -15, -13.5), (21, 13, 16.5))], [(0, 0), (0, 9), (0, 0)])
    assert largest_error(grown.contours(), box((-20, -15, -13.5), (21, 22, 16.5)), GRID) < 0.3


def test_one_side_may_grow_while_another_shrinks():
    moved = with_margin([block((-20, -15, -13.5), (21, 13, 16.5))], [(-4, 6), (0, 0), (0, -5)])
    assert largest_error(moved.contours(), box((-16, -15, -13.5), (27, 13, 11.5)), GRID) < 0.5


def test_sides_are_the_patients_on_a_turned_grid():
    cos, sin = np.cos(0.4), np.sin(0.4)
    turned = replace(GRID, axes=((0, 0, 1), (-sin, cos, 0), (cos, sin, 0)))
    points = np.concatenate(with_margin([ball((0, 0, 1), 12, turned)], [(0, 8), (3, 0), (0, 0)]).contours().polygons)
    assert [*points.min(axis=0)[:2], *points.max(axis=0)[:2]] == pytest.approx([-12, -15, 20, 12], abs=0.3)


def test_a_terrace_stays_half_way_between_its_slices():
    lower, upper = ((-30, -30, -19.5), (30, 30, 1.5)), ((-10, -10, 1.5), (10, 10, 22.5))
    grown = with_margin([block(*lower) | block(*upper)], 4)
    assert largest_error(grown.contours(), lambda p: np.minimum(box(*lower)(p), box(*upper)(p)) - 4, GRID) < 0.3


def test_a_piece_ends_in_its_own_pole_beside_one_that_goes_on():
    small, large = ((-25, 0, 0.4), 10), ((18, 0, 0), 25)
    grown = with_margin([ball(*small) | ball(*large)], 3)
    assert largest_error(grown.contours(), lambda p: np.minimum(sphere(*small)(p), sphere(*large)(p)) - 3, GRID) < 0.4


def test_a_cavity_closes_in_as_the_outside_grows():
    centre = (0.4, 0.2, 1.0)
    grown = with_margin([ball(centre, 30) - ball(centre, 15)], 4)
    assert largest_error(grown.contours(), analytic.wall(sphere(centre, 34), 23), GRID) < 0.4


def test_a_wall_has_no_lid_where_the_scan_cuts_the_structure():
    tube = with_margin([block((-20, -20, 10.5), (20, 20, 500))], 0, 3)
    assert largest_error(tube.contours(), analytic.wall(box((-20, -20, 10.5), (20, 20, 500)), 3), GRID) < 0.3


def test_shrinking_past_the_middle_leaves_nothing():
    assert with_margin([ball((0, 0, 1), 8)], -9).empty


def test_a_single_contour_stands_for_its_slice():
    slab = ((-10, -10, 1.5), (10, 10, 4.5))
    assert largest_error(with_margin([block(*slab)], 5).contours(), analytic.grown(box(*slab), 5), GRID) < 0.3


def test_a_scan_of_one_slice_gets_its_margin_in_plane():
    one = Grid((1, 50, 50), (3, 1, 1), (-25, -25, 0))
    assert with_margin([ball((0, 0, 0), 10, one)], 5, 2).volume_cc == pytest.approx(np.pi * 56 * 3e-3, rel=0.02)


def test_a_masks_margin_starts_from_its_surface_and_not_its_voxel_centres():
    centre = (0.7, -0.4, 1.1)
    mask = draw_sphere(centre, 20, GRID).on(GRID)
    points = np.concatenate(with_margin([Solid.of(mask, GRID)], 5).contours().polygons)
    assert abs(sphere(centre, 25)(points).mean()) < 0.3
    assert np.array_equal(Solid.of(mask, GRID).contours().on(GRID).to_array(), mask.to_array())


@pytest.mark.parametrize("seed", range(2))
def test_a_tangle_of_loops_grows_at_least_and_at_most_as_its_points_say(seed):
    grid = Grid.from_planes([0, 3, 6, 8, 10, 15, 18, 21], Grid((1, 40, 40), (3, 1.5, 1.5)))
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=grid.shape), (0.5, 2, 2))
    loops = trace(Volume(noise, grid), noise.std())
    centres = grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))
    points = np.concatenate([*loops.polygons, centres[loops.on(grid).to_array()]])
    distances = KDTree(points).query(centres)[0]
    grown = with_margin([Solid.of(loops, grid)], 4).contours().on(grid).to_array()
    assert grown[distances < 4 - 0.2].all()
    assert not grown[distances > 4 + 5].any()  # the surface may reach almost to the next slice


def test_nested_keyhole_and_crossing_outlines_are_filled_even_odd():
    outer, inner = [(0, 0), (20, 0), (20, 20), (0, 20)], [(5, 5), (5, 15), (15, 15), (15, 5)]
    bow = [(0, 0), (20, 20), (20, 0), (0, 20)]
    for rings, area in ([outer, inner], 300), ([[*outer, outer[0], *inner, inner[0]]], 300), ([bow], 200):
        shape = Contours(tuple(np.array([(x, y, 0.0) for x, y in ring]) for ring in rings))
        assert Solid.of(shape, GRID).volume_cc == pytest.approx(area * 3 / 1000)


def test_subtracting_a_structure_from_its_rounded_copy_leaves_no_slivers():
    original = ball((0.3, 0.1, 1), 20)
    assert (original - Solid.of(original.contours(), GRID)).empty
