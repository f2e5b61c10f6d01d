"""What the queue keeps of an object that has arrived. What it is, and its pixels, are for `dicom` to say."""

import hashlib
from dataclasses import replace

import numpy as np
from pydicom import Dataset

from nnunet_pelvic.dicom.authorship import authorship
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.elements import code, number, numbers
from nnunet_pelvic.dicom.images import stored_frames
from nnunet_pelvic.dicom.index import CT_CLASSES, Header, kind_of
from nnunet_pelvic.service.completeness import Slice
from nnunet_pelvic.service.disk import digest

NO_SLICE = "no slice"  # in the place of its content, which no result depends on
_PLACEMENT = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")


def is_image(dataset: Dataset) -> bool:
    """Whether it counts among the images of a CT series, as its localisers and screen captures do."""
    kind = kind_of(dataset)
    return kind == "CT" or (kind in ("LOCALIZER", "PICTURE") and code(dataset, "SOPClassUID") in CT_CLASSES)


def may_hold_a_target(dataset: Dataset) -> bool:
    """Whether it is a structure set, and not one of this program's that has come round again."""
    return kind_of(dataset) == "RTSTRUCT" and not all(roi.ours for roi in authorship(dataset))


def frame_name(header: Header) -> str:
    """A name that a CT and its structure sets share."""
    return digest(header.patient_id, header.frames[:1])


def identify(dataset: Dataset) -> Slice:
    """A slice of which only the names are known."""
    if not dataset.SeriesInstanceUID or not dataset.SOPInstanceUID:
        raise ValueError("a UID is empty")
    series = digest(dataset.get("PatientID"), dataset.get("StudyInstanceUID"), dataset.SeriesInstanceUID)
    return Slice(series, digest(dataset.SOPInstanceUID))


def measure(image: Slice, header: Header, dataset: Dataset, max_bytes: float) -> Slice:
    """`image` with its place in the series, and a digest that does not depend on how its pixels were encoded."""
    instance = _optional(dataset, "InstanceNumber")
    image = replace(image, number=None if instance is None else int(instance), announced=_announced(dataset))
    if header.kind in ("LOCALIZER", "PICTURE"):
        return replace(image, content=NO_SLICE)
    if header.damage:
        raise ValueError(header.damage)
    storage = header.images[0].storage
    if 2 * storage.frames * storage.shape[0] * storage.shape[1] > max_bytes:
        raise ValueError("too large")
    pixels = hashlib.sha256()
    for frame in stored_frames(header.file, storage):
        pixels.update(frame.astype("<i4").tobytes())
    scale = [_optional(dataset, keyword) for keyword in ("RescaleSlope", "RescaleIntercept")]
    placement = [numbers(dataset, keyword).round(3).tolist() for keyword in _PLACEMENT]
    return replace(
        image,
        content=digest(pixels.hexdigest(), scale, placement, dataset.get("FrameOfReferenceUID")),
        position=_position(header),
        thickness=_optional(dataset, "SliceThickness"),
        frames=storage.frames,
    )


def _optional(dataset: Dataset, keyword: str) -> float | None:
    """A number that may be absent; one that is malformed counts as absent."""
    try:
        value = number(dataset, keyword)
    except ValueError:
        return None
    return value if value is not None and abs(value) < 2**31 else None


def _announced(dataset: Dataset) -> int:
    if "ConcatenationUID" in dataset:
        return int(dataset.get("InConcatenationTotalNumber") or 2)
    if "PerFrameFunctionalGroupsSequence" in dataset:  # its counts are of frames, not of objects
        return 1
    counts = [_optional(dataset, keyword) or 0 for keyword in ("ImagesInAcquisition", "NumberOfSeriesRelatedInstances")]
    return int(max(counts))


def _position(header: Header) -> float | None:
    """Of its first axial slice, along the normal."""
    axial = CtSeries([header]).images
    if not axial:
        return None
    normal = np.cross(axial[0].orientation[:3], axial[0].orientation[3:])
    return round(float(normal @ axial[0].position), 3)
