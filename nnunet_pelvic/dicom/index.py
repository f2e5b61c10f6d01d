"""What each file of an export is and what it refers to, from one pass over its header."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset, uid
from pydicom.config import IGNORE
from pydicom.filereader import read_partial

from nnunet_pelvic.dicom.elements import Elements, cause_of, code, damage, file_meta, is_dicom, items, number, text
from nnunet_pelvic.dicom.images import Image, images_of
from nnunet_pelvic.dicom.plain import META_END, PIXEL_DATA, PREAMBLE, parse_plain
from nnunet_pelvic.errors import InputError

ROI_CONTOURS = 0x30060039
RELATIONSHIP_END = 0x00200053  # just past the UIDs that say where a file belongs
PLAIN_BYTES = 2**17  # a longer header is left to pydicom
DEFER_BYTES = 2048
CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
KINDS: dict[str, str] = {
    **dict.fromkeys(CT_CLASSES, "CT"),
    uid.SegmentationStorage: "SEG",
    uid.SurfaceSegmentationStorage: "SEG",
    uid.RTStructureSetStorage: "RTSTRUCT",
    uid.RTDoseStorage: "RTDOSE",
    uid.RTPlanStorage: "RTPLAN",
    uid.RTIonPlanStorage: "RTPLAN",
}
OTHER_SCANS = {"MR": "MR", "PT": "PET", "NM": "nuclear medicine", "US": "ultrasound"}
SCAN_CLASSES: dict[str, str] = {
    uid.MRImageStorage: "MR",
    uid.EnhancedMRImageStorage: "MR",
    uid.PositronEmissionTomographyImageStorage: "PT",
}
PARTS = ("FRACTION", "BEAM", "BRACHY")  # the Dose Summation Types of a part of a plan, over the whole course
PLACEMENT = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
# Words of Image Type and Photometric Interpretation: what is only to be looked at, and what is computed from a CT.
PICTURE = re.compile(r"SCREEN.?(SAVE|SHOT)|DOSE.?(REPORT|INFO)|\bPROT(OCOL)?\b|\bVRT\b|RGB|YBR|PALETTE")
PROCESSED = re.compile(r"\b(VMI|VNC|MAT_\w+|MIP|MINIP|MAXIMUM|MINIMUM|SUBTRACTION)\b")


@dataclass(eq=False, slots=True)
class Header:
    """One DICOM file.

    Attributes:
        kind: As `kind_of` gives it, or DVH.
        damage: Why it cannot be used; empty if its header is sound.
        remedy: What to do about that, where the file is whole.
        label: What users call it: the series description, or the label of a structure set or plan.
        made: Date and time, as text that sorts.
        series: The series that a CT file is part of, or those that a structure set was drawn on.
        references: The slices that a structure set lists, the structure sets of a plan, or the plans of a dose.
        approved: Whether a plan is approved.
        groups: The fraction groups of a dose that may be of a part of its plan.
        drawn_on: The modality of the images that a structure set was drawn on, if it is known not to be CT.
        capture: Whether it is of another SOP class than CT's, as screen captures and some converted slices are.
        processed: Whether a slice is a projection or a spectral image, rather than the CT itself.
    """

    file: Path
    kind: str = ""
    damage: str = ""
    remedy: str = ""
    sop_uid: str = ""
    patient_id: str = ""
    study: str = ""
    frames: tuple[str, ...] = ()
    series: tuple[str, ...] = ()
    series_number: str = ""
    label: str = ""
    made: str = ""
    position: str = ""
    sex: str = ""
    approved: bool = False
    references: frozenset[str] = frozenset()
    groups: frozenset[float] = frozenset()
    drawn_on: str = ""
    capture: bool = False
    processed: bool = False
    images: tuple[Image, ...] = ()

    def __repr__(self) -> str:
        return f"Header({str(self.file)!r}, {self.kind!r})"

    def error(self, consequence: str = "") -> InputError:
        """The message for its `damage`."""
        return damage(self.file, f"{self.damage}; {consequence}" if consequence else self.damage, self.remedy)


def read_header(file: Path) -> Header | None:
    """None for a file that is not DICOM. Damage is recorded, not raised, with whatever could still be read."""
    header = Header(file)
    try:
        with file.open("rb") as stream:
            start = stream.read(PREAMBLE + 4)
            if not is_dicom(start):
                return None
            size = os.fstat(stream.fileno()).st_size
            try:
                _describe(header, _elements(stream, start, size), size)
            except Exception as error:
                header.damage = cause_of(error)
                header.remedy = getattr(error, "remedy", "")
                _salvage(header, stream)
    except OSError as error:
        header.damage = error.strerror or cause_of(error)
        return header
    return None if not header.kind and not start.endswith(b"DICM") else header


def _elements(stream: BinaryIO, start: bytes, size: int) -> Elements:
    """All that comes before the contours or the pixels."""
    plain = parse_plain(start + stream.read(PLAIN_BYTES), size, ROI_CONTOURS)
    if plain and "DoseUnits" not in plain and "PerFrameFunctionalGroupsSequence" not in plain:
        return plain
    dataset = _parse(stream, ROI_CONTOURS.__eq__)
    if "DoseUnits" in dataset:  # a dose may hold isodose contours, and names its plan after them
        return _parse(stream, PIXEL_DATA.__eq__)
    return dataset


def _parse(stream: BinaryIO, stop: Callable[[int], bool]) -> Dataset:
    stream.seek(0)
    return read_partial(stream, lambda tag, vr, length: stop(tag), DEFER_BYTES, force=True)


def _salvage(header: Header, stream: BinaryIO) -> None:
    """pydicom gives up on a whole file whose end is missing, so read its start alone."""
    for stop in (RELATIONSHIP_END, META_END):
        with suppress(Exception):
            _identify(header, _parse(stream, stop.__le__))
            return


def _uids(datasets: list[Elements], keyword: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(value for dataset in datasets if (value := code(dataset, keyword))))


def _classes(dataset: Elements) -> tuple[str, str]:
    """A file states its SOP class twice, and either may be garbled."""
    return code(file_meta(dataset), "MediaStorageSOPClassUID"), code(dataset, "SOPClassUID")


@lru_cache(64)
def _is_known(sop_class: str) -> bool:
    return bool(uid.UID(sop_class, IGNORE).keyword)


def kind_of(dataset: Elements) -> str:
    """CT for a slice of one; RTSTRUCT, RTDOSE, RTPLAN, SEG, LOCALIZER, PICTURE, another modality, or OT.

    Empty if too little of the data set is left to say.
    """
    outer, inner = _classes(dataset)
    modality = code(dataset, "Modality")
    image_type = code(dataset, "ImageType")
    kind = KINDS.get(outer) or KINDS.get(inner)
    if "LOCALIZER" in image_type:
        return "LOCALIZER"
    if modality in OTHER_SCANS:
        return modality
    if "CT" in (kind, modality) and PICTURE.search(f"{image_type} {code(dataset, 'PhotometricInterpretation')}"):
        return "PICTURE"
    has_no_place = "Rows" in dataset and not any(keyword in dataset for keyword in (*PLACEMENT[:2], "NumberOfFrames"))
    if kind == "CT" and "SECONDARY" in image_type and has_no_place:
        return "PICTURE"
    if kind:
        return kind
    if modality == "CT" and (outer or inner):  # a converted slice, a screen capture or a dose report
        return "CT" if all(keyword in dataset for keyword in PLACEMENT) else "PICTURE"
    if modality.isalnum():
        return modality
    return "OT" if outer and (outer == inner or _is_known(outer)) else ""


def _identify(header: Header, dataset: Elements) -> None:
    meta = file_meta(dataset)
    header.kind = header.kind or kind_of(dataset)
    known = set(filter(_is_known, _classes(dataset)))
    header.capture = bool(known) and known.isdisjoint(CT_CLASSES)
    header.sop_uid = header.sop_uid or code(dataset, "SOPInstanceUID") or code(meta, "MediaStorageSOPInstanceUID")
    header.patient_id = header.patient_id or code(dataset, "PatientID")
    header.sex = header.sex or code(dataset, "PatientSex").upper()
    header.study = header.study or code(dataset, "StudyInstanceUID")
    header.frames = header.frames or _uids([dataset], "FrameOfReferenceUID")
    if header.kind != "RTSTRUCT":
        header.series = header.series or _uids([dataset], "SeriesInstanceUID")


def _describe(header: Header, dataset: Elements, file_size: int) -> None:
    _identify(header, dataset)
    if not header.kind:
        raise ValueError("its header does not say what it is")
    if header.kind == "CT":
        header.label = code(dataset, "SeriesDescription")
        if not header.label.isascii() or "\x1b" in header.label:
            header.label = text(dataset, "SeriesDescription")
        header.series_number = code(dataset, "SeriesNumber")
        header.position = code(dataset, "PatientPosition")
        header.processed = PROCESSED.search(code(dataset, "ImageType")) is not None
        header.made = (code(dataset, "SeriesDate") or code(dataset, "StudyDate")) + code(dataset, "SeriesTime")
        header.images = images_of(header.file, dataset, file_size)
    elif header.kind == "RTSTRUCT":
        _describe_structure_set(header, dataset)
    elif header.kind == "RTPLAN":
        header.label = text(dataset, "RTPlanLabel")
        header.approved = code(dataset, "ApprovalStatus") == "APPROVED"
        header.references = _references(items(dataset, "ReferencedStructureSetSequence"))
    elif header.kind == "RTDOSE":
        header.references = _references(items(dataset, "ReferencedRTPlanSequence"))
        header.groups = _fraction_groups(dataset)
        if "Rows" not in dataset and "DVHSequence" in dataset:
            header.kind = "DVH"
        elif "DoseSummationType" not in dataset and "Rows" not in dataset:
            raise ValueError("it ends before its dose grid")


def _fraction_groups(dose: Elements) -> frozenset[float]:
    """Those that an RTDOSE names. One of a part of its plan that names none is of the first."""
    groups = items(dose, "ReferencedRTPlanSequence", "ReferencedFractionGroupSequence")
    named = frozenset(number(group, "ReferencedFractionGroupNumber") or 1 for group in groups)
    return named or frozenset([1] if code(dose, "DoseSummationType").upper() in PARTS else [])


def goes_past_contours(structure_set: Elements) -> bool:
    """Whether it has what follows the contours, so that it was not cut short before them."""
    return "RTROIObservationsSequence" in structure_set or "ApprovalStatus" in structure_set


def _references(datasets: list[Elements]) -> frozenset[str]:
    return frozenset(_uids(datasets, "ReferencedSOPInstanceUID"))


def _describe_structure_set(header: Header, dataset: Elements) -> None:
    frames, rois = items(dataset, "ReferencedFrameOfReferenceSequence"), items(dataset, "StructureSetROISequence")
    series = [s for frame in frames for s in items(frame, "RTReferencedStudySequence", "RTReferencedSeriesSequence")]
    header.frames = (
        _uids(rois, "ReferencedFrameOfReferenceUID") or _uids(frames, "FrameOfReferenceUID") or header.frames
    )
    header.series = _uids(series, "SeriesInstanceUID")
    images = [image for item in series for image in items(item, "ContourImageSequence")]
    header.references = _references(images)
    classes = {SCAN_CLASSES.get(name, "") for name in _uids(images, "ReferencedSOPClassUID")}
    header.drawn_on = min(classes, default="")
    header.label = text(dataset, "StructureSetLabel")
    header.made = code(dataset, "StructureSetDate") + code(dataset, "StructureSetTime")
    if "StructureSetROISequence" not in dataset and not goes_past_contours(dataset):
        raise ValueError("it has no list of ROIs")
