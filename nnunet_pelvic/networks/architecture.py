"""A network as data: the ``architecture`` entry of nnU-Net's plans."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.structures.recipe import Network

CLASSES = {
    "pelvic-unet": "nnunet_pelvic.networks.pelvic_unet.PelvicUNet",
    "resunet3d": "nnunet_pelvic.networks.resunet.ResUNet3D",
}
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
    return {"network_class_name": CLASSES[recipe.network], "arch_kwargs": arguments, "_kw_requires_import": []}


def narrowed(architecture: dict[str, Any], width: int) -> dict[str, Any]:
    """The same design with `width` features at the first level, and the others in proportion."""
    arguments = architecture["arch_kwargs"]
    first = arguments["features_per_stage"][0]
    if not 2 <= width <= first or width % 2:
        raise InputError(f"A width of {width} does not narrow this network. Give an even number from 2 to {first}.")
    features = [2 * math.ceil(old * width / first / 2) for old in arguments["features_per_stage"]]
    changes: dict[str, Any] = {"features_per_stage": features, "output_bias": OUTPUT_BIAS}
    if arguments.get("attention_groups"):
        changes["attention_groups"] = _groups(features)
    return architecture | {"arch_kwargs": arguments | changes}


def _groups(features: Sequence[int]) -> int:
    return math.gcd(ATTENTION_GROUPS, *(width // 2 for width in features))
