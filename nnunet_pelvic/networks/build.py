"""A trained network of ours, from its description and its weights."""

import pydoc
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.networks.architecture import CLASSES


def build_network(
    architecture: Mapping[str, Any], outputs: int, weights: Mapping[str, Tensor], where: object
) -> nn.Module:
    """`where` names the model in messages."""
    if architecture["network_class_name"] not in CLASSES.values():
        raise InputError(f"{where} names a network that this release does not have. Upgrade nnunet-pelvic.")
    network_class: Any = pydoc.locate(architecture["network_class_name"])
    try:
        network = network_class(1, outputs, **architecture["arch_kwargs"])
        network.load_state_dict(weights)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The weights in {where} do not fit its plans and labels. Copy the model again.") from error
    return network.eval()
