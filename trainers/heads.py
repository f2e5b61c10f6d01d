"""Fits a network's heads to the features that it already has, before any of those is changed.

The heads of another project's model give logits of any size, since only their order mattered. Under our loss they would
be far out where no gradient is left, and the first steps would ruin the features instead of the heads.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_pelvic.trainers.data.patches import Batch
from nnunet_pelvic.trainers.learner import Learner

VOXELS = 2000  # of each batch and level: so many of the structures, and so many of the rest
RIDGE = 2e-3
ITERATIONS = 150


def fit_heads(learner: Learner, batches: Iterable[Batch]) -> None:
    """A logistic regression for each output of each level. One whose structure is in no batch stays as it is."""
    heads = learner.network.decoder.seg_layers
    features: dict[nn.Module, Tensor] = {}
    hooks = [head.register_forward_pre_hook(lambda head, given: features.update({head: given[0]})) for head in heads]
    samples: dict[nn.Module, list[tuple[Tensor, Tensor, Tensor]]] = {}
    for batch in batches:
        with torch.no_grad(), learner.autocast():
            learner.network(batch["data"])
        for head, values in features.items():
            samples.setdefault(head, []).append(_sampled(learner.network.flipped(values), batch))
    for hook in hooks:
        hook.remove()
    for head, sampled in samples.items():
        _fit(head, *(torch.cat(parts) for parts in zip(*sampled, strict=True)))


def _sampled(features: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Some voxels' features and targets, and how many known voxels each stands for."""

    def rows(values: Tensor) -> Tensor:
        return values.movedim(1, -1).flatten(0, -2)

    steps = [fine // coarse for fine, coarse in zip(batch["target"].shape[2:], features.shape[2:], strict=True)]
    middles = (slice(None), slice(None), *(slice(step // 2, None, step) for step in steps))
    target, known = rows(batch["target"][middles]), rows(batch["mask"][middles])
    chosen, weights = [], []
    for kind in (target.any(1), ~target.any(1)):
        voxels = kind.nonzero()[:, 0]
        chosen.append(voxels[torch.randperm(len(voxels))[:VOXELS]])
        weights.append(known[chosen[-1]] * (len(voxels) / max(len(chosen[-1]), 1)))
    return rows(features)[torch.cat(chosen)].float(), target[torch.cat(chosen)].float(), torch.cat(weights)


def _fit(head: nn.Module, features: Tensor, target: Tensor, weights: Tensor) -> None:
    seen = (target * weights).sum(0) > 0
    if not seen.any():
        return
    target, weights = target[:, seen], weights[:, seen]
    share = (target * weights).sum(0) / weights.sum(0)
    weights = weights / (target * weights).sum(0)  # so that a small structure counts like a large one
    mean, spread = features.mean(0), features.std(0) + 1e-6
    standard = (features - mean) / spread
    slopes = features.new_zeros(features.shape[1], len(share), requires_grad=True)
    offsets = share.logit(1e-6).requires_grad_()
    optimiser = torch.optim.LBFGS([slopes, offsets], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        entropy = functional.binary_cross_entropy_with_logits(
            standard @ slopes + offsets, target, weights, reduction="sum"
        )
        total = entropy + RIDGE * slopes.square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    kernel, bias = head.parameters()
    with torch.no_grad():
        kernel[seen, :, 0, 0, 0] = (slopes / spread[:, None]).T
        bias[seen] = offsets - (mean / spread) @ slopes
