"""Pelvic U-Net: a deeply supervised 3D U-Net with shuffle attention on its skip connections."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_pelvic.geometry.grid import shape3
from nnunet_pelvic.networks.shuffle_attention import ShuffleAttention, shuffled_places

NEGATIVE_SLOPE = 0.01
KERNEL_SIZES = ((1, 3, 3), *[(3, 3, 3)] * 5)
STRIDES = ((1, 1, 1), (1, 2, 2), *[(2, 2, 2)] * 4)


def _two_convolutions(widths: Sequence[int], kernel: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in (widths[:2], widths[1:]):
        convolution = nn.Conv3d(before, after, shape3(kernel), padding=shape3([size // 2 for size in kernel]))
        layers += [convolution, nn.BatchNorm3d(after, eps=1e-5), nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True)]
    return nn.Sequential(*layers)


class Decoder(nn.Module):
    """Its lists run from the coarsest level to the finest; ``seg_layers`` is nnU-Net's name for the heads."""

    def __init__(
        self, widths: Sequence[int], outputs: int, groups: int | None, head_bias: bool, deep_supervision: bool
    ) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        levels = list(zip(widths, [*widths[1:], widths[-1]], strict=True))
        self.attention = nn.ModuleList(ShuffleAttention(w, groups) if groups else nn.Identity() for w in widths)
        self.stages = nn.ModuleList(_two_convolutions((2 * w, w, finer), (3, 3, 3)) for w, finer in levels)
        self.seg_layers = nn.ModuleList(nn.Conv3d(finer, outputs, 1, bias=head_bias) for _, finer in levels)

    @torch.no_grad()
    def fold_shuffles(self) -> None:
        """Reorder the weights that read each skip connection, in place of its channels."""
        for attention, stage in zip(self.attention, self.stages, strict=True):
            if isinstance(attention, ShuffleAttention) and attention.shuffles:
                weights = next(stage.parameters()).chunk(2, 1)[1]
                weights.copy_(weights[:, shuffled_places(weights.shape[1])])
                attention.shuffles = False

    def forward(self, skips: list[Tensor]) -> Tensor | list[Tensor]:
        x, logits = skips.pop(), []
        for attention, stage, head in zip(self.attention, self.stages, self.seg_layers, strict=True):
            skip = attention(skips.pop())
            with torch.autocast(x.device.type, enabled=False):  # which would upsample in float32
                x = torch.cat([functional.interpolate(x, skip.shape[2:], mode="trilinear"), skip], 1)
            del skip
            x = stage(x)
            if self.deep_supervision or not skips:
                logits.append(head(x))
        return logits[::-1] if self.deep_supervision else logits[0]


class PelvicUNet(nn.Module):
    """Returns logits; with `deep_supervision`, one tensor for each decoder level, finest first.

    The defaults are the paper's network.

    Args:
        strides: The max pooling before each level.
        attention_groups: G of shuffle attention, or None for plain skip connections.
        output_bias: Where the heads' biases start, or None for heads without.
        input_offset: Added to the input. nnU-Net pads with zeros, so this is the intensity that padding stands for.
    """

    def __init__(
        self,
        input_channels: int = 1,
        num_classes: int = 10,
        *,
        features_per_stage: Sequence[int] = (32, 64, 128, 256, 320, 320),
        kernel_sizes: Sequence[Sequence[int]] = KERNEL_SIZES,
        strides: Sequence[Sequence[int]] = STRIDES,
        attention_groups: int | None = 16,
        output_bias: float | None = None,
        input_offset: float = 0.0,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        self.input_offset = input_offset
        *skips, bottleneck = features_per_stage
        widths = zip([input_channels, *skips], [*skips, bottleneck], [*skips, skips[-1]], strict=True)
        self.encoder = nn.ModuleList(
            nn.Sequential(
                nn.MaxPool3d(shape3(stride)) if max(stride) > 1 else nn.Identity(), _two_convolutions(w, kernel)
            )
            for w, kernel, stride in zip(widths, kernel_sizes, strides, strict=True)
        )
        self.decoder = Decoder(skips[::-1], num_classes, attention_groups, output_bias is not None, deep_supervision)
        initialise(self, output_bias)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        x = x + self.input_offset
        skips = []
        for level in self.encoder:
            x = level(x)
            skips.append(x)
        return self.decoder(skips)


def initialise(network: nn.Module, output_bias: float | None) -> None:
    """He initialisation. A negative output bias spares a short run from first learning that organs are rare."""
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            nn.init.kaiming_normal_(module.weight, a=NEGATIVE_SLOPE)
            if module.bias is not None:
                nn.init.constant_(module.bias, (output_bias or 0.0) if "seg_layers" in name else 0.0)
