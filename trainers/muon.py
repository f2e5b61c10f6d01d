"""Muon (Jordan et al., 2024), which gets much further than Adam in the few thousand steps that a CPU affords.

torch's own takes only matrices, and always works in bfloat16, which most clinics' processors lack.
"""

from typing import Any

import torch
from torch import Tensor, nn

RATE_FACTOR = 3.0  # the kernels' learning rate over Adam's
MOMENTUM = 0.9
WEIGHT_DECAY = 0.03
QUINTIC, ITERATIONS = (3.4445, -4.775, 2.0315), 5


def orthogonalised(kernel: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
    """The same singular vectors, with a filter as a row, and every singular value near 1."""
    a, b, c = QUINTIC
    x = (kernel.flatten(1) / (kernel.norm() + 1e-12)).to(precision)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(kernel.shape)


class Muon(torch.optim.Adam):
    """Moves the hidden convolutions along their orthogonalised Nesterov momentum, and leaves the rest to Adam."""

    def __init__(self, network: nn.Module, lr: float, precision: torch.dtype = torch.float32, **adam: Any) -> None:
        groups: list[dict[str, list[Tensor]]] = [{"params": []}, {"params": []}]
        for name, weights in network.named_parameters():
            groups[weights.ndim == 5 and weights.shape[1] > 1 and "seg_layers" not in name]["params"].append(weights)
        super().__init__(groups, lr, **adam)
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rate = RATE_FACTOR * self.param_groups[1]["lr"]
        for kernel in self.param_groups[1]["params"]:
            if not (state := self.state[kernel]):  # Adam expects a step in every state that it loads
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
            ahead = kernel.grad.lerp(state["momentum"].lerp_(kernel.grad, 1 - MOMENTUM), MOMENTUM)
            kernel.mul_(1 - rate * WEIGHT_DECAY).sub_(orthogonalised(ahead, self.precision), alpha=rate)
            kernel.grad = None  # so that Adam passes it by
        return super().step(closure)
