"""A list of patient IDs, as people type it or a spreadsheet saves it."""

import re
import unicodedata
from itertools import takewhile
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.tables import read_table, read_text

HEADINGS = (
    "patient id", "patient ids", "patient id1", "pat id", "patient number", "patient no", "mrn", "mrns",
    "medical record number", "hospital number",
)  # fmt: skip
VAGUE_HEADINGS = ("id", "ids", "id1", "patient", "patients")
MAX_PATIENTS = 100_000
MAX_ID_LENGTH = 64


def read_patient_ids(path: Path) -> list[str]:
    """The IDs in a file that has one a line, or in the ID column of a table. Each is text, so zeros are kept."""
    lines = read_text(path).split("\n")
    if len(lines) > MAX_PATIENTS:
        raise InputError(f"{path} has more than {MAX_PATIENTS} lines. Split it.")
    # Only titles stand above a heading. After the first bare ID, a line such as "id" is one more ID.
    top = takewhile(lambda line: not re.fullmatch(r"[^\s,;|#]*\d[^\s,;|]*", line.strip(" \t,;")), lines[:200])
    cells = {_letters(cell) for line in top for cell in re.split(r"[,;\t|]", line)}
    if heading := next((name for name in HEADINGS + VAGUE_HEADINGS if _letters(name) in cells), None):
        entries = [(row.where, row[heading]) for row in read_table(path, [heading])]
    else:
        entries = [(f"{path}, line {number}", line.strip(" \t,;")) for number, line in enumerate(lines, 1)]
        entries = [(where, text) for where, text in entries if not re.match(r"#|sep=.?$", text)]
    ids = [_checked(text, where) for where, cell in entries if (text := _bare(cell))]
    if not ids:
        raise InputError(f"{path} holds no patient ID. Write one on each line.")
    return list(dict.fromkeys(ids))


def _letters(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.casefold()))


def _bare(cell: str) -> str:
    """Without invisible characters, or the ="007" and '007 with which spreadsheets keep zeros."""
    text = "".join(c for c in unicodedata.normalize("NFC", cell) if unicodedata.category(c) != "Cf").strip()
    return re.sub(r"""^=?"(.*)"$|^'(.*?)'?$""", lambda match: match[1] or match[2] or "", text).strip()


def _checked(text: str, where: str) -> str:
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+|\d+[.,]0", text, re.IGNORECASE):
        raise InputError(f"{where}: a spreadsheet has turned this ID into a number. Format the column as text.")
    if re.search(r"[,;\t|]", text):
        raise InputError(f"{where} has several values. Write one ID a line, or head their column 'Patient ID'.")
    if re.search(r"[*?\\]", text) or len(text) > MAX_ID_LENGTH or not text.isprintable():
        raise InputError(
            f"{where} is no patient ID, which has at most {MAX_ID_LENGTH} characters and no *, ? or \\. Correct it."
        )
    return text
