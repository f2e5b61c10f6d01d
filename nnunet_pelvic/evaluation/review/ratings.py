"""Observers' ratings: reading what the review page saves, and the figures of the Pelvic U-Net paper."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import isnan, nan
from pathlib import Path
from statistics import fmean, median

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.naming import meaning
from nnunet_pelvic.evaluation.review.key import KEY_SUFFIX, KeyRow, read_keys, require_known_format
from nnunet_pelvic.evaluation.statistics import weighted_kappa
from nnunet_pelvic.tables import MISSING, Row, read_table

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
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
    """Attributes:
    model: Empty if the file does not say whose contours were rated.
    rating: None for a comment on a structure that was not rated.
    shown: False for a structure that the model missed, and that a blind page left out. It counts as the worst.
    source: Where the model's contours lay, if the key says.
    """

    observer: str
    stage: int
    model: str
    case: str
    structure: str
    rating: int | None
    comment: str = ""
    shown: bool = True
    source: str = ""

    @property
    def item(self) -> tuple[object, ...]:
        """What an observer rates only once."""
        contours = self.source or self.model
        return self.observer.casefold(), self.stage, contours, self.case.casefold(), meaning(self.structure)


Keys = Mapping[tuple[str, ...], KeyRow]


def key_files(paths: Sequence[Path], keys: Sequence[Path] = ()) -> list[Path]:
    """The keys that lie beside the ratings, and then the given ones."""
    return [*sorted({key for path in paths for key in path.parent.glob(f"*{KEY_SUFFIX}")}), *keys]


def read_ratings(paths: Sequence[Path], keys: Sequence[Path] = ()) -> list[Rating]:
    """Ratings saved by the review page, or typed under the headings ``case, structure, rating``.

    Args:
        keys: The key files of the review pages. Any that lie beside the ratings are found without this.
    """
    known = {_place(key.review, key.label, key.set): key for key in read_keys(key_files(paths, keys))}
    answers: dict[tuple[object, ...], list[tuple[Rating, Row]]] = defaultdict(list)
    unseen: list[Rating] = []
    for number, rows in enumerate(_distinct_tables(paths), 1):
        for row in rows:
            key = _key_of(row, known)
            rating = _rating(row, f"Observer {number}", key)
            answers[rating.item].append((rating, row))
            if key and rating.rating:
                unseen += [replace(rating, structure=n, rating=max(SCALE), comment="", shown=False) for n in key.missed]
    ratings = {rating.item: rating for rating in unseen}
    ratings |= {item: _merged(saves) for item, saves in answers.items()}
    return list(ratings.values())


def _place(*cells: str) -> tuple[str, ...]:
    return tuple(cell.casefold() for cell in cells)


def _distinct_tables(paths: Sequence[Path]) -> list[list[Row]]:
    """Each file's rows that have a rating or a comment. A file given twice, or a copy of one, is read once."""
    optional = ("observer", "stage", "model", "comment", "review", "set", "saved", "format_version")
    tables: dict[frozenset[tuple[str, ...]], list[Row]] = {}
    for path in paths:
        rows = read_table(path, ("case", "structure", "rating"), optional, aliases=ALIASES)
        answered = [row for row in rows if _is_rated(row) or row["comment"]]
        if not answered:
            raise InputError(f"{path} holds no rating. Rate some structures, and save it again.")
        content = frozenset(tuple(row.cells.values()) for row in answered)
        if content in tables:
            log.warning("%s repeats another file, and counts once. If it is another observer's, name them in it.", path)
        tables.setdefault(content, answered)
    return list(tables.values())


def _is_rated(row: Row) -> bool:
    return row["rating"].casefold() not in MISSING


def _key_of(row: Row, keys: Keys) -> KeyRow | None:
    """The key's row for a row that a review page saved; None for a typed one."""
    key = keys.get(_place(row["review"], row["case"], row["set"]))
    if key is None and (row["review"] or row["set"]):
        raise InputError(
            f"{row.where} was saved by a review page, and only that page's key says which patient and contours it "
            f"rates. Pass its file (NAME{KEY_SUFFIX}, beside the page) with --key."
        )
    return key


def _rating(row: Row, unnamed: str, key: KeyRow | None) -> Rating:
    require_known_format(row, FORMAT_VERSION)
    if not row["case"] or not row["structure"]:
        raise InputError(f"{row.where} has a rating but no case or no structure. Fill in both on every row.")
    words = {number: word for number, (word, _) in SCALE.items()}
    return Rating(
        observer=row["observer"] or unnamed,
        stage=_choice(row, "stage", STAGES) if row["stage"] else 1,
        model=key.model if key else row["model"],
        case=key.case if key else row["case"],
        structure=row["structure"],
        rating=_choice(row, "rating", words) if _is_rated(row) else None,
        comment=row["comment"],
        source=key.source if key else "",
    )


def _choice(row: Row, column: str, words: dict[int, str]) -> int:
    """A whole number, or the word that stands for it."""
    number = next((n for n, word in words.items() if word.casefold() == row[column].casefold()), None)
    value = number or row.number(column)
    if value not in words:
        raise InputError(f"{row.where}: the {column} is {row[column]!r}. Give a whole number from 1 to {len(words)}.")
    return int(value)


def _merged(saves: list[tuple[Rating, Row]]) -> Rating:
    """One observer's answers about one contour: the latest rating, and every comment."""
    saves = sorted(saves, key=lambda save: save[1]["saved"])
    rated = [(rating, row) for rating, row in saves if rating.rating] or saves
    latest, latest_row = rated[-1]
    for rating, row in rated:
        superseded = "" < row["saved"] < latest_row["saved"]
        if rating.rating != latest.rating and not superseded:
            raise InputError(
                f"{latest_row.where} and {row.where} give different ratings by one observer for the same structure, "
                "case and stage. Keep the later one only."
            )
    comments = list(dict.fromkeys(rating.comment for rating, _ in saves))
    whole = [comment for comment in comments if not any(comment in other for other in comments if other != comment)]
    return replace(latest, comment=" | ".join(whole))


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
    """Summarise one or more ratings of one stage and model. Observers agree only about what they were shown."""
    given: dict[str, list[int]] = defaultdict(list)
    seen: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)
    for rating in ratings:
        if rating.rating is None:
            continue
        given[rating.observer.casefold()].append(rating.rating)
        if rating.shown:
            seen[rating.observer.casefold()][rating.case.casefold(), meaning(rating.structure)] = rating.rating
    agreed, kappas = [], []
    for first, second in combinations(seen.values(), 2):
        both = [(first[item], second[item]) for item in first if item in second]
        if both:
            agreed += [a == b for a, b in both]
            kappas.append(weighted_kappa(*zip(*both, strict=True)))
    kappas = [kappa for kappa in kappas if not isnan(kappa)]
    values = [value for own in given.values() for value in own]
    return RatingSummary(
        n=len(values),
        shares=shares(values),
        medians={observer: median(own) for observer, own in given.items()},
        agreement_pct=100 * fmean(agreed) if agreed else nan,
        kappa=fmean(kappas) if kappas else nan,
    )
