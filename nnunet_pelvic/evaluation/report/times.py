"""Time saved: correcting a model's contours against drawing the same ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.structures.names import plain, words
from nnunet_pelvic.tables import Row, read_table

MAX_MINUTES = 24 * 60
WHOLE = ""  # as a structure: the whole case
SUMS = frozenset(
    {"total", "totals", "subtotal", "grandtotal", "totaltime", "sum", "overall", "all", "whole", "combined"}
)
MEANS = frozenset({"mean", "average", "avg", "median", "sd"})
FILLERS = frozenset(
    {"time", "times", "min", "mins", "minutes", "grand", "sub", "of", "per", "for", "the", "case", "cases", "patient",
     "patients", "structure", "structures", "organs", "oars", "rois", "contours", "correction", "editing"}
)  # fmt: skip
COLUMNS = CORRECTION, MANUAL, PREDICTION = "correction_min", "manual_min", "prediction_min"
ALIASES = {
    "case": ("patient", "patient id", "case id"),
    "structure": ("roi", "organ"),
    CORRECTION: ("minutes", "min", "time min", "correction minutes", "correction time min", "editing min"),
    MANUAL: ("manual minutes", "manual time min"),
    PREDICTION: ("prediction minutes", "prediction time min"),
}


@dataclass(frozen=True)
class Timing:
    """One row of the table, in minutes. `structure` is `WHOLE` for a case's total, and `model` may be empty."""

    model: str
    case: str
    structure: str
    correction: float | None
    manual: float | None
    prediction: float | None

    def without(self, parts: "Sequence[Timing]") -> "Timing":
        """A case's total less some of its structures, as far as they can be taken from both sides."""
        parts = [part for part in parts if part.manual or not self.manual]
        correction = self.correction and max(self.correction - sum(part.correction or 0 for part in parts), 0)
        manual = self.manual and max(self.manual - sum(part.manual or 0 for part in parts), 0)
        return replace(self, correction=correction, manual=manual)


@dataclass(frozen=True)
class Saving:
    """Mean minutes `spent` on a step, and for drawing the same structures of the same `cases`, if that is known."""

    cases: int
    spent: float
    manual: float | None

    @property
    def saved_pct(self) -> float | None:
        return 100 * (1 - self.spent / self.manual) if self.manual else None


@dataclass(frozen=True)
class Times:
    """One model's times. `with_prediction` and `prediction_alone` are None where no prediction was timed."""

    by_structure: dict[str, list[float]]
    correction: Saving
    with_prediction: Saving | None
    prediction_alone: Saving | None


def _says(text: str, kinds: frozenset[str]) -> bool:
    """Whether a cell says no more than this: ``Total time`` is a sum, and ``Total marrow`` is a structure."""
    telling = set(words(text)) - FILLERS
    return bool(telling) and telling <= kinds


def read_times(path: Path) -> list[Timing]:
    """A table with a row for each case, or for each case and structure. Sums and means over cases are skipped."""
    cases: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in read_table(path, ("case", CORRECTION), ("structure", "model", MANUAL, PREDICTION), aliases=ALIASES):
        if _says(row["case"] or row["structure"], SUMS | MEANS):
            continue
        if not row["case"]:
            raise InputError(f"{row.where} names no case. Fill in the case on every row.")
        structure = WHOLE if _says(row["structure"], SUMS) else plain(row["structure"])
        if structure != WHOLE and _says(row["structure"], SUMS | MEANS):
            continue
        case = cases[row["model"], row["case"].casefold()]
        if structure in case:
            raise InputError(f"{row.where} repeats the case and structure of an earlier row. Keep one of them.")
        case[structure] = row
    if not cases:
        raise InputError(f"{path} holds no times. Add a row for each case, or for each case and structure.")
    _require_clear_totals([list(case.values()) for case in cases.values() if len(case) > 1])

    timings = []
    for case in cases.values():
        for structure, row in case.items():
            correction, manual, prediction = (_minutes(row, column) for column in COLUMNS)
            is_sum_of_others = structure == WHOLE and len(case) > 1
            if correction is None and not is_sum_of_others:
                raise InputError(f"{row.where} has no {CORRECTION}. Write 0 if nothing was corrected, or delete it.")
            name = WHOLE if structure == WHOLE else row["structure"]
            timings.append(Timing(row["model"], row["case"], name, correction, manual, prediction))
    return timings


def _minutes(row: Row, column: str) -> float | None:
    value = row.number(column)
    if value is not None and not 0 <= value <= MAX_MINUTES:
        raise InputError(f"{row.where}: {column} is {value:g}. Give minutes, from 0 to {MAX_MINUTES}.")
    return value


def _require_clear_totals(cases: list[list[Row]]) -> None:
    for column in (MANUAL, PREDICTION):
        distinct = [{_minutes(row, column) for row in case} for case in cases]
        if distinct and all(len(values) == 1 and any(values) for values in distinct):
            raise InputError(
                f"{cases[0][0].where}: {column} is the same on all rows of a case, so it may be the case's time or "
                "each structure's. Give a case's total once, in a row for the structure Total."
            )


def summarise_times(timings: Sequence[Timing], manual_minutes: float | None = None) -> Times | None:
    """Summarise one model's rows. `manual_minutes` is the time to draw a case that has no manual time of its own."""
    by_case = defaultdict(list)
    by_structure = defaultdict(list)
    for timing in timings:
        by_case[timing.case.casefold()].append(timing)
        if timing.structure != WHOLE:
            by_structure[timing.structure].append(timing.correction or 0)
    cases = [_like_for_like(rows, manual_minutes) for rows in by_case.values()]
    cases = [case for case in cases if case.correction is not None]
    if not cases:
        return None
    predicted = [case for case in cases if case.prediction is not None]
    return Times(
        dict(by_structure),
        _saving(cases, correcting=True),
        _saving(predicted, correcting=True, predicting=True) if predicted else None,
        _saving(predicted, predicting=True) if predicted else None,
    )


def _like_for_like(rows: list[Timing], manual_minutes: float | None) -> Timing:
    """One case's minutes, in which the correction and the manual time are of the same structures."""
    whole = [row for row in rows if row.structure == WHOLE]
    parts = [row for row in rows if row.structure != WHOLE]

    def total(column: str, of_parts: list[Timing]) -> float | None:
        for group in (whole, of_parts):
            values = [getattr(row, column) for row in group if getattr(row, column) is not None]
            if values:
                return sum(values)
        return None

    correction = total("correction", parts)
    manual = total("manual", [])
    drawn = [row for row in parts if row.manual]
    if not manual and drawn:
        manual = sum(row.manual or 0 for row in drawn)
        if len(drawn) < len(parts):
            correction = sum(row.correction or 0 for row in drawn)
    return Timing(rows[0].model, rows[0].case, WHOLE, correction, manual or manual_minutes, total("prediction", parts))


def _saving(cases: list[Timing], *, correcting: bool = False, predicting: bool = False) -> Saving:
    """Over the cases that have a manual time, or over all if none has."""
    compared = [case for case in cases if case.manual] or cases
    spent = [(case.correction or 0) * correcting + (case.prediction or 0) * predicting for case in compared]
    return Saving(len(compared), fmean(spent), fmean(case.manual or 0 for case in compared) or None)
