"""Reading the structures of an RTSTRUCT."""

import logging
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread

from nnunet_pelvic.case import Color, Structure
from nnunet_pelvic.dicom.authorship import PRODUCT, authorship
from nnunet_pelvic.dicom.elements import (
    PREAMBLE,
    code,
    is_dicom,
    items,
    number,
    numbers,
    raw,
    reading,
    require_whole,
    text,
)
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.contours import Contours

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**30
MAX_POINTS = 20_000_000
MAX_COORDINATE_MM = 1e5
CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
NOT_CLOSED = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")


def read_structures(file: Path | str, *, frame_of_reference: str | None = None) -> tuple[Structure, ...]:
    """The ROIs of an RTSTRUCT in the order of its list, each as `Contours`.

    An ROI without contours comes back empty. One that holds only points or open lines is no volume, and is left out.

    Args:
        file: The RTSTRUCT.
        frame_of_reference: Whose ROIs to read, if the file has ROIs in several frames.
    """
    file = Path(file)
    with reading(file):
        dataset = _open(file)
        rois = {number(roi, "ROINumber"): roi for roi in items(dataset, "StructureSetROISequence")}
        if None in rois or len(rois) != len(items(dataset, "StructureSetROISequence")):
            raise ValueError("its ROIs do not each have a number of their own")
        drawn: defaultdict[float | None, list[Dataset]] = defaultdict(list)
        for item in items(dataset, "ROIContourSequence"):
            require_whole(item)
            drawn[number(item, "ReferencedROINumber")].append(item)
        if any(items(item, "ContourSequence") for key in drawn.keys() - rois.keys() for item in drawn[key]):
            raise ValueError("it has contours that belong to no ROI")
        _limit_points(file, items(dataset, "ROIContourSequence", "ContourSequence"))
        notes = {number(item, "ReferencedROINumber"): item for item in items(dataset, "RTROIObservationsSequence")}

        authors = dict(zip(rois, authorship(dataset), strict=True))
        structures = []
        for key, roi in _in_one_frame(file, rois, frame_of_reference).items():
            name, note = _name(roi), notes.get(key, Dataset())
            contours = [contour for item in drawn[key] for contour in items(item, "ContourSequence")]
            polygons = _polygons(contours, name)
            if polygons or not contours:
                kind = code(note, "RTROIInterpretedType") or "ORGAN"
                structures.append(
                    Structure(name, Contours(polygons), _color(drawn[key]), kind, _fma(note), **vars(authors[key]))
                )
        return tuple(structures)


def approval_status(file: Path) -> str:
    """APPROVED, UNAPPROVED, REJECTED, or empty. It stands at the file's very end."""
    with reading(file):
        return code(_open(file), "ApprovalStatus")


def is_our_structure_set(file: Path) -> bool:
    """Whether this program wrote the file, and nobody has approved it since."""
    dataset = _open(file)
    named = (code(dataset, keyword) for keyword in ("Manufacturer", "StructureSetLabel"))
    ours = PRODUCT in named or any(author.ours for author in authorship(dataset))
    return ours and code(dataset, "ApprovalStatus") == "UNAPPROVED" and code(dataset, "SOPInstanceUID")[:5] == "2.25."


def _open(file: Path) -> Dataset:
    if file.is_dir():
        raise InputError(f"{file} is a folder. Give the RTSTRUCT file itself.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file} is past the limit of 1 GiB for a structure set. Export fewer structures.")
    with file.open("rb") as stream:
        if not is_dicom(stream.read(PREAMBLE + 4)):
            raise InputError(f"{file} is not a DICOM file. Give an RTSTRUCT.")
    dataset = dcmread(file, force=True, stop_before_pixels=True)
    require_whole(dataset)
    if "StructureSetROISequence" not in dataset and (modality := code(dataset, "Modality")) not in ("", "RTSTRUCT"):
        raise InputError(f"{file} is of modality {modality!r}, not a structure set. Give an RTSTRUCT.")
    if "ROIContourSequence" not in dataset:
        raise ValueError("it has no ROI Contour Sequence")
    return dataset


def _limit_points(file: Path, contours: list[Dataset]) -> None:
    if sum(raw(contour, "ContourData").count(b"\\") + 1 for contour in contours) > 3 * MAX_POINTS:
        raise InputError(f"{file} is past the limit of {MAX_POINTS:,} contour points. Export fewer structures.")


def _in_one_frame(file: Path, rois: dict[float | None, Dataset], frame: str | None) -> dict[float | None, Dataset]:
    frames = {key: code(roi, "ReferencedFrameOfReferenceUID") for key, roi in rois.items()}
    named = set(frames.values()) - {""}
    if len(named) < 2:
        return rois
    if frame not in named:
        raise InputError(f"{file} has ROIs in {len(named)} frames of reference. Export those of one scan alone.")
    others = [key for key in rois if frames[key] not in (frame, "")]
    log.warning("%s: left out, as drawn on another scan: %s.", file, ", ".join(_name(rois[key]) for key in others))
    return {key: roi for key, roi in rois.items() if key not in others}


def _name(roi: Dataset) -> str:
    return text(roi, "ROIName") or f"ROI {code(roi, 'ROINumber')}"


def _polygons(contours: list[Dataset], name: str) -> tuple[NDArray[np.float64], ...]:
    polygons: dict[object, NDArray[np.float64]] = {}
    for index, contour in enumerate(contours):
        require_whole(contour)
        kind = code(contour, "ContourGeometricType").upper()
        if kind in NOT_CLOSED:
            continue
        values, declared = numbers(contour, "ContourData"), number(contour, "NumberOfContourPoints")
        if declared == 0 == values.size:
            continue
        if kind not in CLOSED:
            raise ValueError(f"a contour of {name!r} has the unknown type {kind[:20]!r}")
        if values.size % 3 or declared not in (None, values.size // 3) or not values.size:
            raise ValueError(f"a contour of {name!r} has {values.size} coordinates for {declared or 0:.0f} points")
        if np.abs(values).max() > MAX_COORDINATE_MM:
            raise ValueError(f"a contour of {name!r} lies more than 100 m from the origin")
        if values.size >= 9:
            # A contour that was exported twice is not its own hole, unless the file asks for XOR.
            polygons[values.tobytes() if kind == "CLOSED_PLANAR" else index] = values.reshape(-1, 3)
    return tuple(polygons.values())


def _color(drawn: list[Dataset]) -> Color | None:
    try:
        red, green, blue = np.clip(numbers(drawn[0], "ROIDisplayColor"), 0, 255).astype(int).tolist()
    except (IndexError, ValueError):
        return None
    return red, green, blue


def _fma(observation: Dataset) -> int | None:
    for item in items(observation, "RTROIIdentificationCodeSequence"):
        if code(item, "CodingSchemeDesignator") == "FMA" and code(item, "CodeValue").isdecimal():
            return int(code(item, "CodeValue"))
    return None
