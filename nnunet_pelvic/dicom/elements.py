"""Opening DICOM files, and reading their values without building a Python object for each number."""

import math
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileDataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from nnunet_pelvic.dicom.plain import MAGIC, PIXEL_DATA, PREAMBLE, UNDEFINED_LENGTH, Plain, PlainFile
from nnunet_pelvic.errors import InputError

Elements = Dataset | Plain
E = TypeVar("E", bound=Elements)

ITEM_GROUP = 0xFFFE
# Of group 2 or 8 in little endian, of group 8 in big endian, or the length of a network command that was saved too.
FIRST_ELEMENT = re.compile(rb"[\x02\x08]\0.\0|\0\x08\0.[A-Z]{2}|\0{4}\x04\0{3}", re.DOTALL)

# A file that ends early is refused by name, so pydicom's own remark would only precede that message.
warnings.filterwarnings("ignore", "End of file reached before delimiter")


class Unreadable(ValueError):
    """A sound file that cannot be used, so that exporting it again in the same way would not help."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


def is_dicom(start: bytes) -> bool:
    """Whether a file's first 132 bytes are DICOM's, with the preamble or (as Monaco and XiO write) without."""
    return start[PREAMBLE:] == MAGIC or FIRST_ELEMENT.match(start) is not None


def open_dicom(file: Path | BinaryIO, *, pixels: bool = True) -> FileDataset:
    """A file's data set, with the transfer syntax that it is really in, also if it has no file meta information."""
    dataset = dcmread(file, force=True, stop_before_pixels=not pixels)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def damage(file: Path, cause: object, remedy: str = "") -> InputError:
    """The message for a file that cannot be used. With a `remedy`, the file is sound."""
    if remedy:
        return InputError(f"{file} cannot be used: {cause}. {remedy}.")
    return InputError(f"{file} is damaged or cut short ({cause}). Export it again.")


def cause_of(error: Exception) -> str:
    """A parser's complaint as one short printable phrase."""
    lines = str(error).splitlines() or [type(error).__name__]
    line = lines[-1].partition(": ")[2] if lines[0].endswith("plugins:") else lines[0]  # pydicom lists their errors
    return "".join(filter(str.isprintable, line))[:120].rstrip(". ")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn whatever a parser or decoder raises on a damaged file into a message that names the file."""
    try:
        yield
    except (InputError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise damage(file, cause_of(error), getattr(error, "remedy", "")) from error


@cache
def _tag(keyword: str) -> BaseTag:
    return Tag(keyword)


def raw(dataset: Elements, keyword: str) -> bytes:
    """The stored bytes of an element, or its text once it has been accessed as an attribute; empty if it is absent."""
    if isinstance(dataset, Plain):
        stored = dataset.get(keyword)
        return stored if isinstance(stored, bytes) else b""
    element = dataset.get_item(_tag(keyword))
    if element is None or not element.value:
        return b""
    if isinstance(element.value, MultiValue):
        return "\\".join(map(str, element.value)).encode()
    return element.value if isinstance(element.value, bytes) else str(element.value).encode()


def code(dataset: Elements, keyword: str) -> str:
    """A UID, code string, date or time; several values stay joined by backslashes."""
    return sys.intern(raw(dataset, keyword).decode("latin-1").strip("\0 "))  # every slice repeats most of them


def text(dataset: Elements, keyword: str) -> str:
    """Words, in the file's character set; empty if the element is absent."""
    if isinstance(dataset, Plain):
        dataset = _for_pydicom({"SpecificCharacterSet": dataset.character_set, keyword: raw(dataset, keyword)})
    value = dataset.get(keyword) or ""
    words = "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)  # a backslash splits values
    return words.strip()


def _for_pydicom(values: dict[str, bytes]) -> Dataset:
    tagged = {_tag(keyword): value for keyword, value in values.items() if value}
    return Dataset({tag: RawDataElement(tag, None, len(value), value, 0, True, True) for tag, value in tagged.items()})


def numbers(dataset: Elements, keyword: str) -> NDArray[np.float64]:
    """The values of a decimal or integer string of any length, even if it is stored as UN or has decimal commas."""
    return np.array(_floats(dataset, keyword))


def _floats(dataset: Elements, keyword: str) -> list[float]:
    stored = raw(dataset, keyword).strip(b"\0 \\")
    try:
        values = list(map(float, stored.replace(b",", b".").split(b"\\"))) if stored else []
    except ValueError:
        values = [math.nan]
    if math.isfinite(sum(values)):
        return values
    if re.fullmatch(rb"[-+\d.,eE \\]*", stored) and b"," in stored:
        raise Unreadable(f"{keyword} has commas that are not decimal commas", "Export it with decimal points")
    raise ValueError(f"{keyword} holds something other than numbers")


def number(dataset: Elements, keyword: str) -> float | None:
    values = _floats(dataset, keyword)
    return values[0] if values else None


def optional_number(dataset: Elements, keyword: str) -> float | None:
    """A number that nothing depends on, so that a malformed one counts as absent."""
    try:
        return number(dataset, keyword)
    except ValueError:
        return None


def exactly(dataset: Elements, keyword: str, count: int) -> tuple[float, ...]:
    values = _floats(dataset, keyword)
    if len(values) != count:
        raise ValueError(f"it has no complete {keyword}")
    return tuple(values)


def items(dataset: E, *keywords: str) -> list[E]:
    """Every item at the end of a path of nested sequences, any of which may be absent."""
    found = [dataset]
    for keyword in keywords:
        found = [item for parent in found for item in _sequence(parent, keyword) or ()]
    return found


def _sequence(dataset: Elements, keyword: str) -> Any:
    if isinstance(dataset, Plain):
        return dataset.get(keyword)
    return dataset[keyword].value if _tag(keyword) in dataset else None


def file_meta(dataset: Elements) -> Elements:
    meta: Elements | None = getattr(dataset, "file_meta", None)
    return meta or Plain()


def pixel_element(dataset: Elements) -> RawDataElement | None:
    """Pixel Data, of a file that was parsed without reading them."""
    if isinstance(dataset, Plain):
        return dataset.pixels if isinstance(dataset, PlainFile) else None
    element = dataset.get_item(PIXEL_DATA, keep_deferred=True)
    return element if isinstance(element, RawDataElement) else None


def require_whole(dataset: Elements) -> None:
    """Raise if an element is shorter than it declares, or an item has swallowed the next; pydicom lets both pass."""
    if isinstance(dataset, Plain):  # or it would not have been parsed
        return
    for element in dataset.values():
        # Zeros read as empty elements of group 0. Only a file's own end may be padded with them.
        if element.tag.group == ITEM_GROUP or (element.tag == 0 and not isinstance(dataset, FileDataset)):
            raise ValueError("an item of a sequence has no end")
        if isinstance(element, RawDataElement) and len(element.value or b"") < element.length != UNDEFINED_LENGTH:
            raise ValueError(f"element {element.tag} ends early")
