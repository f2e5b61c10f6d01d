"""The cohort table: what the user knows about patients that their export does not say."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args

from nnunet_pelvic.case import Sex
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.structures.matching import match_name, suggest
from nnunet_pelvic.structures.names import organ_named, plain
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.tables import MISSING, Row, read_table

log = logging.getLogger(__name__)

T = TypeVar("T")
Split = Literal["train", "test"]

HEADINGS = {
    "case": ("patient", "patient id", "case id", "id", "mrn", "folder"),
    "sex": ("gender", "patient sex"),
    "absent": ("absent organs", "absent structures", "removed", "outside scan", "outside the scan"),
    "split": ("set",),
    "test": ("held out", "hold out", "test patient", "test set", "is test"),
    "keep": ("trust", "overrule"),
}
NO_STATEMENT = frozenset({*MISSING, "?", "unknown", "\u2013", "\u2014"})
YES, NO = ("yes", "y", "x", "true", "1"), ("no", "n", "false", "0")
SEXES: dict[Sex | None, tuple[str, ...]] = {
    "male": ("male", "m", "man"),
    "female": ("female", "f", "woman", "w"),
    None: ("o", "other", "u"),
}
SPLITS: dict[Split, tuple[str, ...]] = {"train": ("train", "training"), "test": ("test", "testing", "heldout")}
TESTS: dict[Split, tuple[str, ...]] = {"train": NO, "test": (*YES, "test")}
STATES = {"absent": ("absent", "removed", "resected", "outside"), "keep": ("keep",), "": ("present",)}
EVERYTHING = "all"
Reason = Literal["rejected", "unreviewed", "swapped", "skipped", "outlier", "bag", "units"]  # the kinds of doubt
_NAMES = "Use the names that `nnunet-pelvic inspect` shows, or patient IDs."


@dataclass(frozen=True)
class Statement:
    """What the table says of one case.

    Attributes:
        absent: Structures that the scan does not hold.
        keep: Structures, kinds of doubt or `EVERYTHING`, to be used although they are doubted.
    """

    sex: Sex | None = None
    absent: frozenset[str] = frozenset()
    split: Split | None = None
    keep: frozenset[str] = frozenset()


def read_cohort_table(
    path: Path | str | None, protocol: Protocol, cases: Sequence[CaseSource], *, for_splits: bool = False
) -> dict[CaseSource, Statement]:
    """What a CSV file says of each of `cases`; nothing, if there is no file. Several rows of one case add up.

    Args:
        for_splits: Whether a test patient who is not here is an error: a misspelt one would be trained on.
    """
    if path is None:
        return dict.fromkeys(cases, Statement())
    columns = [column for column in HEADINGS if column != "case"]
    organs = {spec.name: spec.aliases for spec in protocol.learnt if plain(spec.name) not in HEADINGS}
    rows = read_table(Path(path), ["case"], [*columns, *organs], aliases=organs | HEADINGS)
    _refuse_unread_statements(rows, path)
    if not any(row[column] for row in rows for column in (*columns, *organs)):
        raise InputError(f"{path} says nothing of any case. Give it a column named {', '.join(columns)}.")
    rows_of: dict[CaseSource, list[Row]] = defaultdict(list)
    strangers = []
    for row in rows:
        named = cases_named(row["case"], cases)
        for case in named:
            rows_of[case].append(row)
        stated = _statement([row], protocol, organs)
        if for_splits and not named and stated.split == "test":
            raise InputError(f"{row.where}: the test patient {row['case']!r} is no case here. {_NAMES}")
        if not named and stated != Statement():
            strangers.append(row)
    if strangers and not rows_of:
        raise InputError(f"{strangers[0].where}: {strangers[0]['case']!r} is no case here, nor is any other. {_NAMES}")
    if strangers:
        log.warning("%s names cases that are not here: %s. %s", path, name_some(r["case"] for r in strangers), _NAMES)
    return {case: _statement(rows_of[case], protocol, organs) for case in cases}


def _refuse_unread_statements(rows: Sequence[Row], path: Path | str) -> None:
    """Other columns are the user's own, unless their cells plainly say what only ours can."""
    unread: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        for heading, cell in row.others.items():
            if cell.casefold() not in NO_STATEMENT:
                unread[heading].add(plain(cell))
    has_split = any(row["split"] or row["test"] for row in rows)
    has_sex = any(row["sex"] for row in rows)
    for heading, cells in unread.items():
        if cells & set(SPLITS["test"]) and not has_split:
            meant = "split"
        elif cells <= {*SEXES["male"], *SEXES["female"]} and not has_sex:
            meant = "sex"
        elif "absent" in cells and cells <= {*STATES["absent"], *STATES["keep"], *STATES[""]}:
            if organ_named(heading):  # of another protocol
                continue
            meant = "a structure of the protocol"
        else:
            continue
        raise InputError(f"{path}: the column {heading!r} would not be read. Name it after {meant}, or remove it.")
    if unread:
        log.info("%s: not read, as no column of a cohort table: %s.", path, name_some(map(repr, unread)))


