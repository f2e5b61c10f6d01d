"""nnU-Net's model folders, from our trainers or its own."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.building import networks_of
from nnunet_pelvic.model.calibration import Calibration, read_outcomes
from nnunet_pelvic.model.checkpoints import as_arrays, end_date, last_dice, read_checkpoint, recorded_effort
from nnunet_pelvic.model.folds import (
    CHECKPOINT,
    REPLACEMENT_PREFIX,
    asked_folds,
    check_chosen_folds,
    choose_folds,
    folds_with,
    named,
    usual_folds,
)
from nnunet_pelvic.model.islands import GAINS_FILE
from nnunet_pelvic.model.plans import PLANS_FILE, Configuration, Plans, read_json, refuse_newer
from nnunet_pelvic.model.profile import FORMAT_VERSION as PROFILE_VERSION
from nnunet_pelvic.model.profile import PROFILE_FILE, Profile
from nnunet_pelvic.model.provenance import DATASET_FILE, same_dataset
from nnunet_pelvic.model.trained import Model, Stage, StageInfo
from nnunet_pelvic.model.weights import joined_digest, network_digest
from nnunet_pelvic.preprocessing import REFINE_FOLDER
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo


def read_model_folder(folder: Path, folds: Sequence[str]) -> Model:
    """Without `folds`, those that belong together are chosen, and the model's notes say what is missing or left out."""
    dataset_json = read_json(folder / DATASET_FILE)
    channels = [str(name) for name in (dataset_json.get("channel_names") or dataset_json["modality"]).values()]
    if len(channels) != 1 or "ct" not in channels[0].lower():
        raise InputError(f"{folder} is a model for {', '.join(channels)}. Give one whose only channel is CT.")
    info = DatasetInfo.from_dataset_json(dataset_json, folder / DATASET_FILE) if KEY in dataset_json else None
    expected = _expected_folds(folder, info)
    coarse, notes = _read_stage(folder, folds, expected, dataset_json)
    if info is None or not coarse.info.is_ours:
        return Model(dataset_json, coarse, notes=tuple(notes))
    fine = None
    if info.protocol.refine:
        fine, fine_notes = _read_stage(folder / REFINE_FOLDER, folds, expected, dataset_json)
        notes += [f"In the fine stage: {note}" for note in fine_notes if note not in notes]
    for replacement in sorted(folder.glob(f"{REPLACEMENT_PREFIX}*/")):
        notes.append(f"{replacement.name} is not used yet. Run its `train` command again to finish it, or delete it.")
    gains: Counter[str] = Counter()
    for fold in coarse.info.folds:
        file = folder / f"fold_{fold}" / "validation" / GAINS_FILE
        if file.exists():
            gains.update(read_json(file))
    profile = read_json(folder / PROFILE_FILE)
    refuse_newer(profile, PROFILE_VERSION, folder / PROFILE_FILE)
    refined = info.protocol.refine.structures if info.protocol.refine else ()
    outcomes = [outcome for outcome in read_outcomes(folder, coarse.info.folds) if outcome.structure not in refined]
    outcomes += read_outcomes(folder / REFINE_FOLDER, fine.info.folds) if fine else []
    calibration = Calibration.fit(outcomes)
    return Model(dataset_json, coarse, fine, Profile.model_validate(profile), dict(gains), tuple(notes), calibration)


def _expected_folds(folder: Path, info: DatasetInfo | None) -> set[str]:
    """Those that were begun or asked for."""
    begun = {found.name.removeprefix("fold_") for found in folder.glob("fold_[0-9]/")}
    asked = asked_folds(folder)
    if asked is None and info is not None:
        asked = usual_folds(len(info.cases))
    return begun | set(asked or ())


