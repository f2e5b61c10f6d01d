"""Time saved: correcting a model's contours against drawing them."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.structures.names import plain
from nnunet_pelvic.tables import Row, read_table

MAX_MINUTES = 24 * 60
TOTALS = frozenset({"total", "totals", "sum", "grandtotal", "mean", "average", "median"})
COLUMNS = CORRECTION, MANUAL, PREDICTION = "correction_min", "manual_min", "prediction_min"
ALIASES = {
    "case": ("patient", "patient id", "case id"),
    "structure": ("roi", "organ"),
    CORRECTION: ("minutes", "min", "time min", "correction minutes", "correction time min", "editing min"),
    MANUAL: ("manual minutes", "manual time min"),
    PREDICTION: ("prediction minutes", "prediction time min"),
}


@dataclass(frozen=True)
class Times:
    """Minutes for one model. The last three are means of each case's total, and None where none was given."""

    cases: int
    by_structure: dict[str, list[float]]
    correction: float
    manual: float | None
    prediction: float | None

    def saved_pct(self, *, correcting: bool = True, predicting: bool = False) -> float | None:
        """The share of the manual time that is saved, if the time for these steps is spent instead."""
        if not self.manual or (predicting and self.prediction is None):
            return None
        return 100 * (1 - (self.correction * correcting + (self.prediction or 0) * predicting) / self.manual)


def read_times(path: Path, *, manual_minutes: float | None = None) -> dict[str, Times]:
    """A table with a row for each case, or each case and structure; by its ``model`` column, or under ``""``.

    Args:
        manual_minutes: The time to draw one case from scratch, for cases that have no ``manual_min``.
    """
    rows = read_table(path, ("case", CORRECTION), ("structure", "model", MANUAL, PREDICTION), aliases=ALIASES)
    models: dict[str, dict[str, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if plain(row["case"]) in TOTALS or (not row["case"] and plain(row["structure"]) in TOTALS):
            continue
        if not row["case"]:
            raise InputError(f"{row.where} names no case. Fill in the case on every row.")
        case = models[row["model"]][row["case"].casefold()]
        if case.setdefault(plain(row["structure"]), row) is not row:
            raise InputError(f"{row.where} repeats the case and structure of an earlier row. Keep one of them.")
    if not models:
        raise InputError(f"{path} holds no times. Add a row for each case, or for each case and structure.")
    return {model: _times(list(cases.values()), manual_minutes) for model, cases in models.items()}


def _minutes(row: Row, column: str) -> float | None:
    value = row.number(column)
    if value is not None and not 0 <= value <= MAX_MINUTES:
        raise InputError(f"{row.where}: {column} is {value:g}. Give minutes, from 0 to {MAX_MINUTES}.")
    return value


def _total(case: dict[str, Row], column: str) -> float | None:
    """A case's own total if it has one (a row with no structure, or ``Total``), else the sum over its structures."""
    values = {name: value for name, row in case.items() if (value := _minutes(row, column)) is not None}
    if whole := [values[name] for name in ("", "total", "sum") if name in values]:
        return whole[0]
    return sum(value for name, value in values.items() if name not in TOTALS) if values else None


def _times(cases: list[dict[str, Row]], manual_minutes: float | None) -> Times:
    for column in (MANUAL, PREDICTION):
        several = [[_minutes(row, column) for row in case.values()] for case in cases if len(case) > 1]
        if several and all(len(set(values)) == 1 and values[0] for values in several):
            raise InputError(
                f"{next(iter(cases[0].values())).where}: {column} is the same on all rows of a case, so it may be the "
                "case's time or each structure's. Give a case's total once, and leave the other rows empty."
            )
    names: dict[str, str] = {}
    by_structure = defaultdict(list)
    for name, row in (item for case in cases for item in case.items() if item[0] and item[0] not in TOTALS):
        if (minutes := _minutes(row, CORRECTION)) is None:
            raise InputError(f"{row.where} has no {CORRECTION}. Write 0 if nothing was corrected, or delete the row.")
        by_structure[names.setdefault(name, row["structure"])].append(minutes)
    corrections = []
    for case in cases:
        if (total := _total(case, CORRECTION)) is None:
            raise InputError(f"{next(iter(case.values())).where} has no {CORRECTION}. Fill it in, or delete the row.")
        corrections.append(total)

    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    manual = mean([_total(case, MANUAL) or manual_minutes for case in cases])
    return Times(
        len(cases), dict(by_structure), fmean(corrections), manual, mean([_total(c, PREDICTION) for c in cases])
    )
