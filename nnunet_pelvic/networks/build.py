"""Trained networks of ours, from their description and their weights."""

import copy
import pydoc
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.networks.architecture import CLASSES


def build_networks(
    architecture: Mapping[str, Any], outputs: int, folds: Iterable[Mapping[str, Tensor]], where: object
) -> list[nn.Module]:
    """One for each fold's weights. `where` names the model in messages."""
    if architecture["network_class_name"] not in CLASSES.values():
        raise InputError(f"{where} names a network that this release does not have. Upgrade nnunet-pelvic.")
    network_class: Any = pydoc.locate(architecture["network_class_name"])
    arguments = architecture["arch_kwargs"]
    networks: list[nn.Module] = []
    try:
        for weights in folds:
            # A copy takes a sixth of the time of drawing initial weights.
            network = copy.deepcopy(networks[0]) if networks else network_class(1, outputs, **arguments)
            network.load_state_dict(weights)
            networks.append(network.eval())
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The weights in {where} do not fit its plans and labels. Copy the model again.") from error
    return networks
