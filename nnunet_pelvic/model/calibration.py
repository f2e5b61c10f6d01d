"""The DSC to expect of a contour, learnt from patients whom the network had not trained on.

A structure's usual error, 1 - DSC, is multiplied by one factor for each signal: how much the network doubts, how odd
the size is, how unusual the scan is, and how much smaller than usual the contour is. The structures share those
factors: each alone has too few patients.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.model.plans import read_json
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.protocol import StructureSpec

OUTCOMES_FILE = "outcomes.json"  # in a fold's folder
LEAST_OUTCOMES = 5  # of one structure
LEAST_ERROR = 0.005
INTERVAL = (0.1, 0.9)
# The powers of those four signals that are assumed where patients are few, and what that counts for.
PRIOR_POWERS = (0.4, 0.2, 0.6, 0.2)
PRIOR_WEIGHTS = (0.5, 0.5, 0.1, 0.5)
OUTLIER_ERROR = 0.2  # in the logarithm; references have gross errors of their own, which must not steer the fit
ROUNDS = 10
OWN_SPREAD_OUTCOMES = 10  # with so many, a structure's own spread counts as much as that of all


class Signals(Table):
    """What is known of a contour without its reference.

    Attributes:
        soft_dsc: The DSC if the doubt in the logits were the only error.
        size: Its volume in cc or, if it has an open end, that for each mm of its length.
        likeness: How well the scan matches the model's atlas.
    """

    soft_dsc: float
    size: float
    likeness: float

    @classmethod
    def of(cls, spec: StructureSpec, mask: Mask, soft_dsc: float, likeness: float) -> Self:
        """The mask must not be empty."""
        length_mm = mask.grid.thicknesses[mask.box[0]].sum() if spec.open_ends else 1
        return cls(soft_dsc=soft_dsc, size=mask.volume_cc / length_mm, likeness=likeness)

    def values(self) -> NDArray:
        return np.array([_log_error(self.soft_dsc), np.log(self.size), -self.likeness])


class Outcome(Table):
    """One held-out contour, scored on the slices that its reference covers."""

    structure: str
    dsc: float
    signals: Signals


class Usual(Table):
    """Attributes:
    signals: The median of `Signals.values`.
    log_error: That of a contour with those signals.
    spread: How far below and above the expected one most contours' log errors lay.
    """

    outcomes: int
    signals: tuple[float, float, float]
    log_error: float
    spread: tuple[float, float]

    @property
    def dsc(self) -> float:
        return _dsc(self.log_error)


class Expectation(Table):
    """Four of five contours have a DSC in `interval`."""

    dsc: float
    interval: tuple[float, float]
    usual_dsc: float


class Calibration(Table):
    """A package of format 2 has only the first three `powers`."""

    powers: tuple[float, ...]
    structures: dict[str, Usual]

    @classmethod
    def fit(cls, outcomes: Sequence[Outcome]) -> Self | None:
        """None if no structure has enough outcomes."""
        names, counts = np.unique([outcome.structure for outcome in outcomes], return_counts=True)
        kept = [outcome for outcome in outcomes if outcome.structure in names[counts >= LEAST_OUTCOMES]]
        if not kept:
            return None
        names, groups = np.unique([outcome.structure for outcome in kept], return_inverse=True)
        values = np.array([outcome.signals.values() for outcome in kept])
        errors = np.array([_log_error(outcome.dsc) for outcome in kept])
        medians = _medians(values, groups)
        departures = _departures(values, medians[groups])
        powers = _powers(departures, errors, groups)
        unexplained = errors - departures @ powers
        usual = _medians(unexplained, groups)
        residuals = unexplained - usual[groups]
        structures = {}
        for group, name in enumerate(names.tolist()):
            own = residuals[groups == group]
            weights = len(own), OWN_SPREAD_OUTCOMES
            spread = np.average([np.quantile(own, INTERVAL), np.quantile(residuals, INTERVAL)], 0, weights)
            spread *= 1 + 2 / len(own)  # the usual error is itself an estimate
            structures[name] = Usual(
                outcomes=len(own), signals=medians[group], log_error=usual[group], spread=tuple(spread)
            )
        return cls(powers=tuple(powers), structures=structures)

    def expect(self, name: str, signals: Signals) -> Expectation | None:
        """None for a structure of which too few held-out contours were scored."""
        usual = self.structures.get(name)
        if usual is None:
            return None
        departures = _departures(signals.values(), np.array(usual.signals))
        log_error = usual.log_error + departures[: len(self.powers)] @ self.powers
        below, above = usual.spread
        interval = _dsc(log_error + above), _dsc(log_error + below)
        return Expectation(dsc=_dsc(log_error), interval=interval, usual_dsc=usual.dsc)


def soft_dsc(belief: NDArray, inside: NDArray[np.bool_]) -> float:
    """The DSC of `inside`, if each voxel belonged to the structure with the probability `belief`."""
    return float(2 * belief[inside].sum() / max(inside.sum() + belief.sum(), 1))


def write_outcomes(fold: Path, outcomes: Sequence[Outcome]) -> None:
    content = {"format_version": 1, "outcomes": [outcome.model_dump(mode="json") for outcome in outcomes]}
    write_json(fold / OUTCOMES_FILE, content)


def read_outcomes(stage: Path, folds: Sequence[str]) -> list[Outcome]:
    files = [stage / f"fold_{fold}" / OUTCOMES_FILE for fold in folds]
    return [Outcome.model_validate(entry) for file in files if file.exists() for entry in read_json(file)["outcomes"]]


def _log_error(dsc: float) -> float:
    return float(np.log(max(1 - dsc, LEAST_ERROR)))


def _dsc(log_error: float) -> float:
    return round(max(1 - float(np.exp(log_error)), 0.0), 4)


def _departures(values: NDArray, usual: NDArray) -> NDArray:
    """A size is odd in either direction, but a small contour loses more DSC by the same error in mm."""
    doubt, size, unlikeness = np.moveaxis(values - usual, -1, 0)
    return np.stack([doubt, np.abs(size), unlikeness, np.maximum(-size, 0)], axis=-1)


def _medians(values: NDArray, groups: NDArray) -> NDArray:
    return np.array([np.median(values[groups == group], axis=0) for group in range(groups.max() + 1)])


def _powers(departures: NDArray, errors: NDArray, groups: NDArray) -> NDArray:
    """Huber's regression, drawn towards the prior. No signal is allowed to count the wrong way round."""
    powers, prior = np.array(PRIOR_POWERS), np.diag(PRIOR_WEIGHTS)
    centred = departures - _medians(departures, groups)[groups]
    for _ in range(ROUNDS):
        unexplained = errors - centred @ powers
        targets = errors - _medians(unexplained, groups)[groups]
        weights = 1 / np.maximum(np.abs(targets - centred @ powers) / OUTLIER_ERROR, 1)
        weighted = centred.T * weights
        powers = np.linalg.solve(weighted @ centred + prior, weighted @ targets + prior @ PRIOR_POWERS).clip(0)
    return powers
