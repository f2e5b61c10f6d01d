"""Learning from another model: starting from its weights, or imitating it."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from nnunet_pelvic.model.reading import read_model
from nnunet_pelvic.model.torch_backend import for_prediction
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION
from nnunet_pelvic.structures.matching import match_name
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.trainers.data.patches import Batch

FINE_TUNING_RATE_SHARE = 0.3
CONTOUR_SHARE = 0.5  # of a student's target, where there are contours; the teacher's probability is the rest


def start_from(base: Path, network: nn.Module, protocol: Protocol, configuration: str, fold: str) -> list[str]:
    """Copy the weights of the same fold, or of the first. Returns the outputs that `base` has; the rest stay fresh."""
    model = read_model(base)
    stage = model.fine if configuration == REFINE_CONFIGURATION else model.coarse
    if stage is None:
        return []
    folds = stage.info.folds
    theirs = stage.networks()[folds.index(fold) if fold in folds else 0].state_dict()
    matches = ((match_name(name, protocol), old) for old, name in enumerate(model.protocol.names))
    shared = {protocol.names.index(name): old for name, old in matches if name in protocol.names}
    for key, weights in network.state_dict().items():
        if "seg_layers" in key:
            weights[list(shared)] = theirs[key][list(shared.values())]
        else:
            weights.copy_(theirs[key])
    return [protocol.names[new] for new in shared]


class Teacher:
    """Gives batches a model's beliefs as targets. Its folds take turns, which on average is the ensemble."""

    def __init__(self, path: Path, configuration: str, outputs: Sequence[int], device: torch.device) -> None:
        model = read_model(path)
        fine = model.fine if configuration == REFINE_CONFIGURATION else None
        networks = [for_prediction(network) for network in (fine or model.coarse).networks()]
        self.turns = itertools.cycle([n.to(device, memory_format=torch.channels_last_3d) for n in networks])  # type: ignore[call-overload]
        self.outputs = list(outputs)

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Batch:
        belief = next(self.turns)(batch["data"])[:, self.outputs].float().sigmoid()
        target = torch.lerp(belief, batch["target"].float(), CONTOUR_SHARE * batch["mask"])
        return Batch(data=batch["data"], target=target, mask=torch.ones_like(batch["mask"]))