def _read_stage(
    folder: Path, asked: Sequence[str], expected: set[str], dataset_json: dict[str, Any]
) -> tuple[Stage, list[str]]:
    finished = folds_with(folder, CHECKPOINT)
    unfinished = sorted(set(asked) - set(finished))
    if unfinished or not finished:
        what = named(unfinished) if unfinished else "fold"
        raise InputError(f"{folder} has no finished {what}. Run `train` again: it goes on where it stopped.")
    plans = Plans.read(folder / PLANS_FILE)
    files = {fold: folder / f"fold_{fold}" / CHECKPOINT for fold in sorted(asked) or finished}
    checkpoints = {fold: read_checkpoint(file) for fold, file in files.items()}
    efforts = {fold: recorded_effort(checkpoint) for fold, checkpoint in checkpoints.items()}
    if asked:
        check_chosen_folds(folder, efforts)
    folds, notes = choose_folds(efforts, () if asked else expected)

    name = checkpoints[folds[0]]["init_args"]["configuration"]
    configuration = _configuration(plans, name)
    if configuration.previous_stage:
        raise InputError(f"{folder} is the second half of a cascade, which needs two inputs. Use its 3d_fullres model.")
    held_out: dict[str, float] = {}
    held_out_cases = 0
    if configuration.architecture.is_ours:
        for fold in folds:
            _check_belongs(files[fold], checkpoints[fold]["init_args"], plans, name, dataset_json)
        held_out, held_out_cases = _held_out(folder, folds, DatasetInfo.from_dataset_json(dataset_json))
    weights = [checkpoints[fold]["network_weights"] for fold in folds]
    info = StageInfo(
        plans=plans.with_configurations({name: configuration}),
        trainer=checkpoints[folds[0]]["trainer_name"],
        folds=tuple(folds),
        skill=float(np.mean([last_dice(checkpoints[fold]) for fold in folds])),
        digest=joined_digest(network_digest(as_arrays(state)) for state in weights),
        date=max(end_date(checkpoints[fold], files[fold]) for fold in folds),
        held_out=held_out,
        held_out_cases=held_out_cases,
    )

    return Stage(info, lambda: networks_of(info, dataset_json, weights, folder)), notes


def _configuration(plans: Plans, name: str) -> Configuration:
    """nnU-Net itself translates plans from before its version 2.4, which describe no architecture."""
    if all("architecture" in entry or "inherits_from" in entry for entry in plans.configurations.values()):
        return plans.configuration(name)
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    with warnings.catch_warnings(action="ignore"):  # it advises planning again, which no user of a model can do
        entry = PlansManager(plans.to_dict()).get_configuration(name).configuration
    return Configuration.model_validate({key: value for key, value in entry.items() if key != "inherits_from"})


def _check_belongs(
    file: Path, recorded: Mapping[str, Any], plans: Plans, name: str, dataset_json: dict[str, Any]
) -> None:
    same_labels = same_dataset(recorded["dataset_json"], dataset_json)
    same_inputs = _inputs(Plans.from_dict(recorded["plans"], file), name) == _inputs(plans, name)
    if not (same_labels and same_inputs):
        raise InputError(
            f"{file.parent} was trained with other labels or plans than those in its model's folder, so its "
            "outputs would be misread. Train it again, or restore dataset.json and plans.json."
        )


def _inputs(plans: Plans, name: str) -> list[object]:
    """What decides the numbers that a network is given."""
    configuration = plans.configuration(name)
    return [
        plans.transpose_forward,
        plans.intensities.to_dict(),
        configuration.spacing,
        configuration.spacing_tolerance,
        configuration.patch_size,
        configuration.preprocessor_name,
    ]


def _held_out(folder: Path, folds: Sequence[str], info: DatasetInfo) -> tuple[dict[str, float], int]:
    """Each structure's mean DSC over the folds' validation patients, and their number."""
    files = [folder / f"fold_{fold}" / "validation" / "summary.json" for fold in folds]
    cases = [case for file in files if file.exists() for case in read_json(file)["metric_per_case"]]
    scores = {}
    for name in info.protocol.names:
        key = str(tuple(info.region(name)))
        found = [case["metrics"][key]["Dice"] for case in cases if key in case["metrics"]]
        scores[name] = [dice for dice in found if dice is not None and np.isfinite(dice)]
    return {name: round(float(np.mean(values)), 4) for name, values in scores.items() if values}, len(cases)
