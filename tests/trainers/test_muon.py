import copy

import pytest
import torch
from torch import nn

from nnunet_pelvic.trainers.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(8, 4, 3, 3, 3), (12, 4, 1, 1, 1)])
def test_the_singular_vectors_stay_and_the_values_come_near_one(shape):
    kernel = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-4
    left, _, right = torch.linalg.svd(kernel.flatten(1), full_matrices=False)
    core = left.T @ orthogonalised(kernel.contiguous(memory_format=torch.channels_last_3d)).flatten(1) @ right.T
    assert torch.allclose(core, core.diag().diag(), atol=1e-3)
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25


def test_it_learns_and_resumes_exactly():
    torch.manual_seed(0)
    x, network = torch.randn(2, 1, 4, 4, 4), nn.Sequential(nn.Conv3d(1, 4, 1), nn.Conv3d(4, 2, 3, padding=1))

    def steps(network, optimiser, count):
        for _ in range(count):
            optimiser.zero_grad()
            (loss := (network(x) - x).square().mean()).backward()
            optimiser.step()
        return loss.item()

    first = steps(network, optimiser := Muon(network, 0.01), 3)
    resumed = Muon(twin := copy.deepcopy(network), 0.01)
    resumed.load_state_dict(copy.deepcopy(optimiser.state_dict()))
    assert steps(twin, resumed, 40) == steps(network, optimiser, 40) < first / 10
