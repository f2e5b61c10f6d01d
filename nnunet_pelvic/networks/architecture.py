"""A network as data: the ``architecture`` entry of nnU-Net's plans."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from nnunet_pelvic.structures.recipe import Network

CLASSES = {
    "pelvic-unet": "nnunet_pelvic.networks.pelvic_unet.PelvicUNet",
    "resunet3d": "nnunet_pelvic.networks.resunet.ResUNet3D",
    "nnunet-plain": "nnunet_pelvic.networks.stock_unet.PlainUNet",
    "nnunet-residual": "nnunet_pelvic.networks.stock_unet.ResidualUNet",
}
STOCK_NETWORKS: dict[str, Network] = {"PlainConvUNet": "nnunet-plain", "ResidualEncoderUNet": "nnunet-residual"}
STOCK_LAYERS = {
    "conv_op": "torch.nn.Conv3d",
    "conv_bias": True,
    "norm_op": "torch.nn.InstanceNorm3d",
    "norm_op_kwargs": {"eps": 1e-5, "affine": True},
    "nonlin": "torch.nn.LeakyReLU",
    "nonlin_kwargs": {"inplace": True},
}
RESIDUAL_BLOCKS = (1, 3, 4, 6)  # by level, as nnU-Net's residual planners have them; the last holds for the rest
ATTENTION_GROUPS = 16
OUTPUT_BIAS = -4.0


class Design(Protocol):
    """What a recipe says of its network."""

    @property
    def network(self) -> Network: ...
    @property
    def shuffle_attention(self) -> bool: ...
    @property
    def output_bias(self) -> bool: ...


def describe(
    recipe: Design,
    features: Sequence[int],
    kernel_sizes: Sequence[Sequence[int]],
    strides: Sequence[Sequence[int]],
    padding: float = 0.0,
) -> dict[str, Any]:
    """The recipe's network, with as many levels as both `features` and `strides` provide for.

    Args:
        padding: The standardised intensity that the plans store as zero.
    """
    levels = min(len(features), len(strides))
    arguments: dict[str, Any] = {
        "features_per_stage": list(features[:levels]),
        "kernel_sizes": [list(map(int, kernel)) for kernel in kernel_sizes[:levels]],
        "strides": [list(map(int, stride)) for stride in strides[:levels]],
        "output_bias": OUTPUT_BIAS if recipe.output_bias else None,
    }
    if padding:
        arguments["input_offset"] = padding
    if recipe.network == "pelvic-unet":
        arguments["attention_groups"] = _groups(features[:levels]) if recipe.shuffle_attention else None
    if recipe.network == "nnunet-plain":
        arguments |= STOCK_LAYERS | {"n_stages": levels, "n_conv_per_stage": 2, "n_conv_per_stage_decoder": 2}
    if recipe.network == "nnunet-residual":
        blocks = [RESIDUAL_BLOCKS[min(level, len(RESIDUAL_BLOCKS) - 1)] for level in range(levels)]
        arguments |= STOCK_LAYERS | {"n_stages": levels, "n_blocks_per_stage": blocks, "n_conv_per_stage_decoder": 1}
    return _entry(recipe.network, arguments)


def _entry(network: Network, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"network_class_name": CLASSES[network], "arch_kwargs": arguments, "_kw_requires_import": []}


def stock_network(class_name: str) -> Network | None:
    """Which of nnU-Net's own two networks a class in its plans is, if either."""
    module, _, name = class_name.rpartition(".")
    return STOCK_NETWORKS.get(name) if module.startswith("dynamic_network_architectures.") else None


def adapted(
    network: Network, arguments: dict[str, Any], backward: Sequence[int] = (0, 1, 2), flips: Sequence[int] = ()
) -> dict[str, Any]:
    """One of nnU-Net's own networks, just as its plans describe it, for our trainers.

    Args:
        backward: The transposition from its axes to those that it is to be given.
        flips: Of those, the axes that it must turn around.
    """
    turned = {
        key: [[sizes[axis] for axis in backward] for sizes in arguments[key]] for key in ("kernel_sizes", "strides")
    }
    return _entry(network, arguments | turned | {"flips": list(flips), "output_bias": OUTPUT_BIAS})


def _groups(features: Sequence[int]) -> int:
    return math.gcd(ATTENTION_GROUPS, *(width // 2 for width in features))
