"""How long each fold was trained, and which of a folder's folds belong in one ensemble."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.plans import read_json, refuse_newer
from nnunet_pelvic.schema import Table, validated

CHECKPOINT = "checkpoint_final.pth"
LATEST_CHECKPOINT = "checkpoint_latest.pth"
REPLACEMENT_PREFIX = "replacing_fold_"  # a model folder inside the model, for one fold that is trained anew
FOLDS_FILE = "folds.json"
ALL = "all"  # nnU-Net's one model on every case
USUAL_FOLDS = 5
ENOUGH_STEPS = 0.9  # of the recipe's; a timed fold that made as many is as good as a full one
ENOUGH_TIME = 0.75  # of what a new run would give a fold; with less, it is trained again
LIKE_SHARE = 1 / 3  # of another timed fold's time or steps; with less of both, the two are not averaged


@dataclass(frozen=True)
class Effort:
    """How a fold was trained, or is to be.

    Attributes:
        recipe_steps: How many steps the recipe's epochs make.
        seconds: The time that it was given; None if it followed the recipe's epochs.
        steps: How many it made; None if it is still to run.
    """

    recipe_steps: int
    seconds: float | None = None
    steps: int | None = None

    def is_trial_beside(self, other: "Effort") -> bool:
        """Whether this was cut so short by its time limit that it cannot stand for `other`, or be averaged with it."""
        if self.seconds is None or self.steps is None:
            return False
        if other.seconds is None:
            return self.steps < ENOUGH_STEPS * self.recipe_steps
        if other.steps is None:
            return self.seconds < ENOUGH_TIME * other.seconds
        had_less_time = self.seconds < LIKE_SHARE * other.seconds
        # Folds of one run are given the same time, however many steps their machines make in it.
        return had_less_time and self.steps < LIKE_SHARE * other.steps


class AskedFolds(Table):
    """The folds that `train` was asked for, which tells a deliberate choice from an unfinished model."""

    format_version: Literal[1] = 1
    folds: tuple[str, ...]


def folds_with(folder: Path, file: str) -> list[str]:
    return sorted(found.parent.name.removeprefix("fold_") for found in folder.glob(f"fold_*/{file}"))


def asked_folds(model: Path) -> tuple[str, ...] | None:
    """None for a model that `train` did not make, or made before it kept this record."""
    if not (model / FOLDS_FILE).exists():
        return None
    content = read_json(model / FOLDS_FILE)
    refuse_newer(content, 1, model / FOLDS_FILE)
    return validated(AskedFolds, content, model / FOLDS_FILE, "list of folds").folds


def usual_folds(cases: int) -> tuple[str, ...]:
    """Those that a model of one of our datasets is to have, where nothing says that fewer were asked for."""
    return tuple(map(str, range(min(USUAL_FOLDS, cases))))


def record_asked_folds(model: Path, folds: Collection[str]) -> None:
    """The model is to have these, and those that were asked for before."""
    wanted = sorted({*folds, *(asked_folds(model) or folds_with(model, CHECKPOINT))})
    write_json(model / FOLDS_FILE, AskedFolds(folds=tuple(wanted)).model_dump(mode="json"))


def check_chosen_folds(folder: Path, efforts: Mapping[str, Effort]) -> None:
    """Refuse folds that a user named, if they do not belong together."""
    if ALL in efforts and len(efforts) > 1:
        raise InputError(f"Fold all of {folder} is a model of its own. Give either it or numbered folds.")
    trials = _trials(efforts)
    if trials:
        raise InputError(f"In {folder}, {_were_trials(trials)}. Leave that out, or run `train` again.")


def choose_folds(efforts: Mapping[str, Effort], expected: Collection[str]) -> tuple[list[str], list[str]]:
    """The finished folds that make the ensemble, and sentences on those that are missing or left out."""
    notes = []
    trials = _trials(efforts)
    if trials:
        notes.append(f"Left out: {_were_trials(trials)}. Run `train` again to train that fully.")
    usable = [fold for fold in efforts if fold not in trials]
    numbered = [fold for fold in usable if fold != ALL]
    missing = sorted(set(expected) - set(efforts) - {ALL})

    numbered_are_whole = len(numbered) > 1 and not missing
    if ALL in usable and not numbered_are_whole:
        if numbered:
            notes.append(f"Fold all is used alone, without {named(numbered)}: the two kinds are never averaged.")
        return [ALL], notes
    if ALL in usable:
        notes.append(f"Fold all is left out, and {named(numbered)} are used: the two kinds are never averaged.")
    if missing:
        notes.append(
            f"This model uses only {named(numbered)}, with {named(missing)} missing or unfinished. "
            "Run `train` again to go on, or name the folds that you mean with `--fold`."
        )
    return numbered, notes


def named(folds: Sequence[str]) -> str:
    return f"fold {folds[0]}" if len(folds) == 1 else f"folds {', '.join(folds)}"


def _trials(efforts: Mapping[str, Effort]) -> list[str]:
    return [fold for fold, effort in efforts.items() if any(map(effort.is_trial_beside, efforts.values()))]


def _were_trials(folds: Sequence[str]) -> str:
    return f"{named(folds)} had only a short trial, far less training than the rest"