def cases_named(name: str, cases: Sequence[CaseSource]) -> list[CaseSource]:
    """The case of this name, or else the scans of the patient with this ID, whose zeros a spreadsheet may have cut."""
    wanted = _comparable(name)
    if not wanted:
        return []
    for label in (lambda case: case.name, lambda case: case.patient_key):
        found = [case for case in cases if _comparable(label(case)) == wanted]
        if found:
            return found
    if not wanted.isdigit():
        return []
    found = [case for case in cases if wanted.lstrip("0") in (case.name.lstrip("0"), case.patient_key.lstrip("0"))]
    if len({case.patient_key for case in found}) > 1:
        raise InputError(f"{name!r} may mean {name_some(case.name for case in found)}. Write it with its zeros.")
    return found


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().replace("\\", "/").casefold()


def _statement(rows: Sequence[Row], protocol: Protocol, organs: Iterable[str]) -> Statement:
    absent: set[str] = set()
    keep: set[str] = set()
    for row in rows:
        absent |= named_structures(row["absent"], protocol, f"{row.where}, column absent")
        kept = EVERYTHING if plain(row["keep"]) in YES else row["keep"]
        keep |= named_overrulings(kept, protocol, f"{row.where}, column keep")
        absent |= {name for name in organs if _choice(row, name, STATES) == "absent"}
        keep |= {name for name in organs if _choice(row, name, STATES) == "keep"}
    sex = _agreed(rows, {"sex": SEXES})
    split = _agreed(rows, {"split": SPLITS, "test": TESTS})
    return Statement(sex, frozenset(absent), split, frozenset(keep))


def _choice(row: Row, column: str, choices: Mapping[T, Sequence[str]]) -> T | None:
    if row[column].casefold() in NO_STATEMENT:
        return None
    for value, spellings in choices.items():
        if plain(row[column]) in spellings:
            return value
    allowed = " or ".join(spellings[0] for value, spellings in choices.items() if value)
    raise InputError(f"{row.where}, column {column}: {row[column][:40]!r} is not understood. Write {allowed}.")


def _agreed(rows: Sequence[Row], columns: Mapping[str, Mapping[T, Sequence[str]]]) -> T | None:
    """The one value that these rows give in these columns."""
    found = {_choice(row, column, choices): row for row in rows for column, choices in columns.items()}
    values = [value for value in found if value is not None]
    if len(values) > 1:
        row = found[values[1]]
        raise InputError(f"{row.where}: {row['case']!r} is given as both {values[0]} and {values[1]}. Keep one.")
    return next(iter(values), None)


def named_overrulings(text: str, protocol: Protocol, where: str) -> set[str]:
    """The structures and kinds of doubt that a text lists, or `EVERYTHING`."""
    return named_structures(text, protocol, where, (EVERYTHING, *get_args(Reason)))


def named_structures(text: str, protocol: Protocol, where: str, words: Sequence[str] = ()) -> set[str]:
    """The structures, and those of `words`, that a text lists. Known organs of other protocols are passed over."""

    def meaning(name: str) -> str | None:
        return plain(name) if plain(name) in words else match_name(name, protocol)

    if text.casefold() in NO_STATEMENT or plain(text) in NO:
        return set()
    found = set()
    for item in [text] if meaning(text) else filter(plain, re.split(r"[;,|/&+\n]|\band\b", text)):
        readings = ([meaning(item)], [meaning(word) for word in item.split()])
        names = next(filter(all, readings), None)
        similar = suggest(item, protocol)
        if names:
            found |= set(filter(None, names))
        elif similar or not organ_named(item):
            raise InputError(
                f"{where}: {item.strip()[:40]!r} is no structure of the protocol {protocol.name}. Write "
                f"{name_some([*words, *(similar or protocol.names)], 20)}, with ; between several."
            )
    return found
