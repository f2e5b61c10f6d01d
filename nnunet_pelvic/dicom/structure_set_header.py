"""All of an RTSTRUCT but its ROIs: whose it is, which scan it belongs to, and what made it."""

import logging
import re
from datetime import datetime
from pathlib import Path

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataset import FileMetaDataset
from pydicom.multival import MultiValue
from pydicom.uid import (
    CTImageStorage,
    EnhancedCTImageStorage,
    ImplicitVRLittleEndian,
    RTStructureSetStorage,
    generate_uid,
)

from nnunet_pelvic import __version__
from nnunet_pelvic.dicom.authorship import PRODUCT, authorship
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.elements import code, items, open_dicom, raw, reading
from nnunet_pelvic.dicom.index import read_header
from nnunet_pelvic.dicom.roi_names import MAX_NAME, can_hold, printable
from nnunet_pelvic.errors import InputError

log = logging.getLogger(__name__)

STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management: retired, but what planning systems expect
WARNING = "Research software. A clinician must review every contour."
LATIN_1, UTF_8 = "ISO_IR 100", "ISO_IR 192"
DATE = r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
TIME = r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?"
# Copied from the CT in the form that DICOM allows, and otherwise left empty.
REQUIRED = {
    "PatientBirthDate": DATE,
    "PatientSex": "[MFO]",
    "StudyDate": DATE,
    "StudyTime": TIME,
    "StudyID": r"[^\\]{0,16}",
    "AccessionNumber": r"[^\\]{0,16}",
    "ReferringPhysicianName": r"(?!([^^]*\^){5})[^\\]{0,64}",
    "PositionReferenceIndicator": r"[^\\]{0,64}",
}
OPTIONAL = dict.fromkeys(("IssuerOfPatientID", "StudyDescription", "DeidentificationMethod"), r"[^\\]{0,64}")
SEPARATORS = {"DA": "[-./]", "TM": ":"}  # as older equipment writes dates and times
REVIEW = ("ApprovalStatus", "ReviewDate", "ReviewTime", "ReviewerName")
SIGNATURE = ("DigitalSignaturesSequence", "MACParametersSequence", "InstanceCreatorUID")


def item(**attributes: object) -> Dataset:
    """A data set whose values go in as they are: a CT's own UID must be repeated even if it breaks the rules."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE))
    return dataset


def slice_references(series: CtSeries) -> list[Dataset]:
    """For each slice of the series' grid, the item of a Contour Image Sequence that refers to it."""
    slices = list(zip(series.sop_uids, series.frame_numbers, strict=True))
    if not all(series.sop_uids) or len(set(slices)) < len(slices):
        raise InputError(
            f"The slices of {series.files[0]} do not each have a SOP Instance UID of their own, so contours cannot "
            "refer to them. Export the CT again, or anonymise it with a tool that gives each slice a new UID."
        )
    kind = code(series.header, "SOPClassUID") or (EnhancedCTImageStorage if slices[0][1] else CTImageStorage)
    return [
        item(ReferencedSOPClassUID=kind, ReferencedSOPInstanceUID=uid, **({"ReferencedFrameNumber": n} if n else {}))
        for uid, n in slices
    ]


def new_header(series: CtSeries, label: str, text: str) -> Dataset:
    """An empty structure set for the CT, in a character set that holds `text` too."""
    ct = series.header
    with reading(series.files[0]), config.disable_value_validation():
        values = {keyword: _copied(ct, keyword, form) for keyword, form in (REQUIRED | OPTIONAL).items()}
        patient = {keyword: ct.get(keyword) or "" for keyword in ("PatientName", "PatientID")}
        declared = ct.get("SpecificCharacterSet")
    if code(ct, "PatientIdentityRemoved") == "YES" and values["DeidentificationMethod"]:
        values["PatientIdentityRemoved"] = "YES"
    dataset = item(
        **{keyword: value for keyword, value in values.items() if value or keyword in REQUIRED},
        **patient,
        **_origin(series),
        InstanceNumber=1,
        ManufacturerModelName=PRODUCT,
        SoftwareVersions=__version__,
        StructureSetDescription=WARNING,
    )
    text += "".join(map(str, [label, *values.values(), *patient.values()]))
    options = [declared] if declared and can_hold(declared, "") else [None, LATIN_1]
    if chosen := next((option for option in options if can_hold(option, text)), UTF_8):
        dataset.SpecificCharacterSet = chosen
    if chosen == UTF_8 != declared:
        log.warning("The CT's character set cannot hold all names, so the RTSTRUCT is in UTF-8.")
    _refer_to(dataset, series)
    _renew(dataset, label)
    return dataset


