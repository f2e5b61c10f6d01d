from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import nn

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.model.islands import stray_voxels
from nnunet_pelvic.model.tiling import Tiler, tile_starts
from nnunet_pelvic.model.torch_backend import TorchEnsemble
from tests.gpu import needs_gpu


@dataclass
class Threshold:
    """Output 0 is where the image is above 0, and output 1 where it is above 2. The scout can be blind to either."""

    patch: tuple
    size: int = 1
    scout_sees_above: float = -np.inf

    def __call__(self, tile, members):
        if members < self.size:
            tile = np.where(tile > self.scout_sees_above, tile, -9)
        logits = np.stack([tile, tile - 2])
        return logits, (logits > 0).astype(np.float32) if members > 1 else None


def image(shape, *blobs):
    array = np.full(shape, -9, np.float32)
    for box, value in blobs:
        array[box] = value
    return Volume(array, Grid(shape, (3.0, 1.0, 1.0)))


def found(prediction, output):
    field = prediction.field(output)
    return Mask.from_array(field.logits.array > 0, field.logits.grid).on(prediction.grid).to_array()


@given(st.integers(4, 160), st.integers(1, 500))
def test_exact_tiles_are_nnunets(tile, extra):
    size = tile + extra
    (theirs,) = compute_steps_for_sliding_window((size,), (tile,), 0.5)
    assert tile_starts(0, size, size, tile, 0.5) == theirs


@given(
    st.tuples(*[st.integers(2, 30)] * 3),
    st.tuples(*[st.sampled_from([8, 12, 16])] * 3),
    st.integers(1, 3),
    st.booleans(),
)
def test_blending_gives_a_voxelwise_network_back(shape, patch, size, exact):
    values = np.random.default_rng(0).choice([-9.0, 1.0, 5.0], shape, p=[0.9, 0.05, 0.05]).astype(np.float32)
    values[0, 0, 0] = values[-1, -1, -1] = 5
    tiler = Tiler(Volume(values, Grid(shape, (3.0, 1.0, 1.0))), Threshold(patch, size))
    prediction = tiler.exact() if exact else tiler.fast()
    assert np.array_equal(found(prediction, 0), values > 0)
    assert np.array_equal(found(prediction, 1), values > 2)


class _Voxelwise(nn.Module):
    def __init__(self, level):
        super().__init__()
        self.level = level

    def forward(self, x):
        return torch.cat([x - self.level, -x], 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_tiles_are_blended_on_the_networks_device(device, monkeypatch):
    values = np.random.default_rng(0).choice([-3.0, 1.0, 3.0], (30, 20, 9)).astype(np.float32)
    ensemble = TorchEnsemble([_Voxelwise(0), _Voxelwise(2)], (8, 12, 12), (0, 1, 2), torch.device(device))
    monkeypatch.delattr(TorchEnsemble, "__call__")  # which copies a whole tile to the host
    field = Tiler(Volume(values, Grid(values.shape, (3.0, 1.0, 1.0))), ensemble).exact().field(0)
    assert np.allclose(field.logits.array, values - 1, atol=0.01)
    assert np.allclose(field.votes, (values > 0) / 2 + (values > 2) / 2, atol=0.01)


def test_small_organs_cost_a_fraction_of_the_tiles():
    scan = image((64, 64, 96), (np.s_[28:36, 12:20, 44:52], 5))
    tiler = Tiler(scan, Threshold((16, 16, 16), size=5))
    fast, exact = tiler.fast(), tiler.exact()
    assert np.array_equal(found(fast, 1), found(exact, 1))
    assert fast.tiles * 20 < exact.tiles


def test_a_structure_that_outgrows_the_scouted_region_is_followed():
    scan = image((64, 32, 32), (np.s_[:, 10:14, 10:14], 1), (np.s_[30:34, 10:14, 10:14], 5))
    prediction = Tiler(scan, Threshold((16, 16, 16), size=2, scout_sees_above=2)).fast()
    assert np.array_equal(found(prediction, 0), scan.array > 0)


def test_air_is_not_run():
    scan = image((16, 16, 96), (np.s_[4:8, 4:8, 4:8], 5))
    body = Mask.from_array(scan.array > 0, scan.grid)
    assert Tiler(scan, Threshold((16, 16, 16)), body).fast().tiles == 1


def test_islands_go_but_a_close_or_large_piece_stays():
    voxels = np.zeros((100, 20, 20), bool)
    voxels[10:30, :10, :10] = voxels[32:36, :10, :10] = voxels[60:72, :10, :10] = True
    expected = np.zeros_like(voxels)
    expected[90:94, :10, :10] = expected[20, 15, 15] = True
    assert np.array_equal(stray_voxels(voxels | expected, (3.0, 1.0, 1.0)), expected)
