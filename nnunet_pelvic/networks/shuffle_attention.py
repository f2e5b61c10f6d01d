"""Shuffle attention (Zhang and Yang, 2021) in three dimensions."""

from typing import Any

import torch
from torch import Tensor, nn

NORM_EPSILON = 1e-5


def shuffled_places(channels: int) -> Tensor:
    """Where the shuffle puts each channel."""
    return torch.arange(channels).view(-1, 2).T.flatten()


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, in 32 bits."""
    values = x.float()
    mean = values.mean((2, 3, 4), keepdim=True)
    return mean, (values - mean).square().mean((2, 3, 4), keepdim=True)


class _Moments(torch.autograd.Function):
    """`_moments`, with a gradient that takes one pass over `x` where autograd's takes seven."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = _moments(x)
        context.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, by_mean: Tensor, by_variance: Tensor) -> Tensor:  # type: ignore[override]
        x, mean = context.saved_tensors
        voxels = x[0, 0].numel()
        slope = 2 * by_variance / voxels
        offset = by_mean / voxels - slope * mean
        return torch.addcmul(offset.to(x.dtype), x, slope.to(x.dtype))


class ShuffleAttention(nn.Module):
    """Gates half of each channel group by its spatial mean and half by its normalised values, then mixes the groups.

    The statistics are those of the tile, so the result depends on the tile's size.
    """

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        if channels % (2 * groups):
            raise ValueError(f"{groups} attention groups need a width divisible by {2 * groups}, not {channels}")
        self.groups, self.width = groups, channels // (2 * groups)
        self.shuffles = True
        self.channel_weight = nn.Parameter(torch.zeros(self.width))
        self.channel_bias = nn.Parameter(torch.ones(self.width))
        self.spatial_weight = nn.Parameter(torch.zeros(self.width))
        self.spatial_bias = nn.Parameter(torch.ones(self.width))
        self.norm_weight = nn.Parameter(torch.ones(self.width))
        self.norm_bias = nn.Parameter(torch.zeros(self.width))

    def forward(self, x: Tensor) -> Tensor:
        # Both gates have the form sigmoid(slope * x + offset), so one pass serves, without splitting the tensor.
        halves = (-1, self.groups, 2, self.width)
        mean, variance = _Moments.apply(x) if x.requires_grad else _moments(x)
        variance = variance.reshape(halves)[:, :, 1]
        channel_mean, spatial_mean = mean.reshape(halves).unbind(2)
        slope = self.spatial_weight * self.norm_weight * torch.rsqrt(variance + NORM_EPSILON)
        spatial_offset = self.spatial_weight * self.norm_bias + self.spatial_bias - slope * spatial_mean
        offsets = torch.stack([self.channel_weight * channel_mean + self.channel_bias, spatial_offset], 2)
        slopes = torch.stack([torch.zeros_like(slope), slope], 2)
        offsets, slopes = (part.reshape(mean.shape).to(x.dtype) for part in (offsets, slopes))
        gated = x * torch.addcmul(offsets, x, slopes).sigmoid_()
        if not self.shuffles:
            return gated
        # Shuffling with the channels last keeps that memory format.
        return torch.stack(gated.permute(0, 2, 3, 4, 1).chunk(2, -1), -1).flatten(-2).permute(0, 4, 1, 2, 3)