def copied_header(file: Path, series: CtSeries, label: str, text: str) -> Dataset:
    """An existing structure set of the CT, ROIs and all, as a new object. No `label` keeps its own.

    An approval is withdrawn. A rejection stays, since the ROIs that were rejected do.
    """
    _require_same_scan(file, series)
    with reading(file), config.disable_value_validation():
        dataset: Dataset = open_dicom(file)
        contours = items(dataset, "ROIContourSequence", "ContourSequence")
        has_commas = any(b"," in raw(contour, "ContourData") for contour in contours)
        if has_commas or not dataset.original_encoding[1]:
            dataset = _rewritten(dataset)
        if not can_hold(dataset.get("SpecificCharacterSet"), text + label):
            if dataset.get("SpecificCharacterSet") or not can_hold(LATIN_1, text + label):
                strange = "".join(sorted(c for c in set(text + label) if not c.isascii()))
                raise InputError(
                    f"The character set of {file} cannot hold the new names ({strange}), and a copy keeps it. "
                    "Rename the structures, or write a set of their own."
                )
            dataset.SpecificCharacterSet = LATIN_1
        for roi, author in zip(items(dataset, "StructureSetROISequence"), authorship(dataset), strict=True):
            if author.ours:  # what shows this of an unmarked ROI is lost in the copy
                author.record(roi)
        if earlier := code(dataset, "SOPInstanceUID"):
            dataset.PredecessorStructureSetSequence = [
                item(ReferencedSOPClassUID=RTStructureSetStorage, ReferencedSOPInstanceUID=earlier)
            ]
        required = item(**_origin(series), **dict.fromkeys((*REQUIRED, "PatientName", "PatientID"), ""))
        dataset.update({tag: element for tag, element in required.items() if tag not in dataset})
        is_rejected = code(dataset, "ApprovalStatus").upper() == "REJECTED"
        if is_rejected:
            log.warning("%s was rejected, and so its copy is marked REJECTED too.", file)
        for keyword in SIGNATURE if is_rejected else (*SIGNATURE, *REVIEW):
            dataset.pop(keyword, None)
        _refer_to(dataset, series)
        label = label or printable(str(dataset.get("StructureSetLabel") or "")) or PRODUCT
    _renew(dataset, label)
    dataset.SeriesDescription = PRODUCT  # which tells the copy from the original
    return dataset


def _rewritten(dataset: Dataset) -> Dataset:
    """The same values with decimal points, and no longer bound to the byte order of their file."""
    copy = Dataset()
    for tag in dataset.keys():  # noqa: SIM118 (iterating would parse each value)
        stored = dataset.get_item(tag).value
        if isinstance(stored, bytes) and dictionary_has_tag(tag) and dictionary_VR(tag) == "DS":
            copy.add_new(tag, "DS", stored.replace(b",", b".").decode().strip("\0 "))
        elif dataset[tag].VR == "SQ":
            copy.add_new(tag, "SQ", [_rewritten(child) for child in dataset[tag].value])
        else:
            copy.add(dataset[tag])
    return copy


def frame_of(series: CtSeries) -> str:
    return series.frame_of_reference or _stand_in(series, "FrameOfReferenceUID")


