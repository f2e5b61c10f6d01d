"""Fits any planner's plans to our trainers, and refuses data and models that no longer belong together."""

import json
from pathlib import Path

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.plans import CONFIGURATION, Architecture, Origin, Plans, read_json
from nnunet_pelvic.model.provenance import DATASET_FILE
from nnunet_pelvic.model.recipe import ResolvedRecipe, resolve
from nnunet_pelvic.networks.architecture import CLASSES, describe
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION, REFINE_FOLDER
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo
from nnunet_pelvic.structures.recipe import Network, Recipe

TRAINERS: dict[Network, str] = {"pelvic-unet": "PelvicSATrainer", "resunet3d": "ResUNet3DTrainer"}
# What a recipe says of the data and of the run's length holds for either network. The rest is made for one.
SHARED_KEYS = {"spacing_mm", "patch", "batch_size", "clip_percentiles", "window_hu", "epochs", "steps_per_epoch"}


def adopt_plans(plans: Plans, name: str, info: DatasetInfo, network: Network) -> Plans:
    """Give `plans` our network and label manager. Spacing and intensities stay as they were made."""
    configuration = plans.configuration(name)
    if len(configuration.patch_size) != 3 or configuration.previous_stage:
        raise InputError(f"Configuration {name} is 2D or a cascade, which this trainer is not. Use {CONFIGURATION}.")
    origin = plans.origin or Origin(format_version=1, digest=info.digest, size="paper")
    plans = plans.changed(origin=origin, label_manager="OverlapLabelManager")
    if configuration.architecture.network_class_name == CLASSES[network]:
        return plans
    _check_trainer_suits(plans, name, info, network)
    recipe = recipe_for(plans, info, network)
    levels = configuration.architecture.arch_kwargs
    architecture = Architecture.model_validate(
        describe(recipe, recipe.features, levels["kernel_sizes"], levels["strides"], plans.intensities.padding)
    )
    entry = plans.configurations[name] | {"architecture": architecture.to_dict()}
    return plans.changed(configurations=plans.configurations | {name: entry})


def recipe_for(plans: Plans, info: DatasetInfo, network: Network) -> ResolvedRecipe:
    recipe = info.protocol.recipe
    if recipe.network != network:
        recipe = Recipe(network=network, **recipe.at(plans.ours.size).model_dump(include=SHARED_KEYS))
    return resolve(recipe, plans.ours.size, plans.ours.format_version)


def unusable_keys(plans: Plans, info: DatasetInfo, network: Network) -> list[str]:
    """What the protocol's recipe states that `network` would be trained without."""
    recipe = info.protocol.recipe.at(plans.ours.size)
    if recipe.network == network:
        return []
    return list(recipe.model_dump(exclude_defaults=True, exclude={*SHARED_KEYS, "paper"}))


def _check_trainer_suits(plans: Plans, name: str, info: DatasetInfo, network: Network) -> None:
    """A model that an earlier release began with this trainer may go on as it began."""
    dropped = unusable_keys(plans, info, network)
    is_begun = any(model_folder(TRAINERS[network], plans, name).glob("fold_*/*.pth"))
    if dropped and not is_begun:
        planned = info.protocol.recipe.network
        raise InputError(
            f"The protocol {info.protocol.name} has a recipe for {planned}, whose {', '.join(dropped)} "
            f"{TRAINERS[network]} would drop. Use `-tr {TRAINERS[planned]}`, or convert with a protocol whose "
            f'recipe says network = "{network}".'
        )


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
    splits = raw / "splits_final.json"
    if fold == "all" or not splits.exists():
        return
    count = len(json.loads(splits.read_bytes()))
    if not 0 <= int(fold) < count:  # nnU-Net would draw a random split, which may put one patient on both sides
        raise InputError(f"{raw} has {count} folds, numbered from 0, so there is no fold {fold}. Choose one, or all.")
