"""Fits any planner's plans to our trainers, and refuses data and models that no longer belong together."""

import json
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.networks.architecture import CLASSES, describe
from nnunet_pelvic.plans.planner import CONFIGURATION
from nnunet_pelvic.plans.settings import complete
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION, REFINE_FOLDER
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo
from nnunet_pelvic.structures.recipe import Recipe


def adopt_plans(plans: dict[str, Any], name: str, info: DatasetInfo, network: str) -> tuple[dict[str, Any], Recipe]:
    """Give `plans` our network and label manager, and complete the recipe. Spacing and intensities stay as made."""
    configuration = PlansManager(plans).get_configuration(name)
    if len(configuration.patch_size) != 3 or configuration.previous_stage_name:
        raise InputError(f"Configuration {name} is 2D or a cascade, which this trainer is not. Use {CONFIGURATION}.")
    recipe = info.protocol.recipe
    if recipe.network != network:  # one network's rates and augmentation do not suit the other
        recipe = Recipe.model_validate({"network": network, **recipe.model_dump(include={"epochs", "steps_per_epoch"})})
    ours = plans.setdefault(KEY, {"format_version": 1, "digest": info.digest, "size": "paper"})
    recipe = complete(recipe, ours["size"])
    if configuration.network_arch_class_name != CLASSES[network]:
        kernels, strides = (configuration.network_arch_init_kwargs[key] for key in ("kernel_sizes", "strides"))
        plans["configurations"][name]["architecture"] = describe(recipe, recipe.features or (), kernels, strides)
    plans["label_manager"] = "OverlapLabelManager"
    return plans, recipe


def model_folder(trainer: str, plans: dict[str, Any], configuration: str = CONFIGURATION) -> Path:
    if configuration == REFINE_CONFIGURATION:
        return model_folder(trainer, plans) / REFINE_FOLDER
    return paths.root("nnUNet_results") / plans["dataset_name"] / f"{trainer}__{plans['plans_name']}__{configuration}"


def _holds_other_data(folder: Path, info: DatasetInfo) -> bool:
    file = folder / "dataset.json"
    return file.exists() and json.loads(file.read_bytes()).get(KEY, {}).get("digest") != info.digest


def check_nothing_is_stale(plans: dict[str, Any], info: DatasetInfo, model: Path, fold: int | str) -> None:
    raw = paths.root("nnUNet_raw") / plans["dataset_name"]
    if plans[KEY]["digest"] != info.digest or _holds_other_data(raw, info):
        raise InputError(f"{raw} changed after it was planned. Run nnUNetv2_plan_and_preprocess again, with --clean.")
    if _holds_other_data(model, info) and any(f.parent.name != f"fold_{fold}" for f in model.glob("fold_*/*.pth")):
        raise InputError(f"{model} holds folds that were trained on an earlier form of the dataset. Move it away.")
    splits = raw / "splits_final.json"
    if fold != "all" and splits.exists() and not 0 <= int(fold) < (count := len(json.loads(splits.read_bytes()))):
        # nnU-Net would draw a random split, which may put one patient on both sides.
        raise InputError(f"{raw} has {count} folds, numbered from 0, so there is no fold {fold}. Choose one, or all.")
