import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model import torch_backend
from nnunet_pelvic.model.torch_backend import TorchEnsemble, choose_device
from tests.gpu import needs_gpu


@pytest.fixture
def card_without_kernels(monkeypatch):
    """As a V100 under a build of torch for newer cards: memory can be had, and the first convolution fails."""
    ones, convolve = torch.ones, functional.conv3d

    def on_the_card(shape, device):
        return ones(shape) * (torch.nan if device == "cuda" else 1)

    def conv3d(values, kernel):
        if values.isnan().any():
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return convolve(values, kernel)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", on_the_card)
    monkeypatch.setattr(functional, "conv3d", conv3d)


def test_a_gpu_that_cannot_convolve_is_refused_when_it_is_asked_for(card_without_kernels):
    with pytest.raises(InputError, match=r"no kernel image.*pytorch\.org"):
        choose_device("cuda")


def test_a_gpu_that_cannot_convolve_is_passed_over_with_its_cause(card_without_kernels, caplog):
    assert choose_device() == torch.device("cpu")
    assert "no kernel image" in caplog.text


@pytest.mark.parametrize("variable", ["SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"])
def test_a_job_that_reserved_a_gpu_never_gets_the_cpu(monkeypatch, card_without_kernels, variable):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # as with a driver that is too old
    monkeypatch.setenv(variable, "1")
    with pytest.raises(InputError, match="reserved a GPU"):
        choose_device()
    assert choose_device("cpu") == torch.device("cpu")


def test_doctor_fails_on_a_gpu_that_torch_cannot_use(cli, monkeypatch, card_without_kernels):
    monkeypatch.setattr("nnunet_pelvic.trainers.doctor._hook", str)
    monkeypatch.setattr("nnunet_pelvic.trainers.doctor._compiler", str)
    outcome = cli("doctor")
    assert outcome.status == 1
    assert "FAILED  network" in outcome.out


@needs_gpu
def test_a_tile_that_overflows_float16_is_computed_again():
    network = nn.Conv3d(1, 1, 1, bias=False)
    nn.init.constant_(network.weight, 1000.0)
    ensemble = TorchEnsemble([network], (4, 4, 4), (0, 1, 2), torch.device("cuda"))
    logits = ensemble.logits(np.full((4, 4, 4), 1000, np.float32), 0).cpu().numpy()
    assert logits == pytest.approx(1e6, rel=0.01)


@needs_gpu
def test_a_slab_that_would_not_fit_the_gpu_is_blended_on_the_host(monkeypatch):
    ensemble = TorchEnsemble([nn.Identity()], (4, 4, 4), (0, 1, 2), torch.device("cuda"))
    assert ensemble.memory(1000).zeros([1]).is_cuda
    monkeypatch.setattr(torch_backend, "BLENDING_SHARE", 1e-9)
    assert not ensemble.memory(1000).zeros([1]).is_cuda
