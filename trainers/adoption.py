"""Fits any planner's plans to our trainers, and refuses data and models that no longer belong together."""

import json
import logging
from pathlib import Path

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.plans import CONFIGURATION, PLANS_FILE, Architecture, Plans, PlansOrigin, read_json
from nnunet_pelvic.model.provenance import DATASET_FILE
from nnunet_pelvic.model.recipe import PLANS_VERSION, ResolvedRecipe, resolve
from nnunet_pelvic.networks.architecture import CLASSES, adapted, describe, stock_network
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION, REFINE_FOLDER
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo
from nnunet_pelvic.structures.recipe import Network, Recipe

log = logging.getLogger(__name__)

TRAINERS: dict[Network, str] = {
    "pelvic-unet": "PelvicSATrainer",
    "resunet3d": "ResUNet3DTrainer",
    "nnunet-plain": "MaskedPlainTrainer",
    "nnunet-residual": "MaskedResidualTrainer",
}


def adopt_plans(plans: Plans, name: str, info: DatasetInfo, network: Network) -> Plans:
    """Give `plans` our network and label manager. Spacing and intensities stay as they were made."""
    configuration = plans.configuration(name)
    if len(configuration.patch_size) != 3 or configuration.previous_stage:
        raise InputError(f"Configuration {name} is 2D or a cascade, which this trainer is not. Use {CONFIGURATION}.")
    origin = plans.origin or _first_origin(model_folder(TRAINERS[network], plans, name), info)
    plans = plans.changed(origin=origin, label_manager="OverlapLabelManager")
    if info.protocol.recipe.network != network and not origin.parent:
        _warn_of_other_network(plans, info, network)
    if configuration.architecture.network_class_name == CLASSES[network]:
        return plans
    levels = configuration.architecture.arch_kwargs
    planned = stock_network(configuration.architecture.network_class_name)
    if planned == network:
        description = adapted(network, levels)
    else:
        recipe = recipe_for(plans, info, network)
        description = describe(
            recipe, recipe.features, levels["kernel_sizes"], levels["strides"], plans.intensities.padding
        )
    if planned and planned != network:
        log.warning(
            "%s trains its own network, in place of the one in %s. To keep that one, use -tr %s.",
            TRAINERS[network], plans.plans_name, TRAINERS[planned],
        )  # fmt: skip
    architecture = Architecture.model_validate(description)
    entry = plans.configurations[name] | {"architecture": architecture.to_dict()}
    return plans.changed(configurations=plans.configurations | {name: entry})


def recipe_for(plans: Plans, info: DatasetInfo, network: Network) -> ResolvedRecipe:
    """All that the protocol states holds for `network` too, even if it was written for the other one."""
    recipe = info.protocol.recipe
    if recipe.network != network and plans.ours.format_version == 1:  # such a model goes on as it began
        recipe = Recipe(**recipe.model_dump(include={"epochs", "steps_per_epoch"}))
    return resolve(recipe.model_copy(update={"network": network}), plans.ours.size, plans.ours.format_version)


def _first_origin(model: Path, info: DatasetInfo) -> PlansOrigin:
    """For plans from one of nnU-Net's own planners. A model that was begun with them keeps its format."""
    is_begun = any(model.glob("fold_*/*.pth"))
    version = Plans.read(model / PLANS_FILE).ours.format_version if is_begun else PLANS_VERSION
    return PlansOrigin.model_validate({"format_version": version, "digest": info.digest, "size": "paper"})


def _warn_of_other_network(plans: Plans, info: DatasetInfo, network: Network) -> None:
    planned = info.protocol.recipe.network
    if plans.ours.format_version == 1:
        fate = "These plans are from an earlier release, so only the recipe's length is kept"
    else:
        fate = "The rest of the recipe is kept"
    log.warning(
        "The protocol %s has a recipe for %s (%s), but this trains %s. %s.",
        info.protocol.name, planned, TRAINERS[planned], network, fate,
    )  # fmt: skip


def stage_folder(model: Path, configuration: str) -> Path:
    return model / REFINE_FOLDER if configuration == REFINE_CONFIGURATION else model


def model_folder(trainer: str, plans: Plans, configuration: str = CONFIGURATION) -> Path:
    """Where nnU-Net keeps this model, except that the fine stage lives inside its coarse model's folder."""
    named_after = CONFIGURATION if configuration == REFINE_CONFIGURATION else configuration
    model = paths.root("nnUNet_results") / plans.dataset_name / f"{trainer}__{plans.plans_name}__{named_after}"
    return stage_folder(model, configuration)


def _holds_other_data(folder: Path, info: DatasetInfo) -> bool:
    file = folder / DATASET_FILE
    return file.exists() and read_json(file).get(KEY, {}).get("digest") != info.digest


def check_nothing_is_stale(plans: Plans, info: DatasetInfo, model: Path, fold: int | str) -> None:
    raw = paths.root("nnUNet_raw") / plans.dataset_name
    if plans.ours.digest != info.digest or _holds_other_data(raw, info):
        raise InputError(f"{raw} changed after it was planned. Run `nnUNetv2_plan_and_preprocess --clean` again.")
    has_other_folds = any(file.parent.name != f"fold_{fold}" for file in model.glob("fold_*/*.pth"))
    if has_other_folds and _holds_other_data(model, info):
        raise InputError(f"{model} holds folds that were trained on an earlier form of the dataset. Move it away.")
    splits = raw / paths.SPLITS
    if fold == "all" or not splits.exists():
        return
    count = len(json.loads(splits.read_bytes()))
    if not 0 <= int(fold) < count:  # nnU-Net would draw a random split, which may put one patient on both sides
        raise InputError(f"{raw} has {count} folds, numbered from 0, so there is no fold {fold}. Choose one, or all.")
