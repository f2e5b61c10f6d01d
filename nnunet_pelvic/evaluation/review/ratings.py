"""Observers' ratings: reading what the review page saves, and the figures of the Pelvic U-Net paper."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import isnan, nan
from pathlib import Path
from statistics import fmean, median

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.naming import meaning
from nnunet_pelvic.evaluation.statistics import weighted_kappa
from nnunet_pelvic.tables import MISSING, Row, read_table

FORMAT_VERSION = 1
REFERENCE = "(reference)"  # as a model's name, when the reference is rated blind
KEY_SUFFIX = ".key.csv"
SCALE = {
    1: ("Excellent", "No or almost no modification is needed."),
    2: ("Good", "Fewer than 10 slices need correcting. Deviations under 5 mm do not count."),
    3: ("Acceptable", "Usable, but 10 or more slices need correcting."),
    4: ("Not acceptable", "Useless: it would have to be drawn again."),
}
STAGES = {1: "uncorrected", 2: "corrected"}
ALIASES = {
    "case": ("patient", "patient id", "case id"),
    "structure": ("roi", "organ"),
    "observer": ("rater", "reviewer"),
    "rating": ("score", "grade"),
}


@dataclass(frozen=True)
class Rating:
    """`model` is empty if the file does not say whose contours were rated."""

    observer: str
    stage: int
    model: str
    case: str
    structure: str
    rating: int
    comment: str = ""


def _check_version(row: Row) -> None:
    if row.number("format_version") not in (None, FORMAT_VERSION):
        raise InputError(f"{row.where} comes from a newer release. Upgrade nnunet-pelvic.")


def _read_keys(paths: Iterable[Path]) -> dict[tuple[str, str, str], Row]:
    columns = ("review", "label", "set", "case", "model")
    rows = [row for path in paths for row in read_table(path, columns, ("format_version",))]
    for row in rows:
        _check_version(row)
    return {(row["review"].casefold(), row["label"].casefold(), row["set"].casefold()): row for row in rows}


def _choice(row: Row, column: str, words: dict[int, str]) -> int:
    """A whole number, or the word that stands for it."""
    number = next((n for n, word in words.items() if word.casefold() == row[column].casefold()), None)
    value = number or row.number(column)
    if value not in words:
        raise InputError(f"{row.where}: the {column} is {row[column]!r}. Give a whole number from 1 to {len(words)}.")
    return int(value)


def read_ratings(paths: Sequence[Path], keys: Sequence[Path] = ()) -> list[Rating]:
    """Ratings saved by the review page, or typed under the headings ``case, structure, rating``.

    Args:
        keys: The key files of the review pages. Any that lie beside the ratings are found without this.
    """
    beside = sorted({key for path in paths for key in path.parent.glob(f"*{KEY_SUFFIX}")})
    known = _read_keys([*beside, *keys])
    ratings: dict[tuple, tuple[Rating, str]] = {}
    optional = ("observer", "stage", "model", "comment", "review", "set", "format_version")
    for number, path in enumerate(paths, 1):
        rows = read_table(path, ("case", "structure", "rating"), optional, aliases=ALIASES)
        rated = [row for row in rows if row["rating"].casefold() not in MISSING]
        if not rated:
            raise InputError(f"{path} holds no rating. Rate some structures, and save it again.")
        for row in rated:
            new = _rating(row, f"Observer {number}", known)
            item = new.observer.casefold(), new.stage, new.model, new.case.casefold(), meaning(new.structure)
            old, where = ratings.setdefault(item, (new, row.where))
            if old.rating != new.rating:
                raise InputError(
                    f"{row.where} and {where} give different ratings by one observer for the same structure, case "
                    "and stage. Keep the later one only."
                )
    return [rating for rating, _ in ratings.values()]


def _rating(row: Row, unnamed: str, keys: dict[tuple[str, str, str], Row]) -> Rating:
    _check_version(row)
    case, model = row["case"], row["model"]
    if not case or not row["structure"]:
        raise InputError(f"{row.where} has a rating but no case or no structure. Fill in both on every row.")
    if key := keys.get((row["review"].casefold(), case.casefold(), row["set"].casefold())):
        case, model = key["case"], key["model"]
    elif row["set"]:
        raise InputError(
            f"{row.where} rates one of several contour sets, and only the review page's key says which. "
            f"Pass its file (NAME{KEY_SUFFIX}, beside the page) with --key."
        )
    elif row["review"]:
        case = f"{case} of {row['review']}"  # every page numbers its cases from 1
    stage = _choice(row, "stage", STAGES) if row["stage"] else 1
    value = _choice(row, "rating", {number: word for number, (word, _) in SCALE.items()})
    return Rating(row["observer"] or unnamed, stage, model, case, row["structure"], value, row["comment"])


@dataclass(frozen=True)
class RatingSummary:
    """Attributes:
    shares: Percentage of the ratings that are 1, 2, 3 and 4.
    medians: By observer.
    agreement_pct: How often two observers gave one contour the same rating. NaN if no contour was rated twice.
    kappa: Linearly weighted Cohen's kappa, averaged over the pairs of observers.
    """

    n: int
    shares: tuple[float, ...]
    medians: dict[str, float]
    agreement_pct: float
    kappa: float


def shares(values: Sequence[int]) -> tuple[float, ...]:
    return tuple(100 * values.count(value) / len(values) for value in SCALE)


def summarise_ratings(ratings: Sequence[Rating]) -> RatingSummary:
    """Summarise one or more ratings of one stage and model."""
    given: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)
    for rating in ratings:
        given[rating.observer.casefold()][rating.case.casefold(), meaning(rating.structure)] = rating.rating
    agreed, kappas = [], []
    for first, second in combinations(given.values(), 2):
        if both := [(first[item], second[item]) for item in first if item in second]:
            agreed += [a == b for a, b in both]
            kappas.append(weighted_kappa(*zip(*both, strict=True)))
    kappas = [kappa for kappa in kappas if not isnan(kappa)]
    return RatingSummary(
        n=len(ratings),
        shares=shares([rating.rating for rating in ratings]),
        medians={observer: median(values.values()) for observer, values in given.items()},
        agreement_pct=100 * fmean(agreed) if agreed else nan,
        kappa=fmean(kappas) if kappas else nan,
    )
