from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.spatial.transform import Rotation

from nnunet_pelvic.case import Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.dvh import Index, compute_dvh, dvh_row, parse_indices
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume

GRID = Grid((31, 41, 41), (3, 2.5, 2.5), (-50, -50, -45))


def linear(slope, middle=30.0, grid=GRID):
    points = grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))
    return Volume((middle + points @ slope).astype(np.float32), grid)


ALONG_X, ALONG_Z = linear([0.5, 0, 0]), linear([0, 0, 0.5])


def square(z, half=10.0, x=0.0):
    return np.array([(x - half, -half, z), (x + half, -half, z), (x + half, half, z), (x - half, half, z)], dtype=float)


def prism(heights, **options):
    return Contours(tuple(square(z, **options) for z in heights))


def circle(z, radius, x=0.0):
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    return np.c_[x + radius * np.cos(angles), radius * np.sin(angles), np.full(200, z)]


def sphere(radius, step):
    return Contours(tuple(circle(z, np.sqrt(radius**2 - z**2)) for z in np.arange(-radius, radius + 0.01, step)))


CUBE = prism(range(-9, 10, 2))  # 20 mm, so 25 to 35 Gy in either field
CUBE_MASK = Mask(np.ones((10, 5, 8), bool), Grid((30, 30, 30), (2, 4, 2.5), (-13.75, -12, -15)), (3, 1, 2))


@pytest.mark.parametrize("shape", [CUBE, CUBE_MASK])
@pytest.mark.parametrize("dose", [ALONG_X, ALONG_Z])
def test_a_cube_in_a_gradient(shape, dose):
    dvh = compute_dvh(shape, dose)
    expected = {"Dmean": 30, "D95": 25.5, "D5": 34.5, "D2cc": 32.5, "Dmin": 25, "Dmax": 35, "V32Gy_cc": 2.4, "V40Gy": 0}
    assert {name: dvh[name] for name in expected} == approx(expected, abs=0.02)
    assert (dvh.volume_cc, dvh.coverage_pct, dvh["V32Gy"], dvh["D9cc"]) == (approx(8), 100, approx(30, abs=0.1), None)


@pytest.mark.parametrize("slope", [(1, 0, 0), (0, 0, 1), (0.6, 0, 0.8)])
def test_a_sphere_on_thick_slices_follows_the_cap_formula(slope):
    dvh = compute_dvh(sphere(15, 5), linear(slope, 70))
    depths = np.array([2.0, 4, 7, 12])
    assert dvh.volume_cc == approx(4 / 3 * np.pi * 1.5**3, rel=0.002)
    caps = 100 * depths**2 * (45 - depths) / (4 * 15**3)
    assert [dvh[f"V{85 - depth}Gy"] for depth in depths] == approx(caps, abs=0.25)


def test_a_leaning_tube_is_not_a_staircase():
    tube = Contours(tuple(circle(z, 5, x=0.8 * z) for z in range(-40, 41, 5)))
    dvh = compute_dvh(tube, linear([1, 0, -0.8], 100))  # 95 to 105 Gy across the tube; whole slices reach 93 and 107
    steps = Contours(tuple(circle(z + dz, 5, x=0.8 * z) for z in range(-40, 41, 5) for dz in (-2, -1, 0, 1, 2)))
    assert dvh["V105.2Gy"] < compute_dvh(steps, linear([1, 0, -0.8], 100))["V105.2Gy"] / 3
    assert dvh["V102.5Gy"] == approx(100 * (1 / 3 - np.sqrt(3) / 4 / np.pi), abs=1)


def test_holes_are_left_out_and_islands_in_them_kept():
    nested = Contours(tuple(square(z, half) for z in range(-9, 10, 2) for half in (10, 6, 2)))
    assert compute_dvh(nested, ALONG_X).volume_cc == approx((400 - 144 + 16) * 20 / 1000, rel=0.003)


@pytest.mark.parametrize("heights", [(-20, -18, -16, 16, 18, 20), (-6, -4, -2, 2, 4, 6), (-20, -18, -16, 0, 26, 28)])
def test_gaps_between_parts_are_not_filled(heights):
    dvh = compute_dvh(prism(heights), ALONG_Z)
    assert (dvh.volume_cc, dvh.mean_gy) == approx((4.8, 30 + np.mean(heights) / 2), abs=0.005)


def test_a_part_that_ends_stops_half_a_slice_on():
    parts = Contours(prism(range(0, 17, 4), half=5, x=-20).polygons + prism((0, 4), half=5, x=20).polygons)
    assert compute_dvh(parts, ALONG_X)["V30Gy_cc"] == approx(0.8, rel=0.01)


