"""Reading the structures of an RTSTRUCT."""

import logging
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.case import Color, Structure
from nnunet_pelvic.dicom.authorship import PRODUCT, authorship
from nnunet_pelvic.dicom.elements import (
    Elements,
    cause_of,
    code,
    is_dicom,
    items,
    numbers,
    open_dicom,
    optional_number,
    raw,
    reading,
    require_whole,
    text,
)
from nnunet_pelvic.dicom.index import goes_past_contours
from nnunet_pelvic.dicom.outlines import outlines, points_of
from nnunet_pelvic.dicom.plain import PREAMBLE, Plain, parse_plain
from nnunet_pelvic.errors import InputError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**30
MAX_POINTS = 20_000_000
# What a simulator or a planning system adds to a structure set before anyone has drawn in it.
AUTOMATIC_KINDS = ("EXTERNAL", "SUPPORT", "MARKER", "ISOCENTER", "FIXATION")
AUTOMATIC_NAMES = re.compile(r"body|external|skin|patient|outline|outer ?contour|(couch|table).*", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class StructureSet:
    """What an RTSTRUCT holds for one scan.

    Attributes:
        structures: Its sound ROIs, as `read_structures` gives them.
        unreadable: The names of the faulty ones, with the cause.
        approval: APPROVED, UNAPPROVED, REJECTED, or empty.
        orphans: How many contours belong to no ROI.
        anchors: For each ROI's first contour, the UID of the image that it says it is on, and a point.
    """

    file: Path
    structures: tuple[Structure, ...]
    unreadable: dict[str, str]
    approval: str
    orphans: int
    anchors: dict[str, tuple[str, NDArray[np.float64]]]

    @property
    def has_volumes(self) -> bool:
        return bool(self.unreadable) or any(not structure.shape.empty for structure in self.structures)

    @property
    def has_organs(self) -> bool:
        """Whether it holds a volume other than the body outline, the couch and markers."""
        drawn = [s.name for s in self.structures if not s.shape.empty and s.kind not in AUTOMATIC_KINDS]
        return any(not AUTOMATIC_NAMES.fullmatch(name) for name in (*drawn, *self.unreadable))

    def announce(self) -> None:
        """Name what was left out. Raises `InputError` if that is every ROI with contours."""
        faults = [f"{self.file}, ROI {name!r}, cannot be read: {cause}" for name, cause in self.unreadable.items()]
        if faults and all(structure.shape.empty for structure in self.structures):
            raise InputError(f"{faults[0]}. No other ROI has contours that can. Correct it, and export it again.")
        for fault in faults:
            log.warning("%s. It is left out.", fault)
        if self.orphans:
            log.warning("%s: %d contours belong to no ROI, and are left out.", self.file, self.orphans)
        if not self.has_volumes:
            log.warning("%s holds no ROI with a volume.", self.file)


def read_structures(file: Path | str, *, frame_of_reference: str | None = None) -> tuple[Structure, ...]:
    """The ROIs of an RTSTRUCT in the order of its list, each as `Contours`.

    An ROI without contours comes back empty. One that holds only points or a line is no volume, and is left out. So is
    a faulty one, with a warning.

    Args:
        file: The RTSTRUCT.
        frame_of_reference: Whose ROIs to read, if the file has ROIs in several frames.
    """
    found = read_structure_set(Path(file), frame_of_reference or "")
    found.announce()
    return found.structures


def read_structure_set(file: Path, *frames: str) -> StructureSet:
    """As `read_structures`, with all that is known of the set, and without a word. `frames` are in order of choice."""
    with reading(file):
        dataset = _open(file)
        rois = items(dataset, "StructureSetROISequence")
        keys = [optional_number(roi, "ROINumber") for roi in rois]
        drawn = _by_roi(dataset, "ROIContourSequence")
        observed = _by_roi(dataset, "RTROIObservationsSequence")
        contours = _whole_contours(file, drawn)
        numbering = _numbering_faults(keys, contours)
        elsewhere = _in_other_frames(file, rois, frames)

        structures, unreadable, anchors = [], {}, {}
        for roi, key, author in zip(rois, keys, authorship(dataset), strict=True):
            name = text(roi, "ROIName") or f"ROI {code(roi, 'ROINumber')}"
            try:
                if code(roi, "ReferencedFrameOfReferenceUID") in elsewhere:
                    raise ValueError("it was drawn on another scan, in another frame of reference")
                if key in numbering:
                    raise ValueError(numbering[key])
                shape = outlines(contours.get(key, []))
            except ValueError as error:
                unreadable[name] = cause_of(error)
                continue
            if shape is None:
                continue
            observation = observed[key][-1] if observed[key] else Plain()
            kind = code(observation, "RTROIInterpretedType") or "ORGAN"
            structures.append(Structure(name, shape, _color(drawn[key]), kind, _fma(observation), **vars(author)))
            if not shape.empty and code(contours[key][0], "ContourGeometricType").startswith("CLOSED"):
                anchors[name] = _anchor(contours[key][0])
        for structure in structures:
            if structure.name in unreadable and not structure.shape.empty:  # this one stands for the organ
                unreadable[f"{structure.name} (another of that name)"] = unreadable.pop(structure.name)
        orphans = sum(len(contours[key]) for key in contours.keys() - keys)
        return StructureSet(
            file, tuple(structures), unreadable, code(dataset, "ApprovalStatus").upper(), orphans, anchors
        )


def _anchor(contour: Elements) -> tuple[str, NDArray[np.float64]]:
    images = items(contour, "ContourImageSequence")
    return code(images[0], "ReferencedSOPInstanceUID") if len(images) == 1 else "", points_of(contour)[:1]


def _by_roi(dataset: Elements, sequence: str) -> defaultdict[float | None, list[Elements]]:
    found = defaultdict(list)
    for item in items(dataset, sequence):
        found[optional_number(item, "ReferencedROINumber")].append(item)
    return found


def _whole_contours(file: Path, drawn: dict[float | None, list[Elements]]) -> dict[float | None, list[Elements]]:
    """Each ROI's contours. Where one item runs into the next, nothing in the file can be trusted."""
    contours: dict[float | None, list[Elements]] = {key: [] for key in drawn}
    coordinates = 0
    for key, group in drawn.items():
        for item in group:
            require_whole(item)
            contours[key] += items(item, "ContourSequence")
        for contour in contours[key]:
            require_whole(contour)
            coordinates += raw(contour, "ContourData").count(b"\\") + 1
    if coordinates > 3 * MAX_POINTS:
        raise InputError(f"{file} is past the limit of {MAX_POINTS:,} contour points. Export fewer structures.")
    return contours


def _numbering_faults(
    keys: list[float | None], contours: dict[float | None, list[Elements]]
) -> dict[float | None, str]:
    """The ROI numbers that do not lead to their own contours and no others, with the cause."""
    counts = Counter(keys)
    orphans = any(drawn and (key is None or key not in counts) for key, drawn in contours.items())
    faults: dict[float | None, str] = {}
    for key, count in counts.items():
        if key is None:
            faults[key] = "it has no ROI Number"
        elif count > 1 and contours.get(key):
            faults[key] = "another ROI has its number, so their contours cannot be told apart"
        elif orphans and key not in contours:
            faults[key] = "no contours bear its number, and some bear the number of no ROI"
    return faults


def _in_other_frames(file: Path, rois: list[Elements], frames: tuple[str, ...]) -> set[str]:
    named = {code(roi, "ReferencedFrameOfReferenceUID") for roi in rois} - {""}
    if len(named) < 2:
        return set()
    frame = next((frame for frame in frames if frame in named), None)
    if frame is None:
        raise InputError(f"{file} has ROIs in {len(named)} frames of reference. Export those of one scan alone.")
    return named - {frame}


def is_our_structure_set(file: Path) -> bool:
    """Whether this program wrote the file, and nobody has approved it since."""
    dataset = _open(file)
    named = (code(dataset, keyword) for keyword in ("Manufacturer", "StructureSetLabel", "SeriesDescription"))
    ours = PRODUCT in named or any(author.ours for author in authorship(dataset))
    return ours and code(dataset, "ApprovalStatus") == "UNAPPROVED" and code(dataset, "SOPInstanceUID")[:5] == "2.25."


def _open(file: Path) -> Elements:
    if file.is_dir():
        raise InputError(f"{file} is a folder. Give the RTSTRUCT file itself.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file} is past the limit of 1 GiB for a structure set. Export fewer structures.")
    with file.open("rb") as stream:
        if not is_dicom(stream.read(PREAMBLE + 4)):
            raise InputError(f"{file} is not a DICOM file. Give an RTSTRUCT.")
    data = file.read_bytes()
    dataset = parse_plain(data, len(data)) or open_dicom(file, pixels=False)
    require_whole(dataset)
    modality = code(dataset, "Modality")
    if "StructureSetROISequence" not in dataset and modality not in ("", "RTSTRUCT"):
        raise InputError(f"{file} is of modality {modality!r}, not a structure set. Give an RTSTRUCT.")
    if "ROIContourSequence" not in dataset and not goes_past_contours(dataset):
        raise ValueError("it has no ROI Contour Sequence")
    return dataset


def _color(drawn: list[Elements]) -> Color | None:
    try:
        red, green, blue = np.clip(numbers(drawn[0], "ROIDisplayColor"), 0, 255).astype(int).tolist()
    except (IndexError, ValueError):
        return None
    return red, green, blue


def _fma(observation: Elements) -> int | None:
    for item in items(observation, "RTROIIdentificationCodeSequence"):
        if code(item, "CodingSchemeDesignator") == "FMA" and code(item, "CodeValue").isdecimal():
            return int(code(item, "CodeValue"))
    return None