def _origin(series: CtSeries) -> dict[str, object]:
    uids = {keyword: _ct_uid(series, keyword) for keyword in ("StudyInstanceUID", "FrameOfReferenceUID")}
    return {**uids, "SeriesNumber": 1, "Manufacturer": PRODUCT, "OperatorsName": ""}


def _stand_in(series: CtSeries, keyword: str) -> str:
    return generate_uid(entropy_srcs=[keyword, *series.sop_uids])


def _ct_uid(series: CtSeries, keyword: str) -> str:
    """The CT's own UID. For one that an anonymiser blanked, a stand-in that is the same on every run."""
    if not (uid := code(series.header, keyword)):
        log.warning("The CT has no %s, so one is made up. A planning system may not link the two.", keyword)
    return uid or _stand_in(series, keyword)


def _copied(ct: Dataset, keyword: str, form: str) -> str:
    kind = dictionary_VR(keyword)
    if kind in SEPARATORS:
        text = re.sub(SEPARATORS[kind], "", code(ct, keyword))
    else:
        value = ct.get(keyword) or ""
        text = printable(str(value[0] if isinstance(value, MultiValue) else value))
    text = text.upper() if kind == "CS" else text
    return text if re.fullmatch(form, text, re.ASCII) else ""


def _require_same_scan(file: Path, series: CtSeries) -> None:
    theirs, ours = read_header(file), series.headers[0]
    if theirs is None or theirs.kind != "RTSTRUCT":
        raise InputError(f"{file} is not a structure set. Give an RTSTRUCT to add to.")
    if theirs.patient_id != ours.patient_id:
        differs = "patient ID"
    elif theirs.frames and frame_of(series) not in theirs.frames:
        differs = "frame of reference"
    elif theirs.references.isdisjoint(series.sop_uids) and series.uid and series.uid not in theirs.series:
        differs = "series" if theirs.series or not theirs.frames else ""
    else:
        differs = ""
    if differs:
        raise InputError(
            f"{file} belongs to another scan: its {differs} is not that of {series.files[0]}. "
            "Give a structure set of this CT, or write a new one."
        )


def _refer_to(dataset: Dataset, series: CtSeries) -> None:
    """List every image of the CT under its frame of reference, which comes first. Other frames stay."""
    images = {reference.ReferencedSOPInstanceUID: reference for reference in slice_references(series)}
    for reference in images.values():
        reference.pop("ReferencedFrameNumber", None)  # without it, every frame is meant
    scan = item(SeriesInstanceUID=_ct_uid(series, "SeriesInstanceUID"), ContourImageSequence=list(images.values()))
    study = item(
        ReferencedSOPClassUID=STUDY_CLASS,
        ReferencedSOPInstanceUID=code(series.header, "StudyInstanceUID") or _stand_in(series, "StudyInstanceUID"),
        RTReferencedSeriesSequence=[scan],
    )
    frames = items(dataset, "ReferencedFrameOfReferenceSequence")
    others = [frame for frame in frames if code(frame, "FrameOfReferenceUID") != frame_of(series)]
    ours = item(FrameOfReferenceUID=frame_of(series), RTReferencedStudySequence=[study])
    dataset.ReferencedFrameOfReferenceSequence = [ours, *others]


def _renew(dataset: Dataset, label: str) -> None:
    """Make it a new object in a series of its own."""
    now = datetime.now()
    dataset.update(
        item(
            SOPClassUID=RTStructureSetStorage,
            SOPInstanceUID=generate_uid(None),
            SeriesInstanceUID=generate_uid(None),
            Modality="RTSTRUCT",
            SeriesDescription=label[:64].strip(),
            StructureSetLabel=label[:MAX_NAME].strip(),
            ApprovalStatus=code(dataset, "ApprovalStatus").upper() or "UNAPPROVED",
            **{f"{event}Date": f"{now:%Y%m%d}" for event in ("InstanceCreation", "Series", "StructureSet")},
            **{f"{event}Time": f"{now:%H%M%S}" for event in ("InstanceCreation", "Series", "StructureSet")},
        )
    )
    dataset.preamble = None
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
