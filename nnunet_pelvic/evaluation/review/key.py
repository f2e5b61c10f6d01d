"""A review page's key: which patient and which model each label stands for."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import private_file
from nnunet_pelvic.tables import Row, read_table, write_table

FORMAT_VERSION = 2
KEY_SUFFIX = ".key.csv"
REFERENCE = "(reference)"  # as a model's name, when the reference is rated


@dataclass(frozen=True)
class KeyRow:
    """One contour set of one case.

    Attributes:
        review: The page's identity.
        label: What the page calls the case, and likewise `set`.
        source: Where the model's contours lay, so that `evaluate` knows them under any name.
        missed: The structures that this set lacks, and that a blind page therefore does not show.
    """

    review: str
    label: str
    set: str
    case: str
    model: str
    source: str = ""
    missed: tuple[str, ...] = ()


def write_key(page: Path, rows: Sequence[KeyRow]) -> Path:
    """Write the key beside the page, for its owner's eyes only. An earlier one stays: saved ratings need it."""
    for number in count(1):
        key = page.with_name(page.stem + (f".{number}" if number > 1 else "") + KEY_SUFFIX)
        if not key.exists():
            break
        if _holds(key, rows):
            return key
    cells = [asdict(row) | {"missed": json.dumps(row.missed), "format_version": FORMAT_VERSION} for row in rows]
    with private_file(key) as partial:
        write_table(partial, cells)
    return key


def _holds(key: Path, rows: Sequence[KeyRow]) -> bool:
    try:
        return read_keys([key]) == list(rows)
    except InputError:
        return False


def read_keys(paths: Iterable[Path]) -> list[KeyRow]:
    required = ("review", "label", "set", "case", "model")
    rows = []
    for path in paths:
        for row in read_table(path, required, ("source", "missed", "format_version")):
            require_known_format(row, FORMAT_VERSION)
            try:
                missed = tuple(map(str, json.loads(row["missed"] or "[]")))
            except (ValueError, TypeError) as error:
                raise InputError(f"{row.where} is damaged. Give the key as `review` wrote it.") from error
            rows.append(
                KeyRow(row["review"], row["label"], row["set"], row["case"], row["model"], row["source"], missed)
            )
    return rows


def require_known_format(row: Row, newest: int) -> None:
    if (row.number("format_version") or 0) > newest:
        raise InputError(f"{row.where} comes from a newer release. Upgrade nnunet-pelvic.")
