"""What each file of an export is and what it refers to, from one pass over its header."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset, uid
from pydicom.config import IGNORE
from pydicom.filereader import read_partial

from nnunet_pelvic.dicom.elements import PREAMBLE, cause_of, code, is_dicom, items
from nnunet_pelvic.dicom.images import PIXEL_DATA, Image, images_of

ROI_CONTOURS = 0x30060039
RELATIONSHIP_END = 0x00200053  # just past the UIDs that say where a file belongs
META_END = 0x00030000
DEFER_BYTES = 2048
KINDS = {
    uid.CTImageStorage: "CT",
    uid.EnhancedCTImageStorage: "CT",
    uid.LegacyConvertedEnhancedCTImageStorage: "CT",
    uid.RTStructureSetStorage: "RTSTRUCT",
    uid.RTDoseStorage: "RTDOSE",
    uid.RTPlanStorage: "RTPLAN",
    uid.RTIonPlanStorage: "RTPLAN",
}
OTHER_SCANS = {"MR": "MR", "PT": "PET", "NM": "nuclear medicine", "US": "ultrasound"}


@dataclass(eq=False, slots=True)
class Header:
    """One DICOM file.

    Attributes:
        kind: CT, RTSTRUCT, RTDOSE, RTPLAN, LOCALIZER or another modality; empty if too little of it is left to say.
        damage: Why it cannot be used; empty if its header is sound.
        label: What users call it: the series description, or the label of a structure set or plan.
        made: Date and time, as text that sorts.
        series: The series that a CT file is part of, or those that a structure set was drawn on.
        references: The slices that a structure set lists, the structure sets of a plan, or the plans of a dose.
        approved: Whether a plan is approved.
        maker: A structure set's manufacturer and model.
    """

    file: Path
    kind: str = ""
    damage: str = ""
    sop_uid: str = ""
    patient_id: str = field(default="", repr=False)
    study: str = ""
    frames: tuple[str, ...] = ()
    series: tuple[str, ...] = ()
    series_number: str = ""
    label: str = ""
    made: str = ""
    position: str = ""
    sex: str = field(default="", repr=False)
    approved: bool = False
    references: frozenset[str] = frozenset()
    maker: str = ""
    images: tuple[Image, ...] = ()


def read_header(file: Path) -> Header | None:
    """None for a file that is not DICOM. Damage is recorded, not raised, with whatever could still be read."""
    header = Header(file)
    try:
        with file.open("rb") as stream:
            if not is_dicom(start := stream.read(PREAMBLE + 4)):
                return None
            try:
                dataset = _parse(stream, ROI_CONTOURS.__eq__)
                if "DoseUnits" in dataset:  # a dose may hold isodose contours, and names its plan after them
                    dataset = _parse(stream, PIXEL_DATA.__eq__)
                _describe(header, dataset)
            except Exception as error:
                header.damage = cause_of(error)
                _salvage(header, stream)
    except OSError as error:
        header.damage = error.strerror or cause_of(error)
        return header
    return None if not header.kind and not start.endswith(b"DICM") else header


def _parse(stream: BinaryIO, stop: Callable[[int], bool]) -> Dataset:
    stream.seek(0)
    return read_partial(stream, lambda tag, vr, length: stop(tag), DEFER_BYTES, force=True)


def _salvage(header: Header, stream: BinaryIO) -> None:
    """pydicom gives up on a whole file whose end is missing, so read its start alone."""
    for stop in (RELATIONSHIP_END, META_END):
        with suppress(Exception):
            _identify(header, _parse(stream, stop.__le__))
            return


def _uids(datasets: list[Dataset], keyword: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(value for dataset in datasets if (value := code(dataset, keyword))))


def _identify(header: Header, dataset: Dataset) -> None:
    meta = getattr(dataset, "file_meta", Dataset())
    classes = code(meta, "MediaStorageSOPClassUID"), code(dataset, "SOPClassUID")
    stated = next((KINDS[uid.UID(c)] for c in classes if c in KINDS), "")
    modality = code(dataset, "Modality")
    if modality in OTHER_SCANS or (not stated and modality.isalnum()):
        # A scanner's dose report has modality CT too, but no place in the patient.
        stated = "OT" if modality == "CT" and "ImagePositionPatient" not in dataset and any(classes) else modality
    elif not stated and classes[0] and (classes[0] == classes[1] or uid.UID(classes[0], IGNORE).keyword):
        stated = "OT"
    header.kind = header.kind or ("LOCALIZER" if "LOCALIZER" in code(dataset, "ImageType") else stated)
    header.sop_uid = header.sop_uid or code(dataset, "SOPInstanceUID") or code(meta, "MediaStorageSOPInstanceUID")
    header.patient_id = header.patient_id or code(dataset, "PatientID")
    header.sex = header.sex or code(dataset, "PatientSex").upper()
    header.study = header.study or code(dataset, "StudyInstanceUID")
    header.frames = header.frames or _uids([dataset], "FrameOfReferenceUID")
    if header.kind != "RTSTRUCT":
        header.series = header.series or _uids([dataset], "SeriesInstanceUID")


def _describe(header: Header, dataset: Dataset) -> None:
    _identify(header, dataset)
    if not header.kind:
        raise ValueError("its header does not say what it is")
    if header.kind == "CT":
        header.label = code(dataset, "SeriesDescription")
        if not header.label.isascii() or "\x1b" in header.label:
            header.label = str(dataset.SeriesDescription)
        header.series_number, header.position = code(dataset, "SeriesNumber"), code(dataset, "PatientPosition")
        header.made = (code(dataset, "SeriesDate") or code(dataset, "StudyDate")) + code(dataset, "SeriesTime")
        header.images = images_of(header.file, dataset, header.file.stat().st_size)
    elif header.kind == "RTSTRUCT":
        _describe_structure_set(header, dataset)
    elif header.kind == "RTPLAN":
        header.label = str(dataset.get("RTPlanLabel") or "")
        header.approved = code(dataset, "ApprovalStatus") == "APPROVED"
        header.references = _references(items(dataset, "ReferencedStructureSetSequence"))
    elif header.kind == "RTDOSE":
        header.references = _references(items(dataset, "ReferencedRTPlanSequence"))
        if "Rows" not in dataset and "DVHSequence" in dataset:
            header.kind = "DVH"
        elif "DoseSummationType" not in dataset and "Rows" not in dataset:
            raise ValueError("it ends before its dose grid")


def _references(datasets: list[Dataset]) -> frozenset[str]:
    return frozenset(_uids(datasets, "ReferencedSOPInstanceUID"))


def _describe_structure_set(header: Header, dataset: Dataset) -> None:
    frames, rois = items(dataset, "ReferencedFrameOfReferenceSequence"), items(dataset, "StructureSetROISequence")
    series = [s for frame in frames for s in items(frame, "RTReferencedStudySequence", "RTReferencedSeriesSequence")]
    header.frames = (
        _uids(rois, "ReferencedFrameOfReferenceUID") or _uids(frames, "FrameOfReferenceUID") or header.frames
    )
    header.series = _uids(series, "SeriesInstanceUID")
    header.references = _references([image for item in series for image in items(item, "ContourImageSequence")])
    header.label = str(dataset.get("StructureSetLabel") or "")
    header.made = code(dataset, "StructureSetDate") + code(dataset, "StructureSetTime")
    header.maker = f"{code(dataset, 'Manufacturer')} {code(dataset, 'ManufacturerModelName')}"
    if "StructureSetROISequence" not in dataset:
        raise ValueError("it has no list of ROIs")
