import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nnunet_pelvic.geometry.grid import box_between
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.model.covering import Coverer
from nnunet_pelvic.model.rounds import Rounds
from nnunet_pelvic.model.tiling import Tiler
from tests.model.toy_ensemble import Threshold, everywhere, found, image

PATCH, STEP = (16, 16, 16), (4, 4, 4)
BOTH = frozenset([0, 1])
SHAPES = st.tuples(*[st.integers(2, 60)] * 3)
LARGEST = st.sampled_from([None, 5000, 40_000])


def run(scan, ensemble, body=None, largest=None, outputs=BOTH, **more):
    coverer = Coverer(scan.grid.shape, ensemble.patch, STEP, largest)
    return Rounds(scan, ensemble, coverer, body or everywhere(scan), outputs=outputs, **more).run()


@given(SHAPES, st.tuples(*[st.sampled_from([8, 16, 44])] * 3), LARGEST, st.integers(0, 99))
def test_every_wanted_voxel_lies_in_a_tile_with_its_margin(shape, patch, largest, seed):
    voxels = np.random.default_rng(seed).random(shape) < 0.002
    voxels[tuple(size // 2 for size in shape)] = True
    coverer = Coverer(shape, patch, STEP, largest)
    wanted = np.zeros(coverer.cells, bool)
    coverer.mark(wanted, voxels, (0, 0, 0))
    tile, starts = coverer.cover(wanted)
    assert not np.mod(tile, STEP).any()
    assert np.prod(tile) <= max(largest or 0, np.prod(patch))
    for start in starts:
        low = np.where(start > 0, start + coverer.margin, 0)
        high = np.where(start + tile < shape, start + tile - coverer.margin, shape)
        voxels[box_between(low, high)] = False
    assert not voxels.any()


def test_a_planned_tile_that_is_wider_than_the_body_is_cut_to_it():
    coverer = Coverer((96, 150, 200), (32, 320, 320), (8, 16, 16), largest=10**6)
    tile, _ = coverer.cover(np.ones(coverer.cells, bool))
    assert tile[1:] == (160, 208)


@given(st.tuples(*[st.integers(2, 30)] * 3), LARGEST, st.integers(1, 3))
def test_rounds_give_a_voxelwise_network_back(shape, largest, size):
    scan = image(shape)
    scan.array[:] = np.random.default_rng(0).choice([-9.0, 1.0, 5.0], shape, p=[0.9, 0.05, 0.05])
    scan.array[0, 0, 0] = scan.array[-1, -1, -1] = 5
    prediction = run(scan, Threshold(PATCH, (0,) * size), largest=largest)
    assert np.array_equal(found(prediction, 0), scan.array > 0)
    assert np.array_equal(found(prediction, 1), scan.array > 2)


def test_the_result_is_the_mean_of_the_folds():
    scan = image((40, 20, 20), (np.s_[5:35, 5:15, 5:15], np.linspace(-2, 6, 10)))
    field = run(scan, Threshold(PATCH, (-1, 0.5, 2)), largest=10**5).field(0)
    inside = scan.array > -9
    assert np.allclose(field.logits.on(scan.grid, order=0).array[inside], scan.array[inside] - 0.5, atol=1e-4)


def test_small_organs_cost_a_fraction_of_the_tiles():
    scan = image((64, 64, 96), (np.s_[28:36, 12:20, 44:52], 5))
    quick, exact = Threshold(PATCH, (0,) * 5), Threshold(PATCH, (0,) * 5)
    assert np.array_equal(found(run(scan, quick, largest=10**5), 1), found(Tiler(scan, exact).everywhere(), 1))
    assert sum(quick.voxels.values()) * 15 < sum(exact.voxels.values())


def with_arm(*blobs):
    scan = image((16, 40, 120), *blobs)
    body = np.zeros(scan.grid.shape, bool)
    body[:, :, :50] = body[:, 10:30, 100:] = body[:, 18:22] = True
    return scan, Mask.from_array(body, scan.grid)


def test_an_arm_is_not_searched():
    scan, body = with_arm((np.s_[4:8, 18:22, 20:24], 5))
    ensemble = Threshold(PATCH)
    run(scan, ensemble, body, largest=10**5)
    assert ensemble.voxels[0] < scan.array.size * 0.6


def test_a_structure_is_followed_out_of_the_trunk():
    scan, body = with_arm((np.s_[4:8, 18:22, 20:118], 5))
    assert np.array_equal(found(run(scan, Threshold(PATCH, (0, 0)), body), 0), scan.array > 0)


def test_a_structure_that_the_trunk_lacks_is_looked_for_in_the_whole_body():
    scan, body = with_arm((np.s_[4:8, 18:22, 20:24], 1), (np.s_[4:8, 18:22, 110:114], 5))
    assert np.array_equal(found(run(scan, Threshold(PATCH), body), 1), scan.array > 2)


def test_a_structure_that_only_the_first_fold_misses_is_found():
    scan = image((48, 32, 32), (np.s_[4:8, 4:8, 4:8], 3), (np.s_[38:42, 20:24, 20:24], 5))
    assert np.array_equal(found(run(scan, Threshold(PATCH, (5, -1, -1))), 1), scan.array > 3)


def test_folds_are_asked_only_while_they_change_a_structure():
    scan = image((16, 16, 16), (np.s_[4:12, 4:12, 4:12], np.linspace(-1, 5, 8)))
    alike, unlike = Threshold(PATCH, (0,) * 5), Threshold(PATCH, (0, 2, -6, 8, -8))
    for ensemble in (alike, unlike):
        run(scan, ensemble, settled=0.01)
    assert list(alike.voxels) == [0, 1]
    assert list(unlike.voxels) == [0, 1, 2, 3, 4]


def test_further_folds_stop_at_the_cut():
    scan, ensemble = image((160, 16, 16), (np.s_[:, 6:10, 6:10], 5)), Threshold(PATCH, (0, 0))
    run(scan, ensemble, delivered=lambda masks: dict.fromkeys(masks, (0, 30)))
    assert ensemble.voxels[1] < ensemble.voxels[0] / 4
