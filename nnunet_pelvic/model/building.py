"""A stage's torch networks, from its plans and its weights. No code that a model brings is run."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.trained import StageInfo
from nnunet_pelvic.networks.build import build_networks


def networks_of(
    info: StageInfo, dataset_json: dict[str, Any], folds: Iterable[Mapping[str, Tensor]], where: object
) -> list[nn.Module]:
    """One for each fold's weights. `where` names the model in messages."""
    if info.is_ours:
        outputs = len(dataset_json["labels"]) - 1
        return build_networks(info.configuration.architecture.to_dict(), outputs, folds, where)
    if info.classes:
        dataset_json = {"labels": {name: value for value, name in enumerate(["background", *info.classes])}}
    return [_stock_network(where, info, dataset_json, weights) for weights in folds]


def _stock_network(
    where: object, info: StageInfo, dataset_json: dict[str, Any], weights: Mapping[str, Tensor]
) -> nn.Module:
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    architecture = info.configuration.architecture
    imported = [architecture.network_class_name, *map(architecture.arch_kwargs.get, architecture.requires_import)]
    if not all(name.startswith(("dynamic_network_architectures.", "torch.nn.")) for name in imported if name):
        raise InputError(f"The plans in {where} name code from outside nnU-Net. Use nnUNetv2_predict if you trust it.")
    plans = PlansManager(info.plans.to_dict())
    outputs = plans.get_label_manager(dataset_json).num_segmentation_heads
    try:
        with warnings.catch_warnings(action="ignore"):  # the search imports all its trainers
            trainer = recursive_find_trainer_class_by_name(info.trainer)
        configuration = plans.get_configuration(plans.available_configurations[0])
        network = trainer.build_network_architecture(plans, configuration, 1, outputs, False)
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The network in {where} cannot be built: its trainer {info.trainer} is not installed, or its weights "
            "do not fit its plans. Install that trainer, or copy the model again."
        ) from error
    return network.eval()
