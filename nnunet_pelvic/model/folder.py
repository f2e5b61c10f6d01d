"""nnU-Net's model folders, from our trainers or its own."""

import json
import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.islands import GAINS_FILE
from nnunet_pelvic.model.profile import PROFILE_FILE, Profile
from nnunet_pelvic.model.trained import Model, Stage, StageInfo
from nnunet_pelvic.networks.build import build_network
from nnunet_pelvic.preprocessing import REFINE_FOLDER

CHECKPOINT = "checkpoint_final.pth"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Without running anything in it: only tensors, plain values and NumPy's numbers are let through."""
    scalar = np.float64().__reduce__()[0]
    numbers: list[Any] = [
        scalar,
        (scalar, "numpy.core.multiarray.scalar"),
        np.dtype,
        *(type(np.dtype(c)) for c in "?bhilqefd"),
    ]
    try:
        with torch.serialization.safe_globals(numbers):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InputError(f"{path} is damaged, or holds more than weights and numbers. Copy it again.") from error


def read_model_folder(folder: Path, folds: Sequence[str]) -> Model:
    if not (folder / "plans.json").is_file():
        inside = [str(file.parent) for file in folder.glob("*/plans.json")]
        remedy = f"Give {' or '.join(inside)}" if inside else "Give the folder that `train` printed as its last line"
        raise InputError(f"{folder} is not a model folder: it has no plans.json. {remedy}.")
    dataset_json = json.loads((folder / "dataset.json").read_bytes())
    channels = [str(name) for name in (dataset_json.get("channel_names") or dataset_json["modality"]).values()]
    if len(channels) != 1 or "ct" not in channels[0].lower():
        raise InputError(f"{folder} is a model for {', '.join(channels)}. Give one whose only channel is CT.")
    coarse = _read_stage(folder, folds, dataset_json)
    if not coarse.info.is_ours:
        return Model(dataset_json, coarse)
    fine = None
    if Model(dataset_json, coarse).protocol.refine:
        fine = _read_stage(folder / REFINE_FOLDER, folds, dataset_json)
    gains: Counter[str] = Counter()
    for fold in coarse.info.folds:
        if (file := folder / f"fold_{fold}" / "validation" / GAINS_FILE).exists():
            gains.update(json.loads(file.read_bytes()))
    return Model(
        dataset_json, coarse, fine, Profile.model_validate_json((folder / PROFILE_FILE).read_bytes()), dict(gains)
    )


def _read_stage(folder: Path, folds: Sequence[str], dataset_json: dict[str, Any]) -> Stage:
    finished = sorted(file.parent.name.removeprefix("fold_") for file in folder.glob(f"fold_*/{CHECKPOINT}"))
    if not finished or not set(folds) <= set(finished):
        missing = " ".join(["fold", *sorted(set(folds) - set(finished))])
        raise InputError(f"{folder} has no finished {missing}. Run `train` again: it goes on where it stopped.")
    checkpoints = [read_checkpoint(folder / f"fold_{fold}" / CHECKPOINT) for fold in folds or finished]
    plans, name = json.loads((folder / "plans.json").read_bytes()), checkpoints[0]["init_args"]["configuration"]
    configuration = _complete_configuration(plans, name)
    if configuration.get("previous_stage"):
        raise InputError(f"{folder} is the second half of a cascade, which needs two inputs. Use its 3d_fullres model.")
    scores = [(checkpoint.get("logging") or {}).get("mean_fg_dice") or [0] for checkpoint in checkpoints]
    info = StageInfo(
        plans=plans | {"configurations": {name: configuration}},
        trainer=checkpoints[0]["trainer_name"],
        folds=tuple(folds or finished),
        skill=float(np.nan_to_num([score[-1] for score in scores]).mean()),
    )
    for fold, checkpoint in zip(info.folds, checkpoints, strict=True):
        recorded = checkpoint["init_args"]
        if info.is_ours and (
            recorded["dataset_json"] != dataset_json or _inputs(recorded["plans"], name) != _inputs(plans, name)
        ):
            raise InputError(
                f"Fold {fold} of {folder} was trained with other labels or plans than those in the folder, so its "
                "outputs would be misread. Train it again, or restore dataset.json and plans.json."
            )
    weights = [checkpoint["network_weights"] for checkpoint in checkpoints]
    return Stage(info, lambda: [_network(folder, info, dataset_json, state) for state in weights])


def _inputs(plans: dict[str, Any], name: str) -> list[object]:
    """What decides the numbers that a network is given."""
    configuration = _complete_configuration(plans, name)
    shared = [plans["transpose_forward"], plans["foreground_intensity_properties_per_channel"]]
    return [
        *shared,
        *(configuration.get(key) for key in ("spacing", "spacing_tolerance", "patch_size", "preprocessor_name")),
    ]


def _complete_configuration(plans: dict[str, Any], name: str) -> dict[str, Any]:
    configuration = plans["configurations"][name]
    if "inherits_from" in configuration or "architecture" not in configuration:  # the latter before nnU-Net 2.4
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        configuration = dict(PlansManager(plans).get_configuration(name).configuration)
        configuration.pop("inherits_from", None)
    return configuration


def _network(folder: Path, info: StageInfo, dataset_json: dict[str, Any], weights: Mapping[str, Tensor]) -> nn.Module:
    if info.is_ours:
        return build_network(info.configuration["architecture"], len(dataset_json["labels"]) - 1, weights, folder)
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    architecture = info.configuration["architecture"]
    imported = [
        architecture["network_class_name"],
        *map(architecture["arch_kwargs"].get, architecture["_kw_requires_import"]),
    ]
    if not all(name.startswith(("dynamic_network_architectures.", "torch.nn.")) for name in imported if name):
        raise InputError(f"The plans in {folder} name code from outside nnU-Net. Use nnUNetv2_predict if you trust it.")
    plans = PlansManager(info.plans)
    outputs = plans.get_label_manager(dataset_json).num_segmentation_heads
    try:
        trainer = recursive_find_trainer_class_by_name(info.trainer)
        configuration = plans.get_configuration(plans.available_configurations[0])
        network = trainer.build_network_architecture(plans, configuration, 1, outputs, False)
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The network in {folder} cannot be built: its trainer {info.trainer} is not installed, or its weights "
            "do not fit its plans. Install that trainer, or copy the model again."
        ) from error
    return network
