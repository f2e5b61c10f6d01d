"""Shuffle attention (Zhang and Yang, 2021) in three dimensions."""

import torch
from torch import Tensor, nn

NORM_EPSILON = 1e-5


def shuffled_places(channels: int) -> Tensor:
    """Where the shuffle puts each channel."""
    return torch.arange(channels).view(-1, 2).T.flatten()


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
        values, halves = x.float(), (-1, self.groups, 2, self.width)
        mean = values.mean((2, 3, 4), keepdim=True)
        variance = (values - mean).square().mean((2, 3, 4)).reshape(halves)[:, :, 1]
        channel_mean, spatial_mean = mean.reshape(halves).unbind(2)
        slope = self.spatial_weight * self.norm_weight * torch.rsqrt(variance + NORM_EPSILON)
        spatial_offset = self.spatial_weight * self.norm_bias + self.spatial_bias - slope * spatial_mean
        offsets = torch.stack([self.channel_weight * channel_mean + self.channel_bias, spatial_offset], 2)
        slopes = torch.stack([torch.zeros_like(slope), slope], 2)
        gated = x * torch.sigmoid(values * slopes.reshape(mean.shape) + offsets.reshape(mean.shape)).to(x.dtype)
        if not self.shuffles:
            return gated
        # Shuffling with the channels last keeps that memory format.
        return torch.stack(gated.permute(0, 2, 3, 4, 1).chunk(2, -1), -1).flatten(-2).permute(0, 4, 1, 2, 3)
