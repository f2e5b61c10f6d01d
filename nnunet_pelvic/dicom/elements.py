"""Opening DICOM files, and reading their values without building a Python object for each number."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileDataset
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from nnunet_pelvic.errors import InputError

UNDEFINED_LENGTH = 0xFFFFFFFF
ITEM_GROUP = 0xFFFE
MAGIC = b"DICM"
PREAMBLE = 128

# A file that ends early is refused by name, so pydicom's own remark would only precede that message.
warnings.filterwarnings("ignore", "End of file reached before delimiter")


def is_dicom(start: bytes) -> bool:
    """Whether a file's first 132 bytes are DICOM's, with the preamble or (as Monaco and XiO write) without."""
    return start[PREAMBLE:] == MAGIC or (start[:2] in (b"\x02\x00", b"\x08\x00") and start[3:4] == b"\x00")


def damage(file: Path, cause: object) -> InputError:
    return InputError(f"{file} is damaged or cut short ({cause}). Export it again.")


def cause_of(error: Exception) -> str:
    """A parser's complaint as one short printable phrase."""
    line = next(iter(str(error).splitlines()), type(error).__name__)
    return "".join(filter(str.isprintable, line))[:120].rstrip(". ")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn whatever a parser or decoder raises on a damaged file into a message that names the file."""
    try:
        yield
    except (InputError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise damage(file, cause_of(error)) from error


@cache
def _tag(keyword: str) -> BaseTag:
    return Tag(keyword)


def raw(dataset: Dataset, keyword: str) -> bytes:
    """The stored bytes of an element that has not been accessed as an attribute; empty if it is absent."""
    element = dataset.get_item(_tag(keyword))
    if element is None or not element.value:
        return b""
    return element.value if isinstance(element.value, bytes) else str(element.value).encode()


def code(dataset: Dataset, keyword: str) -> str:
    """A UID, code string, date or time; several values stay joined by backslashes."""
    return sys.intern(raw(dataset, keyword).decode("latin-1").strip("\0 "))  # every slice repeats most of them


def text(dataset: Dataset, keyword: str) -> str:
    """Words, in the file's character set; empty if the element is absent."""
    value = dataset.get(keyword) or ""
    words = "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)  # a backslash splits values
    return words.strip()


def numbers(dataset: Dataset, keyword: str) -> NDArray[np.float64]:
    """The values of a decimal or integer string, whatever its length and even if it is stored as UN."""
    text = raw(dataset, keyword).strip(b"\0 \\")
    try:
        values = np.array(text.split(b"\\") if text else [], dtype=float)
    except ValueError:
        values = np.array([np.nan])
    if not np.isfinite(values).all():
        raise ValueError(f"{keyword} holds something other than numbers")
    return values


def number(dataset: Dataset, keyword: str) -> float | None:
    text = raw(dataset, keyword).strip(b"\0 ")
    if not text:
        return None
    return float(text) if text.isdigit() else next(iter(numbers(dataset, keyword).tolist()), None)


def items(dataset: Dataset, *keywords: str) -> list[Dataset]:
    """Every item at the end of a path of nested sequences, any of which may be absent."""
    found = [dataset]
    for keyword in keywords:
        found = [item for parent in found if _tag(keyword) in parent for item in parent[keyword].value or ()]
    return found


def require_whole(dataset: Dataset) -> None:
    """Raise if an element is shorter than it declares, or an item has swallowed the next; pydicom lets both pass."""
    for element in dataset.values():
        # Zeros read as empty elements of group 0. Only a file's own end may be padded with them.
        if element.tag.group == ITEM_GROUP or (element.tag == 0 and not isinstance(dataset, FileDataset)):
            raise ValueError("an item of a sequence has no end")
        if isinstance(element, RawDataElement) and len(element.value or b"") < element.length != UNDEFINED_LENGTH:
            raise ValueError(f"element {element.tag} ends early")
