import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import nn

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.memory import Memory
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.model.covering import Coverer
from nnunet_pelvic.model.islands import stray_voxels
from nnunet_pelvic.model.rounds import Rounds
from nnunet_pelvic.model.tiling import Tiler, tile_starts
from nnunet_pelvic.model.torch_backend import TorchEnsemble
from tests.gpu import needs_gpu
from tests.model.toy_ensemble import Threshold, everywhere, found, image


@given(st.integers(4, 160), st.integers(1, 500), st.sampled_from([0.5, 0.8]))
def test_exact_tiles_are_nnunets(tile, extra, step):
    (theirs,) = compute_steps_for_sliding_window((tile + extra,), (tile,), step)
    assert tile_starts(tile + extra, tile, step) == theirs


@given(st.tuples(*[st.integers(2, 30)] * 3), st.tuples(*[st.sampled_from([8, 12, 16])] * 3), st.integers(1, 3))
def test_blending_gives_a_voxelwise_network_back(shape, patch, size):
    values = np.random.default_rng(0).choice([-9.0, 1.0, 5.0], shape, p=[0.9, 0.05, 0.05]).astype(np.float32)
    values[0, 0, 0] = values[-1, -1, -1] = 5
    prediction = Tiler(Volume(values, Grid(shape, (3.0, 1.0, 1.0))), Threshold(patch, (0,) * size)).everywhere()
    assert np.array_equal(found(prediction, 0), values > 0)
    assert np.array_equal(found(prediction, 1), values > 2)


class _Voxelwise(nn.Module):
    def __init__(self, level):
        super().__init__()
        self.level = level

    def forward(self, x):
        return torch.cat([x - self.level, -x], 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("in_rounds", [False, True])
def test_tiles_are_blended_and_resampled_in_torchs_memory(device, in_rounds):
    values = np.random.default_rng(0).choice([-3.0, 1.0, 3.0], (30, 20, 9)).astype(np.float32)
    scan = Volume(values, Grid(values.shape, (3.0, 1.0, 1.0)))
    ensemble = TorchEnsemble([_Voxelwise(0), _Voxelwise(2)], (8, 12, 12), (0, 1, 2), torch.device(device))
    memory = Memory(torch, device)
    ensemble.memory = lambda values=0: memory
    if in_rounds:
        coverer = Coverer(values.shape, ensemble.patch, (4, 4, 4))
        field = Rounds(scan, ensemble, coverer, everywhere(scan), outputs=frozenset()).run().field(0)
    else:
        field = Tiler(scan, ensemble).everywhere().field(0)
    assert np.allclose(field.logits.array, values - 1, atol=0.01)
    assert np.allclose(field.votes, (values > 0) / 2 + (values > 2) / 2, atol=0.2 if in_rounds else 0.01)
    finer = scan.grid.with_shape((45, 33, 20))
    for order in (1, [1, 0, 3]):
        assert np.allclose(
            scan.on(finer, order=order, memory=memory).array, scan.on(finer, order=order).array, atol=1e-4
        )


def test_only_the_tiles_that_are_needed_are_run():
    scan, ensemble = image((16, 16, 96), (np.s_[4:8, 4:8, 2:6], 5)), Threshold((16, 16, 16))
    prediction = Tiler(scan, ensemble).within(Mask.from_array(scan.array > 0, scan.grid))
    assert np.array_equal(found(prediction, 0), scan.array > 0)
    assert ensemble.voxels == {0: 16**3}


def test_a_structure_is_followed_into_tiles_that_were_skipped():
    scan = image((96, 16, 16), (np.s_[:, 4:8, 4:8], 1), (np.s_[40:44, 4:8, 4:8], 5))
    prediction = Tiler(scan, Threshold((16, 16, 16))).within(Mask.from_array(scan.array > 2, scan.grid), [0])
    assert np.array_equal(found(prediction, 0), scan.array > 0)


def test_islands_go_but_a_close_or_large_piece_stays():
    voxels = np.zeros((100, 20, 20), bool)
    voxels[10:30, :10, :10] = voxels[32:36, :10, :10] = voxels[60:72, :10, :10] = True
    expected = np.zeros_like(voxels)
    expected[90:94, :10, :10] = expected[20, 15, 15] = True
    assert np.array_equal(stray_voxels(voxels | expected, (3.0, 1.0, 1.0)), expected)
