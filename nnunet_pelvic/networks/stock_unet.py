"""nnU-Net's own two networks, as our trainers need them. Their weights have the same names as in its models."""

from collections.abc import Sequence
from typing import Any

from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from torch import Tensor, nn

LAYERS = ("conv_op", "norm_op", "dropout_op", "nonlin")


class _Adapted(nn.Module):
    """Args:
    flips: The axes in which the images that its weights were first trained on differ from canonical ones.
    output_bias, input_offset: As for `PelvicUNet`.
    arguments: As in nnU-Net's plans. Layers are named as text, and can only be torch's own.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        flips: Sequence[int] = (),
        output_bias: float | None = None,
        input_offset: float = 0.0,
        **arguments: Any,
    ) -> None:
        layers = {key: getattr(nn, arguments[key].rpartition(".")[2]) for key in LAYERS if arguments.get(key)}
        super().__init__(input_channels=input_channels, num_classes=num_classes, **arguments | layers)
        self.flips = [axis + 2 for axis in flips]
        self.input_offset = input_offset
        network: Any = self
        network.apply(network.initialize)
        for head in network.decoder.seg_layers:
            nn.init.constant_(head.bias, output_bias or 0.0)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        logits = super().forward(self.flipped(x + self.input_offset))
        return [self.flipped(level) for level in logits] if isinstance(logits, list) else self.flipped(logits)

    def flipped(self, x: Tensor) -> Tensor:
        return x.flip(self.flips) if self.flips else x


class PlainUNet(_Adapted, PlainConvUNet):
    pass


class ResidualUNet(_Adapted, ResidualEncoderUNet):
    pass