def test_uneven_slices_are_not_gaps():
    heights = (0, 2, 4, 6, 8, 10, 15, 20, 25)
    assert compute_dvh(prism(heights), ALONG_Z).volume_cc == approx(0.4 * (25 + 1 + 2.5))


@pytest.mark.parametrize("heights", [(4,), (-4, 4), (-8, 0, 8)])
@pytest.mark.parametrize(
    "source",
    [{"others": [Structure("Body", prism(range(-20, 21, 4)))]}, {"scan": Grid((11, 1, 1), (4, 1, 1), (0, 0, -20))}],
)
def test_lone_planes_are_one_slice_thick(heights, source):
    dvh = compute_dvh(prism(heights), ALONG_Z, **source)
    assert dvh.volume_cc == approx(1.6 * len(heights))
    assert ("not contoured" in dvh.note) == (len(heights) == 3)


def test_contours_on_other_planes_than_the_scan_keep_their_own_spacing():
    scan = Grid((41, 1, 1), (1, 1, 1), (0, 0, -20))
    assert compute_dvh(prism(np.arange(8) * 2.5), ALONG_Z, scan=scan).volume_cc == approx(8)


def test_an_assumed_thickness_is_stated():
    assert "thickness unknown" in compute_dvh(prism([0]), ALONG_Z).note


def test_tilted_contours():
    turn = Rotation.from_euler("xy", [20, 10], degrees=True)
    tilted = Contours(tuple(turn.apply(polygon) for polygon in CUBE.polygons))
    dvh = compute_dvh(tilted, linear(turn.apply([0, 0, 0.5]), 50))
    assert (dvh.volume_cc, dvh["D95"]) == approx((8, 45.5), abs=0.02)


def test_half_outside_the_grid_gives_lower_bounds_only():
    row = dvh_row("x", compute_dvh(prism(range(-9, 10, 2), x=51.25), ALONG_Z))
    assert (row["volume_cc"], row["coverage_pct"], row["v20gy_cc"]) == approx((8, 50, 4), abs=0.03)
    assert row["dmean_gy"] is row["d95_gy"] is row["v20gy_pct"] is None
    assert "inside the dose grid" in row["note"]


def test_a_sliver_outside_the_grid_is_stated():
    dvh = compute_dvh(prism(range(-9, 10, 2), x=41.65), ALONG_Z)
    assert (dvh.coverage_pct, dvh["Dmean"]) == approx((98, 30), abs=0.1)
    assert "inside the dose grid" in dvh.note


@pytest.mark.parametrize(
    ("shape", "note"),
    [
        (Contours(()), "not contoured"),
        (prism((0, 2), x=200), "outside the dose grid"),
        (prism((0, 2), half=0), "no area"),
    ],
)
def test_no_dose_is_never_zero_dose(shape, note):
    row = dvh_row("x", compute_dvh(shape, ALONG_X))
    assert note in row["note"]
    assert {row[index.column] for index in parse_indices()} == {None}


def test_a_uniform_dose_reaches_its_own_level():
    dvh = compute_dvh(CUBE, linear([0, 0, 0], 50))
    assert [dvh[name] for name in ("V50Gy", "V50.01Gy", "D95", "D5")] == approx([100, 0, 50, 50])


def test_a_single_hot_voxel_is_the_maximum():
    dose = replace(ALONG_X, array=np.ones(GRID.shape, np.float32))
    dose.array[15, 20, 20], dose.array[15, 20, 39] = 60, 90
    assert compute_dvh(prism(range(-40, 41, 2), half=40), dose)["Dmax"] == 60


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_a_ragged_mask_keeps_its_volume_and_centre(seed):
    voxels = np.random.default_rng(seed).random((5, 6, 7)) < 0.4
    mask = Mask.from_array(voxels, Grid((5, 6, 7), (2, 1, 1.5)))
    dvh = compute_dvh(mask, linear([0.3, 0.3, 0.3]))
    assert dvh.volume_cc == approx(voxels.sum() * 0.003)
    assert dvh.mean_gy == approx(30 + 0.3 * mask.centre.sum(), abs=0.05)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("D95", "d95_gy"),
        ("d 98 %", "d98_gy"),
        ("D0,03cc", "d0.03cc_gy"),
        ("V20", "v20gy_pct"),
        ("V4500cGy[cc]", "v45gy_cc"),
    ],
)
def test_index_names(name, column):
    assert Index.parse(name).column == column
    assert Index.parse(column) == Index.parse(name)


@pytest.mark.parametrize("name", ["V95%", "V95", "V107", "D101", "D20Gy", "mean dose"])
def test_relative_or_unknown_indices_are_refused(name):
    with pytest.raises(InputError, match=name):
        Index.parse(name)
