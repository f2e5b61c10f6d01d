"""``structures.json``: what a mask folder's files cannot say themselves."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_pelvic.case import Case, Sex, Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.volume import Mask

LEGEND = "structures.json"
MASKS = "masks"
QUALITY_FILE = "quality.json"  # what `contour` writes beside its contours
FORMAT_VERSION = 1
MAX_BYTES = 2**24
STRUCTURE_KEYS = {"name": str, "color": list, "kind": str, "fma": int, "note": str, "ours": bool, "original_name": str}
STRUCTURE_KEYS |= {"model": str, "recipe": str}
GZIP_START = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # as ISA-L writes it, and neither ITK nor nibabel


@dataclass(frozen=True)
class Legend:
    """Empty for a folder that has none.

    Attributes:
        masks: For each mask's file name, without its suffix, the attributes of its structure.
        checksums: Of every image that was written with it, by its path in the folder. Release 0.1 kept none.
    """

    masks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    checksums: Mapping[str, int] | None = field(default_factory=dict)
    approval: str = ""
    sex: Sex | None = None
    position: str | None = None

    def structure(self, stem: str, mask: Mask) -> Structure:
        return Structure(shape=mask, **self.masks.get(stem, {"name": stem}))

    def lists(self, file: Path, folder: Path) -> bool:
        """Whether a file of `folder` is still as this program wrote it."""
        name = file.relative_to(folder).as_posix()
        if self.checksums is not None:
            return name in self.checksums and self.checksums[name] == file_checksum(file)
        if name not in ("ct.nii.gz", "dose.nii.gz", *(f"{MASKS}/{stem}.nii.gz" for stem in self.masks)):
            return False
        with file.open("rb") as stream:
            return stream.read(len(GZIP_START)) == GZIP_START


def file_checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        for block in iter(lambda: stream.read(2**20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def read_legend(folder: Path) -> Legend:
    file = folder / LEGEND
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        return Legend()
    try:
        content = json.loads(file.read_bytes())
        if not isinstance(content, dict) or not {"masks", "format_version"} <= content.keys():
            return Legend()  # another program's file
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"{file} comes from a newer release. Upgrade nnunet-pelvic.")
        # Release 0.1 marked what `contour` had drawn only by the quality file beside it.
        contoured = "checksums" not in content and (folder / QUALITY_FILE).is_file()
        return Legend(
            masks={stem: _attributes({"ours": contoured, **entry}) for stem, entry in content["masks"].items()},
            checksums=content.get("checksums"),
            approval=_one_of(content, "approval", "APPROVED", "UNAPPROVED", "REJECTED") or "",
            sex=_one_of(content, "sex", "female", "male"),
            position=str(content.get("position") or "") or None,
        )
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{file} is damaged ({error}). Repair it, or remove it to name the masks after their files."
        ) from error


def _one_of(content: dict[str, Any], key: str, *allowed: str) -> Any:
    value = content.get(key)
    if value and value not in allowed:
        raise ValueError(f"{key} must be one of {', '.join(allowed)}")
    return value or None


def _attributes(entry: dict[str, Any]) -> dict[str, Any]:
    attributes = {key: entry[key] for key in STRUCTURE_KEYS if entry.get(key) is not None}
    if "name" not in attributes:
        raise ValueError("a mask has no name")
    for key, value in attributes.items():
        if not isinstance(value, STRUCTURE_KEYS[key]):
            raise ValueError(f"{value!r} cannot be a mask's {key}")
    if "color" in attributes:
        red, green, blue = map(int, attributes["color"])
        attributes["color"] = red, green, blue
    return attributes


def write_legend(case: Case, stems: list[str], images: list[Path], folder: Path) -> None:
    """Describe the case, whose structures have these file names, and vouch for the `images` in `folder`."""
    content = {
        "format_version": FORMAT_VERSION,
        "approval": case.approval,
        "sex": case.sex,
        "position": case.position,
        "masks": {
            stem: {key: getattr(structure, key) for key in STRUCTURE_KEYS}
            for stem, structure in zip(stems, case.structures, strict=True)
        },
        "checksums": {file.relative_to(folder).as_posix(): file_checksum(file) for file in images},
    }
    write_json(folder / LEGEND, content)
