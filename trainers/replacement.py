"""Decides which folds stay, and trains the others' replacements aside, so that nothing is lost until they are done."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.calibration import OUTCOMES_FILE
from nnunet_pelvic.model.checkpoints import read_checkpoint, recorded_effort
from nnunet_pelvic.model.folds import CHECKPOINT, LATEST_CHECKPOINT, REPLACEMENT_PREFIX, Effort, folds_with, named
from nnunet_pelvic.model.plans import PLANS_FILE, Plans, read_json
from nnunet_pelvic.model.provenance import DATASET_FILE, same_dataset
from nnunet_pelvic.trainers.adoption import stage_folder

log = logging.getLogger(__name__)

OTHER_CHECKPOINTS = (LATEST_CHECKPOINT, "checkpoint_best.pth")
PREDICTION_ENDINGS = (".nii.gz", ".npz", ".pkl")


@dataclass(frozen=True)
class Destination:
    """A model folder, and what it is to be trained from."""

    folder: Path
    plans: Plans
    dataset_json: dict[str, Any]

    @property
    def stages(self) -> list[Path]:
        """The coarse stage comes last, so that a fold is finished only once both are."""
        return sorted({stage_folder(self.folder, name) for name in self.plans.configurations}, reverse=True)

    @cached_property
    def holds_other_model(self) -> bool:
        """Whether what is there was trained on other data, with other plans or from another model."""
        if not (self.folder / PLANS_FILE).exists():
            return False
        same_plans = Plans.read(self.folder / PLANS_FILE).train_alike(self.plans)
        return not (same_plans and same_dataset(read_json(self.folder / DATASET_FILE), self.dataset_json))

    def plans_with_earlier_scans(self) -> Plans:
        """Folds that stay or resume may have learnt from unlabelled scans that this run is not given."""
        if not (self.folder / PLANS_FILE).exists() or self.holds_other_model:
            return self.plans
        earlier = Plans.read(self.folder / PLANS_FILE)
        return self.plans.changed(origin=self.plans.ours.with_scans_of(earlier.ours))

    @property
    def saved_folds(self) -> list[str]:
        """Those with a checkpoint, finished or not."""
        return sorted({fold for stage in self.stages for fold in folds_with(stage, "checkpoint_*.pth")})

    def is_trial(self, fold: str, asked: Effort) -> bool:
        """Whether the fold has had, or will end with, far less training than `asked`. A damaged one is refused."""
        efforts = []
        for stage in self.stages:
            final = stage / f"fold_{fold}" / CHECKPOINT
            latest = final.with_name(LATEST_CHECKPOINT)
            if final.exists():
                efforts.append(recorded_effort(read_checkpoint(final)))
            elif latest.exists():
                unfinished = recorded_effort(read_checkpoint(latest))
                # Without a time limit it goes on to the recipe's last step. With one, it gets only the share left.
                if asked.seconds is not None:
                    efforts.append(unfinished)
        return any(effort.is_trial_beside(asked) for effort in efforts)

    def aside(self, fold: str) -> "Destination":
        """Where this fold's replacement is trained."""
        return Destination(self.folder / f"{REPLACEMENT_PREFIX}{fold}", self.plans, self.dataset_json)


def folds_to_replace(target: Destination, folds: Sequence[str], asked: Effort, *, overwrite: bool) -> list[str]:
    """Those of `folds` that are trained aside. No other fold is ever touched."""
    saved = target.saved_folds
    if saved and target.holds_other_model:
        _require_whole_replacement(target, folds, overwrite)
        return list(folds)
    if overwrite:
        return [fold for fold in folds if fold in saved]
    trials = [fold for fold in folds if target.is_trial(fold, asked)]
    if trials:
        log.info(
            "Training %s again: the earlier run was much shorter. It stays until this one is finished.", named(trials)
        )
    return trials


def _require_whole_replacement(target: Destination, folds: Sequence[str], overwrite: bool) -> None:
    saved = target.saved_folds
    if not overwrite or not set(saved) <= set(folds):
        raise InputError(
            f"{target.folder} holds {named(saved)}, trained on other data or plans, which new folds cannot join. "
            "Move that folder away, or replace them all: pass --overwrite and leave out none of those folds."
        )


def begin_replacement(target: Destination, fold: str, asked: Effort) -> Path:
    """The model folder to train in. A replacement that was stopped goes on, if it still is what is asked for."""
    aside = target.aside(fold)
    try:
        is_useless = aside.holds_other_model or aside.is_trial(fold, asked)
    except InputError:  # it is damaged
        is_useless = True
    if is_useless:
        shutil.rmtree(aside.folder)
    return aside.folder


def finish_replacement(target: Destination, fold: str) -> None:
    """Move the new files over the old ones. Files that training did not write stay where they are."""
    aside = target.aside(fold)
    for new, old in zip(aside.stages, target.stages, strict=True):
        name = f"fold_{fold}"
        for file in _superseded(old / name):
            file.unlink(missing_ok=True)
        files = [*new.glob("*.json"), *(file for file in (new / name).rglob("*") if file.is_file())]
        # The checkpoint goes last: if this is stopped, the replacement is still there to be finished.
        for file in sorted(files, key=lambda file: file.name == CHECKPOINT):
            place = old / file.relative_to(new)
            place.parent.mkdir(parents=True, exist_ok=True)
            file.replace(place)
    shutil.rmtree(aside.folder)


def _superseded(fold: Path) -> list[Path]:
    """What an earlier training wrote that the new files may not replace by name."""
    summary = fold / "validation" / "summary.json"
    scored = read_json(summary)["metric_per_case"] if summary.exists() else []
    cases = [Path(case["prediction_file"]).name.removesuffix(".nii.gz") for case in scored]
    predictions = [summary.with_name(case + ending) for case in cases for ending in PREDICTION_ENDINGS]
    return [*predictions, *(fold / name for name in (*OTHER_CHECKPOINTS, OUTCOMES_FILE))]
