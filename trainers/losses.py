"""Losses over independent outputs, each with its own mask. Tensors are ``(batch, structures, z, y, x)``."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributed
from torch.nn import functional

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

EPSILON = 1e-8
VOXELS = (0, 2, 3, 4)
BAND_CELL = 2  # the band reaches one to two cells of this many voxels past a structure
MAX_BAND_WEIGHT = 1000.0


def _over_all_processes(sums: Tensor) -> Tensor:
    """The sums of the whole batch, with a gradient that is right once DDP has averaged it over the processes."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return sums
    total = sums.detach().clone()
    distributed.all_reduce(total)
    return total + (sums - sums.detach()) * distributed.get_world_size()


def dice_bce(logits: Tensor, target: Tensor, mask: Tensor, entropy_weight: float = 1.0) -> Tensor:
    """Mean binary cross-entropy, weighted, minus the mean over structures of the whole batch's soft Dice."""
    probability, truth = logits.sigmoid() * mask, target * mask
    entropy = functional.binary_cross_entropy_with_logits(logits, target, reduction="none") * mask
    sums = torch.stack([x.sum(VOXELS) for x in (probability * target, probability + truth, entropy, mask)])
    overlap, sizes, entropies, voxels = _over_all_processes(sums)
    dice = (2 * overlap + EPSILON) / (sizes + EPSILON) * (voxels > 0)
    return entropy_weight * entropies.sum() / voxels.sum().clamp(min=1) - dice.sum() / (voxels > 0).sum().clamp(min=1)


def weighted_cross_entropy(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Cross-entropy in which a structure and a thin band around it weigh as much as all the rest of the batch.

    Voxels on both sides of the surface have the same weight, so the threshold stays at 0.5.
    """
    cells = functional.max_pool3d(functional.max_pool3d(target, BAND_CELL, ceil_mode=True), 3, 1, 1)
    near = functional.interpolate((cells > 0.25).float(), logits.shape[2:]) * mask
    entropy = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
    sums = torch.stack([x.sum(VOXELS) for x in (entropy * near, entropy * (mask - near), near, mask - near)])
    near_entropy, far_entropy, near_voxels, far_voxels = _over_all_processes(sums)
    weight = (far_voxels / near_voxels.clamp(min=1)).clamp(1, MAX_BAND_WEIGHT)
    return (weight * near_entropy + far_entropy).sum() / (near_voxels + far_voxels).sum().clamp(min=1)


def supervision_weights(outputs: int) -> list[float]:
    """Halving from the finest output, with the coarsest left out: (8, 4, 2, 1, 0) / 15 for five."""
    weights = [2.0**-level for level in range(outputs - 1)] + [float(outputs == 1)]
    return [weight / sum(weights) for weight in weights]


def deeply_supervised(loss: Loss, outputs: Sequence[Tensor], target: Tensor, mask: Tensor) -> Tensor:
    """The weighted loss of outputs that run from fine to coarse, in float32.

    A coarse voxel's target is the share of it that the structure fills. It is masked if any part of it is.
    """
    target, mask, terms = target.float(), mask.float(), []
    for weight, logits in zip(supervision_weights(len(outputs)), outputs, strict=True):
        if logits.shape != target.shape:
            step = [fine // coarse for fine, coarse in zip(target.shape[2:], logits.shape[2:], strict=True)]
            target, mask = functional.avg_pool3d(target, step), -functional.max_pool3d(-mask, step)
        # DDP waits for a gradient of every parameter, so an output without weight must still take part.
        terms.append(weight * (loss(logits.contiguous().float(), target, mask) if weight else logits.float().mean()))
    return torch.stack(terms).sum()
