from math import inf

import numpy as np
import pytest
import surface_distance
from hypothesis import given
from hypothesis import strategies as st

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.metrics import compare, meets_tg132
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")
GRID = Grid((40, 60, 60), (2.0, 1.0, 1.0))


def block(start, size, grid=GRID):
    return Mask(np.ones(size, bool), grid, start)


def assert_equals_library(metrics, a, b):
    box = Mask.union([a, b]).box
    found = surface_distance.compute_surface_distances(a.within(box), b.within(box), a.grid.spacing)
    directed = surface_distance.compute_average_surface_distance(found)
    areas = found["surfel_areas_gt"].sum(), found["surfel_areas_pred"].sum()
    assert metrics.dsc == pytest.approx(surface_distance.compute_dice_coefficient(a.within(box), b.within(box)))
    assert metrics.hd95_mm == pytest.approx(surface_distance.compute_robust_hausdorff(found, 95))
    assert metrics.msd_mm == pytest.approx(np.mean(directed))
    assert metrics.mda_mm == pytest.approx(np.average(directed, weights=areas))
    assert metrics.surface_dsc == pytest.approx(surface_distance.compute_surface_dice_at_tolerance(found, 2))


@given(st.integers(0, 2**32))
def test_random_masks_score_as_in_the_library(seed):
    rng = np.random.default_rng(seed)
    grid = Grid((7, 9, 8), tuple(rng.uniform(0.5, 4, 3)))
    a, b = (Mask.from_array(rng.random(grid.shape) < rng.uniform(0.05, 0.95), grid) for _ in range(2))
    assert_equals_library(compare(a, b), a, b)


def test_two_observers_score_as_in_the_library(data, tmp_path):
    sides = []
    for observer in ("oncologist", "radiographer"):
        (folder := tmp_path / observer).mkdir()
        for name in ("Lens-Lt", "Parotid-Rt", "Spinal-Cord"):
            (folder / f"{name}.nrrd").write_bytes(
                (data / f"two-observers/{observer}/0522c0017/{name}.nrrd").read_bytes()
            )
        sides.append({s.name: s.shape for s in find_cases(folder).cases[0].structures()})
    result = evaluate(tmp_path / "oncologist", tmp_path / "radiographer", tmp_path / "out", metrics_only=True)
    assert len(result.scores) == 3
    for score in result.scores:
        assert_equals_library(score.metrics, *(side[score.structure] for side in sides))


def test_two_sets_in_one_rtstruct_score_as_in_the_library(data, tmp_path):
    export = data / "pelvis-raystation-a"
    result = evaluate(export, export, tmp_path, suffixes=["_DL"], aliases={"Anorectum": "Retto"}, metrics_only=True)
    pairs = {score.reference_roi: score.prediction_roi for score in result.scores}
    assert pairs.items() >= {"Prostata": "Prostate_DL", "Vescica": "Bladder_DL", "Retto": "Anorectum_DL"}.items()
    (case,) = find_cases(export).cases
    shapes = {structure.name: structure.shape for structure in case.structures()}
    (bladder,) = (score.metrics for score in result.scores if score.structure == "Vescica")
    assert_equals_library(bladder, shapes["Vescica"].on(case.grid()), shapes["Bladder_DL"].on(case.grid()))


def test_concentric_spheres_differ_by_their_radii():
    grid = Grid((101, 101, 101), (0.5, 0.5, 0.5))
    radius = np.linalg.norm(np.indices(grid.shape) - 50, axis=0) / 2
    metrics = compare(Mask.from_array(radius <= 20, grid), Mask.from_array(radius <= 23, grid))
    assert metrics.dsc == pytest.approx(2 * 20**3 / (20**3 + 23**3), abs=0.003)
    assert (metrics.hd95_mm, metrics.msd_mm, metrics.mda_mm) == pytest.approx((3, 3, 3), abs=0.5)
    assert metrics.volume_diff_pct == pytest.approx(100 * (1.15**3 - 1), abs=0.5)
    assert metrics.surface_dsc == 0


def test_added_path_is_the_outline_of_the_slices_left_undrawn():
    metrics = compare(block((5, 5, 5), (10, 20, 30)), block((5, 5, 5), (7, 20, 30)))
    corners_cut = 4 * (1 - np.sqrt(0.5))
    assert metrics.apl_mm == pytest.approx(3 * (2 * (20 + 30) - corners_cut))


def test_a_miss_is_as_bad_as_can_be():
    metrics = compare(block((5, 5, 5), (3, 4, 4)), block((0, 0, 0), (0, 0, 0)))
    assert (metrics.dsc, metrics.surface_dsc, metrics.hd95_mm, metrics.msd_mm, metrics.mda_mm) == (0, 0, inf, inf, inf)
    assert (metrics.missed, metrics.meets_tg132, metrics.estimated_rating) == (True, False, 4)


@pytest.mark.parametrize(("slices", "bulge_mm", "count", "rating"), [(12, 4, 0, 1), (9, 5, 9, 2), (10, 5, 10, 3)])
def test_the_rating_is_estimated_from_slices_that_deviate_by_5_mm(slices, bulge_mm, count, rating):
    organ = block((2, 5, 5), (30, 20, 20))
    metrics = compare(organ, Mask.union([organ, block((8, 10, 25), (slices, 8, bulge_mm))]))
    assert (metrics.deviating_slices, metrics.estimated_rating) == (count, rating)


def test_uneven_slices_are_measured_where_they_are():
    grid = Grid.from_planes([0, 2, 4, 6, 16, 26, 36], GRID)
    metrics = compare(block((1, 0, 0), (3, 50, 50), grid), block((1, 0, 0), (4, 50, 50), grid))
    assert metrics.hd95_mm == pytest.approx(10)
    assert metrics.dsc == pytest.approx(2 * 10 / (10 + 20))


def test_the_limits_of_tg132_themselves_fail():
    assert [meets_tg132(0.81, 1.9), meets_tg132(0.8, 1.9), meets_tg132(0.81, 2)] == [True, False, False]
