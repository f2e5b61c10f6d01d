import numpy as np
import pytest
import torch

from nnunet_pelvic.trainers.losses import deeply_supervised, dice_bce, supervision_weights, weighted_cross_entropy
from nnunet_pelvic.trainers.run import Run
from nnunet_pelvic.trainers.schedule import Schedule


def example():
    torch.manual_seed(0)
    outputs = [torch.randn(2, 3, size, size, size, requires_grad=True) for size in (8, 4, 2)]
    mask = torch.ones(2, 3, 8, 8, 8, dtype=torch.bool)
    mask[:, 1, 4:] = False
    return outputs, torch.rand(2, 3, 8, 8, 8) > 0.7, mask


@pytest.mark.parametrize("loss", [dice_bce, weighted_cross_entropy])
def test_the_gradient_is_exactly_zero_where_a_structure_is_masked_and_nowhere_else(loss):
    outputs, target, mask = example()
    deeply_supervised(loss, outputs, target, mask).backward()
    assert torch.equal(outputs[0].grad != 0, mask)
    assert torch.equal(outputs[1].grad != 0, mask[:, :, ::2, ::2, ::2])
    assert not outputs[2].grad.any()


@pytest.mark.parametrize("loss", [dice_bce, weighted_cross_entropy])
def test_a_batch_that_is_all_masked_teaches_nothing(loss):
    outputs, target, mask = example()
    value = deeply_supervised(loss, outputs, target, torch.zeros_like(mask))
    value.backward()
    assert value == 0
    assert not outputs[0].grad.any()


def test_dice_bce_is_equation_1():
    (logits, *_), target, mask = example()
    p, y, m = 1 / (1 + np.exp(-logits.detach().double().numpy())), target.numpy(), mask.numpy()
    entropy = -np.where(y, np.log(p), np.log(1 - p))[m].mean()
    dice = np.mean([2 * (p * y)[:, c][m[:, c]].sum() / (p + y)[:, c][m[:, c]].sum() for c in range(3)])
    assert dice_bce(logits, target.float(), mask.float()).item() == pytest.approx(entropy - dice, abs=1e-5)


def test_cross_entropy_weighs_both_sides_of_a_surface_alike():
    logits, target = torch.zeros(1, 1, 24, 24, 24, requires_grad=True), torch.zeros(1, 1, 24, 24, 24)
    target[..., 10:13, 10:13, 10:13] = 1
    weighted_cross_entropy(logits, target, torch.ones_like(target)).backward()
    inside, beside, far = (logits.grad[0, 0, 11, 11, x].item() for x in (10, 9, 0))
    assert beside == pytest.approx(-inside)
    assert beside > 10 * far > 0


def test_deep_supervision_weights():
    assert supervision_weights(5) == pytest.approx([8 / 15, 4 / 15, 2 / 15, 1 / 15, 0])
    assert supervision_weights(1) == [1]


def test_a_timed_schedule_follows_the_clock_to_its_deadline(monkeypatch):
    clock = iter([0.0, 100.0, 110.0, 140.0])
    monkeypatch.setattr("nnunet_pelvic.trainers.schedule.time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    schedule = Schedule(1, Run(seconds=5, deadline=140), is_validated=False)
    schedule.progress = 0.5
    schedule.start()
    schedule.advance(torch.device("cpu"))
    assert schedule.progress == pytest.approx(0.625)
    schedule.advance(torch.device("cpu"))
    assert schedule.progress == 1
