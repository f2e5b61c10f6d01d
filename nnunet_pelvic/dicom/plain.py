"""The elements of a regular, uncompressed little-endian file, without the objects that pydicom builds for each.

A cohort has thousands of slices and contours. Whatever is irregular in any way is not judged here, but left to pydicom.
"""

import struct
from dataclasses import dataclass

from pydicom import uid
from pydicom.datadict import DicomDictionary
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_16, EXPLICIT_VR_LENGTH_32

MAGIC = b"DICM"
PREAMBLE = 128
UNDEFINED_LENGTH = 0xFFFFFFFF
META_END = 0x00030000
PIXEL_DATA = 0x7FE00010
ITEM, ITEM_END, SEQUENCE_END = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
NATIVE = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)

_KEYWORDS = {tag: entry[4] for tag, entry in DicomDictionary.items() if entry[4]}
_SEQUENCES = {tag for tag, entry in DicomDictionary.items() if entry[0] == "SQ"}
_SHORT_VRS = {vr.value.encode() for vr in EXPLICIT_VR_LENGTH_16}
_LONG_VRS = {vr.value.encode() for vr in EXPLICIT_VR_LENGTH_32}
_with_vr = struct.Struct("<HH2sH").unpack_from
_without_vr = struct.Struct("<HHI").unpack_from
_long_length = struct.Struct("<I").unpack_from


class Plain(dict[str, "bytes | list[Plain]"]):
    """The standard elements of a data set by keyword, as stored. `elements` has the functions that read their values.

    Attributes:
        character_set: Its own Specific Character Set, or that of the data set around it.
    """

    __slots__ = ("character_set",)
    character_set: bytes

    def dir(self) -> list[str]:
        return list(self)


class PlainFile(Plain):
    """Attributes:
    pixels: Where they lie; None if the data set was not read as far as that.
    """

    file_meta: Plain
    pixels: RawDataElement | None = None


class _Irregular(Exception):
    pass


def parse_plain(data: bytes, file_size: int, stop: int = PIXEL_DATA) -> PlainFile | None:
    """The data set up to the tag `stop`, from the start of a file. None if it is irregular, or longer than `data`."""
    if data[PREAMBLE : PREAMBLE + len(MAGIC)] != MAGIC:
        return None
    try:
        return _parse(data, file_size, stop)
    except (_Irregular, struct.error, RecursionError):
        return None


def _parse(data: bytes, file_size: int, stop: int) -> PlainFile:
    dataset = PlainFile()
    dataset.file_meta = Plain()
    at = _Walk(data, is_explicit=True).elements(dataset.file_meta, PREAMBLE + len(MAGIC), file_size, META_END, b"")
    stated = dataset.file_meta.get("TransferSyntaxUID")
    syntax = stated.decode("latin-1").rstrip("\0") if isinstance(stated, bytes) else ""
    if syntax not in NATIVE:
        raise _Irregular
    walk = _Walk(data, is_explicit=syntax == uid.ExplicitVRLittleEndian)
    at = walk.elements(dataset, at, file_size, stop, b"")
    if at == file_size:
        return dataset
    tag, length, start = walk.opening(at)
    if tag == PIXEL_DATA and start + length == file_size:
        dataset.pixels = RawDataElement(Tag(tag), None, length, None, start, not walk.is_explicit, True)
    elif tag != stop or tag == PIXEL_DATA:
        raise _Irregular
    return dataset


@dataclass(frozen=True, slots=True)
class _Walk:
    """Places count bytes from the start of the file."""

    data: bytes
    is_explicit: bool

    def opening(self, at: int) -> tuple[int, int, int]:
        """An element's tag, its length, and where its value starts."""
        if self.is_explicit:
            group, number, vr, length = _with_vr(self.data, at)
            tag = group << 16 | number
            if vr in _SHORT_VRS and tag not in _SEQUENCES:
                return tag, length, at + 8
            if tag < ITEM:
                (length,) = _long_length(self.data, at + 8)
                is_sequence = tag in _SEQUENCES or length == UNDEFINED_LENGTH
                if vr not in _LONG_VRS or (tag in _KEYWORDS and is_sequence != (vr == b"SQ")):
                    raise _Irregular
                return tag, length, at + 12
        group, number, length = _without_vr(self.data, at)
        return group << 16 | number, length, at + 8

    def elements(self, found: Plain, at: int, end: int, stop: int, character_set: bytes) -> int:
        """Read into `found` until the place `end`, or a tag of at least `stop`. Returns that place."""
        data, previous = self.data, 0
        while at < end:
            if stop == META_END and data[at : at + 2] != b"\x02\0":  # what follows may be in another syntax
                break
            tag, length, start = self.opening(at)
            if tag >= stop:
                break
            if tag <= previous:
                raise _Irregular
            previous = tag
            keyword = _KEYWORDS.get(tag)
            value: bytes | list[Plain]
            if tag in _SEQUENCES or (length == UNDEFINED_LENGTH and not keyword):
                value, at = self.items(start, length, character_set)
            else:
                at = start + length
                value = data[start:at]
                if keyword == "SpecificCharacterSet":
                    character_set = value
            if keyword:
                found[keyword] = value
        if at > end or at > len(data):
            raise _Irregular
        found.character_set = character_set
        return at

    def items(self, at: int, length: int, character_set: bytes) -> tuple[list[Plain], int]:
        """A sequence's items, and the place after it."""
        found: list[Plain] = []
        end = at + length
        while at < end:
            group, number, item_length = _without_vr(self.data, at)
            tag = group << 16 | number
            start = at + 8
            if (tag, item_length, length) == (SEQUENCE_END, 0, UNDEFINED_LENGTH):
                return found, start
            if tag != ITEM:
                raise _Irregular
            item = Plain()
            found.append(item)
            at = self.elements(item, start, start + item_length, ITEM, character_set)
            if item_length == UNDEFINED_LENGTH and self.opening(at)[:2] == (ITEM_END, 0):
                at += 8
            elif at != start + item_length:
                raise _Irregular
        if at != end:
            raise _Irregular
        return found, at
