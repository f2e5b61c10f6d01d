"""ResUNet3D: a U-Net of residual blocks with BatchNorm."""

from collections.abc import Sequence

from dynamic_network_architectures.building_blocks.residual_encoders import ResidualEncoder
from dynamic_network_architectures.building_blocks.unet_residual_decoder import UNetResDecoder
from torch import Tensor, nn

from nnunet_pelvic.networks.pelvic_unet import initialise


class ResUNet3D(nn.Module):
    """One residual block a level on the way down and one on the way up. Arguments are as for `PelvicUNet`."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        features_per_stage: Sequence[int],
        kernel_sizes: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        output_bias: float | None = None,
        input_offset: float = 0.0,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        self.input_offset = input_offset
        encoder = ResidualEncoder(
            input_channels,
            len(features_per_stage),
            features_per_stage,
            nn.Conv3d,
            kernel_sizes,
            strides,
            n_blocks_per_stage=1,
            norm_op=nn.BatchNorm3d,
            norm_op_kwargs={},
            nonlin=nn.ReLU,
            nonlin_kwargs={"inplace": True},
            return_skips=True,
        )
        self.decoder = UNetResDecoder(encoder, num_classes, 1, deep_supervision)
        initialise(self, output_bias)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        return self.decoder(self.decoder.encoder(x + self.input_offset))
