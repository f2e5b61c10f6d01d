"""The training step. Each test runs on the CPU, and on a GPU too where there is one."""

import copy

import pytest
import torch

from nnunet_pelvic import internals
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.recipe import resolve
from nnunet_pelvic.networks.pelvic_unet import PelvicUNet
from nnunet_pelvic.structures.recipe import Recipe
from nnunet_pelvic.trainers.learner import Learner, training_precision
from tests.gpu import needs_gpu

CPU = torch.device("cpu")
LEVELS = {"features_per_stage": (4, 8), "kernel_sizes": [(3, 3, 3)] * 2, "strides": [(1, 1, 1), (2, 2, 2)]}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


def learner_on(device, size="full", precision=None, **options):
    torch.manual_seed(0)
    network = PelvicUNet(1, 1, **LEVELS, attention_groups=2, deep_supervision=True)
    precision = precision or training_precision(device, (4, 4, 4), LEVELS["strides"])
    return Learner(network, resolve(Recipe(), size), device, precision, **options)


def batch_on(device, scale=1.0):
    data = torch.randn((2, 1, 8, 8, 8), generator=torch.Generator().manual_seed(0)).to(device)
    return {"data": data * scale, "target": data > 0.5, "mask": torch.ones_like(data, dtype=torch.bool)}


def losses(learner, steps):
    return [learner.step(batch_on(learner.device), 0.02).item() for _ in range(steps)]


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_gpu_trains_in_bfloat16_if_it_has_that(monkeypatch, has_bfloat16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    assert training_precision(torch.device("cuda"), (32, 32, 32), LEVELS["strides"]) == expected


@pytest.mark.parametrize(("depth", "expected"), [(32, torch.bfloat16), (2, torch.float32)])
def test_a_processor_trains_thin_patches_in_32_bits(monkeypatch, depth, expected):
    monkeypatch.setattr(internals, "processor_has_bfloat16", lambda: True)
    assert training_precision(CPU, (depth, 32, 32), LEVELS["strides"]) == expected


@pytest.mark.parametrize("size", ["full", "paper"])
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("cpu", torch.float32),
        pytest.param("cuda", torch.float16, marks=needs_gpu),
        pytest.param("cuda", torch.bfloat16, marks=needs_gpu),
    ],
)
def test_learning_goes_on_after_a_batch_that_overflows(name, precision, size):
    learner = learner_on(torch.device(name), size, precision)
    first, *_ = losses(learner, 2)
    assert not learner.step(batch_on(name, torch.inf), 0.02).isfinite()
    assert losses(learner, 20)[-1] < first - 0.2


def test_statistics_that_overflowed_are_averaged_afresh(device):
    learner = learner_on(device, precision=torch.float32)
    learner.step(batch_on(device, torch.inf), 0.0)
    assert not learner.norms_are_finite
    batches = [batch_on(device, 1), batch_on(device, 3)]
    learner.average_norms(batches)
    convolution, norm, *_ = learner.network.encoder[0][1]
    expected = torch.stack([convolution(batch["data"]).var((0, 2, 3, 4)) for batch in batches]).mean(0)
    torch.testing.assert_close(norm.running_var, expected.detach(), rtol=1e-2, atol=0)


def test_a_step_that_cannot_be_compiled_runs_uncompiled(device, monkeypatch, caplog):
    def without_a_compiler(batch):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: without_a_compiler)
    expected = losses(learner_on(device), 2)
    assert losses(learner_on(device, compiled=True), 2) == pytest.approx(expected, rel=0.02)
    assert caplog.text.count("Failed to find C compiler") == 1


@pytest.mark.parametrize("size", ["full", "paper"])
@pytest.mark.parametrize("saved_fused", [False, True])
def test_a_checkpoint_from_another_device_resumes(device, size, saved_fused):
    before = learner_on(CPU, size, torch.float32)
    losses(before, 5)
    state = copy.deepcopy(before.optimiser.state_dict())
    state["param_groups"] = [group | {"fused": saved_fused} for group in state["param_groups"]]
    after = learner_on(device, size, torch.float32)
    after.resume({"network_weights": before.network.state_dict(), "optimizer_state": state, "grad_scaler_state": None})
    assert losses(after, 3) == pytest.approx(losses(before, 3), rel=0.02, abs=0.01)
    assert not any(group["fused"] for group in after.optimiser.param_groups)


def test_a_lack_of_memory_names_the_batch_and_the_remedy(monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(PelvicUNet, "forward", too_large)
    with pytest.raises(InputError, match=r"2 patches of 8 x 8 x 8 voxels does not fit.*small"):
        losses(learner_on(CPU), 1)


@needs_gpu
def test_a_full_gpu_gives_that_message():
    learner = learner_on(torch.device("cuda"))
    data = torch.ones((2, 1, 256, 256, 256), device="cuda")
    batch = {"data": data, "target": data > 0, "mask": data > 0}
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(InputError, match="does not fit"):
            learner.step(batch, 0.01)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
