"""Tables as people save them, and CSV output in which their text stays text."""

import csv
import difflib
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import new_file

MAX_TEXT_MB = 100
DELIMITERS = ",;\t|"
MISSING = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "null", "none"})

# Where a spreadsheet may begin a cell (one set to another delimiter splits inside ours), and what it would run there.
_CELL_START, _FORMULA = r"(^|[;\t\r\n])", r"""(?=[\s'"]*[=+\-@\uff1d\uff0b\uff0d\uff20])"""
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average|median)\W*|[-=`_*]{3,}", re.IGNORECASE)
_UNIT = re.compile(r"([\[(].*[\])]|[%-]|[a-z]{1,7})?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBERS = {
    ".": re.compile(r"[+-]?(([1-9]\d{0,2}([,\s']\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(([1-9]\d{0,2}([.\s']\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?"),
}


def read_text(path: Path, *, errors: str = "strict") -> str:
    """A user's UTF-8 text file, with any line endings."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_TEXT_MB * 2**20:
        raise InputError(
            f"{path} is larger than {MAX_TEXT_MB} MB, the limit for a table. Check that it is the right file."
        )
    try:
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error


def _fitting_marks(text: str) -> list[str]:
    return [mark for mark, form in _NUMBERS.items() if form.fullmatch(text)]


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The decimal mark that these cells prove to be in use; None if they show both or neither."""
    marks = set()
    for text in texts:
        fitting = _fitting_marks(text)
        if len(fitting) == 1:
            marks.add(fitting[0])
    return marks.pop() if len(marks) == 1 else None


def parse_number(text: str, where: str, decimal: str | None = None) -> float:
    """A finite number with either decimal mark. ``1,234`` and ``1.234`` are read only if `decimal` is known."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    marks = _fitting_marks(text)
    if _MAYBE_THOUSANDS.fullmatch(text):
        if decimal is None:
            raise InputError(
                f"{where}: {text!r} is ambiguous, since {text[-4]!r} may mark decimals or thousands. "
                f"Write {text}0 for decimals, or {text[:-4]}{text[-3:]} for thousands."
            )
        marks = [decimal]
    if marks:
        value = float(re.sub(rf"[^\d{marks[0]}eE+-]", "", text).replace(",", "."))
        if math.isfinite(value):
            return value
    raise InputError(f"{where}: {text[:40]!r} is not a number. Write it like 12.5 or 12,5, with no unit.")


@dataclass(frozen=True)
class Row:
    """One record of a table. ``row["case"]`` is a cell's text, never converted, so leading zeros are kept.

    Attributes:
        where: The file and line, to begin a message with.
        cells: Text by column, under the names that the caller asked for; empty for an absent optional column.
        decimals: The decimal mark of each column, where it is known.
        others: Text under the headings that the caller did not ask for.
    """

    where: str
    cells: Mapping[str, str]
    decimals: Mapping[str, str | None]
    others: Mapping[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    def number(self, column: str) -> float | None:
        """A cell's value, or None if it is empty or says that it is missing."""
        if self[column].casefold() in MISSING:
            return None
        return parse_number(self[column], f"{self.where}, column {column}", self.decimals[column])


def _key(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


def _records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if (
                any("\n" in cell for cell in cells)
                and "".join(text.split("\n")[line - 1 : reader.line_num]).count('"') % 2
            ):
                raise csv.Error("a quotation mark is not closed")
            stripped = [re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", cell).strip() for cell in cells]
            if any(stripped):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} cannot be read: {error}. Correct it, or save the table again."
        ) from error


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> list[Row]:
    """The rows below the first line that names all `required` columns.

    Commas, semicolons, tabs or bars may separate cells. Headings match whatever their case, spacing and punctuation,
    and `aliases` gives other headings for a column. Titles, units, totals, blank rows, repeated headers and other
    columns are skipped, but a heading that is a slip for a lacking column's is refused.
    """
    text = read_text(path)
    names = {
        _key(heading): name for name in (*required, *optional) for heading in (name, *(aliases or {}).get(name, ()))
    }
    delimiter, start = _find_header(text, names, required, path)
    (_, headings), *records = _records("\n" * start + text.split("\n", start)[-1], delimiter, path)
    columns = [names.get(_key(heading)) for heading in headings]
    repeated = [name for name in columns if name and columns.count(name) > 1]
    if repeated:
        raise InputError(f"{path}, line {start + 1} has more than one column for {repeated[0]}. Keep only one.")
    _refuse_slips(headings, names, f"{path}, line {start + 1}")
    width = max(i for i, heading in enumerate(headings) if heading) + 1

    while records and _SUMMARY.fullmatch(next(filter(None, records[-1][1]))):
        records.pop()
    if records and not records[0][1][0] and all(map(_UNIT.fullmatch, records[0][1])):
        records.pop(0)

    found = {}
    others = {}
    for line, cells in records:
        if any(cells[len(headings) :]) or (len(cells) > len(headings) == width and delimiter == "," and _split(cells)):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells under {len(headings)} headings. "
                f"Put quotation marks around any value that holds {delimiter!r}."
            )
        if [names.get(_key(cell)) for cell in cells[:width]] != columns[:width]:
            named = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
            found[line] = dict.fromkeys(names.values(), "") | named
            others[line] = {head: cell for head, cell in zip(headings, cells, strict=False) if _key(head) not in names}
    usual = "." if delimiter == "," else None
    decimals = {name: _column_mark([cells[name] for cells in found.values()], usual) for name in names.values()}
    return [Row(f"{path}, line {line}", cells, decimals, others[line]) for line, cells in found.items()]


def _refuse_slips(headings: list[str], names: Mapping[str, str], where: str) -> None:
    """A misspelt optional column would otherwise count as left out."""
    present = {names.get(_key(heading)) for heading in headings}
    lacking = [key for key, name in names.items() if name not in present]
    for heading in headings:
        typed = _key(heading)
        if typed in names:
            continue
        as_long = [key for key in lacking if abs(len(key) - len(typed)) <= 1]
        meant = [key for key in as_long if sorted(key) == sorted(typed)]
        meant += difflib.get_close_matches(typed, as_long, cutoff=0.8)
        if meant:
            raise InputError(
                f"{where}: the heading {heading!r} is not known. If it means {names[meant[0]]}, write that. "
                "Otherwise give the column a clearly different name, or remove it."
            )


def _split(cells: list[str]) -> bool:
    """Whether a row may be too long because a bare decimal comma split a number."""
    return re.search(r"(^|,)\d+,\d+,$", ",".join(cells)) is not None


def _column_mark(cells: list[str], usual: str | None) -> str | None:
    return decimal_mark(cells) or (None if any("," in cell for cell in cells) else usual)


def _find_header(text: str, names: Mapping[str, str], required: Sequence[str], path: Path) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header.

    The delimiter is the one that yields the headings. `csv.Sniffer` guesses from counts, which titles, decimal commas
    and a single column all mislead.
    """
    missing = list(required)
    for start, line in enumerate(text.split("\n", 200)[:200]):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            present = {names.get(_key(cell)) for cell in line.split(delimiter)}
            missing = min(missing, [name for name in required if name not in present], key=len)
            if not missing:
                return delimiter, start
    raise InputError(
        f"{path} has no column for {', '.join(missing)}. Save it as CSV with a header row that names "
        f"{', '.join(required)}."
    )


def as_text(text: str) -> str:
    """`text` with an apostrophe wherever a spreadsheet could take what follows for a formula."""
    return re.sub(_CELL_START + _FORMULA, r"\1'", text)


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, Real) and not isinstance(value, Integral):
        return "" if math.isnan(value) else f"{float(value):.7g}"
    return str(value) if isinstance(value, Integral) else as_text(str(value))


def write_table(
    path: Path, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = (), *, overwrite: bool = False
) -> None:
    """Write UTF-8 CSV atomically: `columns` first, then any other keys of `rows`. None and NaN are empty cells."""
    rows = list(rows)
    columns = list(dict.fromkeys([*columns, *(column for row in rows for column in row)]))
    with new_file(path, overwrite=overwrite) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
