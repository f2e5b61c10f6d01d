"""Starting from another model's weights: one of ours, or any of nnU-Net's."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model import totalsegmentator
from nnunet_pelvic.model.orientation import flipped_axes, orientation_of
from nnunet_pelvic.model.plans import CONFIGURATION, Architecture, Plans
from nnunet_pelvic.model.reading import read_model
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.networks.architecture import adapted, stock_network
from nnunet_pelvic.plans.planner import SMALL_PATCH_VOXELS, SPACING_TOLERANCE
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION
from nnunet_pelvic.structures.matching import match_name
from nnunet_pelvic.structures.protocol import Protocol

FINE_TUNING_RATE_SHARE = 0.3


def read_base(path: Path, protocol: Protocol) -> Model:
    """Of TotalSegmentator, the part that has most of the protocol's structures."""
    variant = totalsegmentator.variant_named(path)
    if variant is None:
        return read_model(path)
    offers = (totalsegmentator.PARTS[number].classes for number in variant.parts)
    classes = max(offers, key=lambda names: sum(match_name(name, protocol) in protocol.names for name in names))
    return replace(read_model(path, classes=classes), parts={})


def plans_for_stock_model(model: Model, own: Plans, orientation: str | None) -> Plans:
    """`own`, with the network, spacing and intensities of a model from one of nnU-Net's own trainers.

    At the small size the patch is cut down to one that a CPU can learn from.
    """
    info = model.coarse.info
    theirs = info.configuration
    network = stock_network(theirs.architecture.network_class_name)
    if network is None or info.is_flat or theirs.to_dict().get("normalization_schemes") != ["CTNormalization"]:
        raise InputError(
            f"{model.name} cannot be fine-tuned. Give a 3D model with nnU-Net's CT normalisation, and with its plain "
            "or its residual-encoder U-Net."
        )
    backward = info.plans.transpose_backward
    flips = flipped_axes(orientation_of(model, orientation))
    architecture = Architecture.model_validate(adapted(network, theirs.architecture.arch_kwargs, backward, flips))
    spacing = np.take(theirs.spacing, backward)
    patch, step = np.array(info.patch), np.array(info.tile_step)
    while own.ours.size == "small" and patch.prod() > SMALL_PATCH_VOXELS and (patch > 2 * step).any():
        longest = np.argmax(patch * spacing * (patch > 2 * step))
        patch[longest] -= step[longest]
    configuration = own.configuration().changed(
        architecture=architecture,
        spacing=tuple(spacing.tolist()),
        spacing_tolerance=SPACING_TOLERANCE,
        patch_size=tuple(patch.tolist()),
    )
    plans = own.with_configurations({CONFIGURATION: configuration})
    return plans.changed(foreground_intensity_properties_per_channel={"0": info.plans.intensities})


def start_from(
    base: Path, network: nn.Module, protocol: Protocol, configuration: str, fold: str
) -> tuple[list[str], bool]:
    """Copy the weights of the same fold, or of the first. An output that competed becomes its lead over the background.

    Returns:
        The outputs that `base` has, while the rest stay fresh; and whether it was trained under another loss than ours.
    """
    model = read_base(base, protocol)
    stage = model.fine if configuration == REFINE_CONFIGURATION else model.coarse
    if stage is None:
        return [], False
    folds = stage.info.folds
    theirs = stage.networks()[folds.index(fold) if fold in folds else 0].state_dict()
    competing = model.softmax_outputs
    outputs = zip(model.protocol.names, competing or range(len(model.protocol.names)), strict=True)
    matches = ((match_name(name, protocol), old) for name, old in outputs)
    shared = {protocol.names.index(name): old for name, old in matches if name in protocol.names}
    turned = (0, 1, 2) if stage.info.is_ours else stage.info.plans.transpose_backward
    for key, weights in network.state_dict().items():
        values = theirs[key].permute(0, 1, *(axis + 2 for axis in turned)) if weights.ndim == 5 else theirs[key]
        if "seg_layers" in key:
            weights[list(shared)] = (values - values[0] if competing else values)[list(shared.values())]
        else:
            weights.copy_(values)
    return [protocol.names[new] for new in shared], not stage.info.is_ours
