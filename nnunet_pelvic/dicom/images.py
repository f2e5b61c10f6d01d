"""Single CT images: where each lies, and its pixels in HU."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydicom import Dataset, uid

from nnunet_pelvic.dicom.elements import (
    Elements,
    Unreadable,
    code,
    exactly,
    file_meta,
    items,
    number,
    open_dicom,
    optional_number,
    pixel_element,
    raw,
    reading,
)
from nnunet_pelvic.dicom.pixels import decode, require_size
from nnunet_pelvic.dicom.plain import NATIVE, UNDEFINED_LENGTH
from nnunet_pelvic.geometry.grid import DIRECTION_TOLERANCE
from nnunet_pelvic.geometry.volume import AIR_HU

MAX_SLICES = 5000
LOWEST_HU = -1024
ROUNDED_COSINES = 0.01  # how far the length of a direction may be from 1
# Rescale Types that are not HU. "US", unspecified, is not among them, since many writers put it on plain CT.
NOT_HU = re.compile(r"EDW?|OD|PCT|SPR|RHO|.*(MGML|G/|/ML|/CM|%|Z.?EFF|EFF.?Z|DENSITY).*")
MAPS = {
    "MAT_SPECIFIC": "amounts of one material",
    "MAT_FRACTIONAL": "shares of one material",
    "MAT_VALUE_BASED": "material classes",
    "EFF_ATOMIC_NUM": "effective atomic numbers",
    "ELECTRON_DENSITY": "electron densities",
}
FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "CTImageFrameTypeSequence",
)
# What may tell the passes of one series apart, in a file and in a frame.
ACQUISITION = ("AcquisitionNumber", "TemporalPositionIdentifier", "AcquisitionTime", "SliceThickness")
FRAME_ACQUISITION = ("FrameAcquisitionNumber", "TemporalPositionIndex", "StackID", "SliceThickness")


@dataclass(frozen=True, slots=True)
class Storage:
    """How a file holds its pixels.

    Attributes:
        offset: Where plain little-endian pixels start in the file; None if they need decoding.
        unused_below: How many bits High Bit says lie below the stored ones.
        padding: The lowest and highest stored value that means "outside the reconstructed circle".
    """

    shape: tuple[int, int]
    frames: int
    dtype: str
    bits: int
    unused_below: int
    offset: int | None
    padding: tuple[int, int] | None


@dataclass(frozen=True, slots=True)
class Image:
    """One slice: a file, or a frame (from 0) of a multi-frame file.

    Attributes:
        unit: What its values are; empty for HU.
        acquisition: The values of `ACQUISITION`.
    """

    file: Path
    sop_uid: str
    frame: int | None
    number: float | None
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    thickness: float | None
    acquisition: tuple[str, ...]
    slope: float
    intercept: float
    unit: str
    storage: Storage


def images_of(file: Path, dataset: Elements, file_size: int) -> tuple[Image, ...]:
    """The slices of a CT file that was parsed with its pixels deferred. Raises ValueError if it is incomplete."""
    storage = _storage(dataset, file_size)
    sop_uid = code(dataset, "SOPInstanceUID") or code(file_meta(dataset), "MediaStorageSOPInstanceUID")
    if storage.frames > MAX_SLICES:
        raise Unreadable(f"its {storage.frames:,} frames are past the limit of {MAX_SLICES:,} slices", "Export a part")
    frames = items(dataset, "PerFrameFunctionalGroupsSequence")
    if max(len(frames), 1) != storage.frames:
        raise ValueError(f"it has {storage.frames} frames, but positions for {len(frames)}")
    if not frames:
        return (_image(file, sop_uid, None, dataset, storage),)
    assert isinstance(dataset, Dataset), "a file with frames is parsed by pydicom"
    return _frame_images(file, sop_uid, dataset, storage)


def _frame_images(file: Path, sop_uid: str, dataset: Dataset, storage: Storage) -> tuple[Image, ...]:
    shared = items(dataset, "SharedFunctionalGroupsSequence")
    keywords = ("ImageType", "RescaleSlope", "RescaleIntercept", "RescaleType")
    whole_file = {
        dataset.get_item(keyword).tag: dataset.get_item(keyword) for keyword in keywords if keyword in dataset
    }
    images = []
    for index, frame in enumerate(items(dataset, "PerFrameFunctionalGroupsSequence")):
        flat = Dataset(dict(whole_file))
        for groups in (*shared, frame):
            for item in (item for keyword in FUNCTIONAL_GROUPS for item in items(groups, keyword)):
                flat.update(dict(item.items()))
            if "RealWorldValueMappingSequence" in groups:
                flat.RealWorldValueMappingSequence = groups.RealWorldValueMappingSequence
        images.append(_image(file, sop_uid, index, flat, storage))
    return tuple(images)


def _image(file: Path, sop_uid: str, frame: int | None, dataset: Elements, storage: Storage) -> Image:
    position = exactly(dataset, "ImagePositionPatient", 3)
    orientation = exactly(dataset, "ImageOrientationPatient", 6)
    spacing = exactly(dataset, "PixelSpacing", 2)
    slope = number(dataset, "RescaleSlope")
    intercept = number(dataset, "RescaleIntercept")
    if min(spacing) <= 0 or slope == 0:
        raise ValueError("its pixel spacing or rescale slope is zero")
    if intercept is None and "ModalityLUTSequence" in dataset:
        raise Unreadable("its values are given by a Modality LUT, and not in HU", "Export the original CT")
    if intercept is None and storage.dtype.startswith("<u"):
        raise Unreadable("it has no RescaleIntercept, so its HU are unknown", "Export the original CT")
    return Image(
        file=file,
        sop_uid=sop_uid,
        frame=frame,
        number=optional_number(dataset, "InstanceNumber"),
        position=position,
        orientation=orientation,
        spacing=spacing,
        thickness=optional_number(dataset, "SliceThickness"),
        acquisition=tuple(code(dataset, keyword) for keyword in (ACQUISITION if frame is None else FRAME_ACQUISITION)),
        slope=slope or 1.0,
        intercept=intercept or 0.0,
        unit=_unit(dataset),
        storage=storage,
    )


def _unit(dataset: Elements) -> str:
    """What an image says that its values are, if that is not HU."""
    rescale_type = code(dataset, "RescaleType")
    if NOT_HU.fullmatch(rescale_type.upper()):
        return rescale_type
    for term in (code(dataset, "FrameType") or code(dataset, "ImageType")).split("\\"):
        if term in MAPS:
            return MAPS[term]
    mappings = items(dataset, "RealWorldValueMappingSequence", "MeasurementUnitsCodeSequence")
    units = [code(item, "CodeValue") for item in mappings]
    if not units or "[hnsf'U]" in units or rescale_type == "HU":
        return ""
    return units[0]


def directions(orientation: ArrayLike, shape: tuple[int, int]) -> NDArray[np.float64]:
    """Unit vectors along a row and along a column. Rounded ones are squared, if that moves nothing by over a pixel."""
    stated = np.reshape(orientation, (2, 3))
    products = stated @ stated.T
    if np.allclose(products, np.eye(2), rtol=0, atol=DIRECTION_TOLERANCE):
        return stated
    unit_length = np.allclose(np.sqrt(products.diagonal()), 1, rtol=0, atol=ROUNDED_COSINES)
    shift_pixels = abs(products[0, 1]) / 2 * max(shape)
    if not unit_length or shift_pixels > 1 or abs(products[0, 1]) > ROUNDED_COSINES:
        raise ValueError("its rows and columns are not perpendicular unit vectors")
    left, _, right = np.linalg.svd(stated, full_matrices=False)
    return left @ right


def _storage(dataset: Elements, file_size: int) -> Storage:
    pixels = pixel_element(dataset)
    if pixels is None:
        raise ValueError("its pixel data are missing or incomplete")

    def integer(keyword: str, signed: bool = False) -> int:
        return int.from_bytes(raw(dataset, keyword), "little" if pixels.is_little_endian else "big", signed=signed)

    rows, columns = integer("Rows"), integer("Columns")
    allocated = integer("BitsAllocated")
    bits = integer("BitsStored") or allocated
    signed = integer("PixelRepresentation") == 1
    frames = int(number(dataset, "NumberOfFrames") or 1)
    if not rows * columns or allocated not in (8, 16, 32) or bits > allocated or integer("SamplesPerPixel") > 1:
        raise ValueError("it does not describe a grey-scale image")
    syntax = code(file_meta(dataset), "TransferSyntaxUID") or NATIVE[0]
    offset = None
    if pixels.length != UNDEFINED_LENGTH and syntax != uid.DeflatedExplicitVRLittleEndian:
        held = min(pixels.length, file_size - pixels.value_tell)
        require_size(held, frames, rows, columns, allocated // 8)
        if syntax in NATIVE and pixels.is_little_endian:
            offset = pixels.value_tell
    unused_below = max(0, min(integer("HighBit") + 1, allocated) - bits)
    limits = [integer(key, signed) for key in ("PixelPaddingValue", "PixelPaddingRangeLimit") if raw(dataset, key)]
    padding = (min(limits), max(limits)) if limits else None
    dtype = f"<{'i' if signed else 'u'}{allocated // 8}"
    return Storage((rows, columns), frames, dtype, bits, unused_below, offset, padding)


def stored_frames(file: Path, storage: Storage, frames: list[int] | None = None) -> Iterator[NDArray]:
    """These frames (from 0) of a file, or all of them, as stored and one at a time.

    Plain pixels are read straight from the file: pydicom would parse the header again, and take 20 times as long.
    """
    frames = list(range(storage.frames)) if frames is None else frames
    with reading(file):
        if storage.offset is None:
            yield from decode(open_dicom(file), frames)
            return
        with file.open("rb") as stream:
            for index in frames:
                frame = np.empty(storage.shape, storage.dtype)
                stream.seek(storage.offset + index * frame.nbytes)
                if stream.readinto(frame.data) != frame.nbytes:
                    raise ValueError("its pixel data end early")
                yield frame


def _stored_bits(stored: NDArray, storage: Storage) -> NDArray:
    """Without the other bits, which may hold an overlay or lack the sign."""
    spare = 8 * stored.itemsize - storage.bits
    if not spare:
        return stored
    if storage.offset is None and (stored >> storage.bits).any():
        return stored  # pydicom has given them their sign, or the compressed stream is deeper than the header says
    if storage.unused_below and not (stored & (2**storage.unused_below - 1)).any():  # else High Bit is mistaken
        stored = stored >> storage.unused_below
    return (stored << spare) >> spare


def to_hu(stored: NDArray, image: Image) -> NDArray:
    """A frame in HU with its padding as air: int16 if that is exact, else float32."""
    storage = image.storage
    values = _stored_bits(stored, storage)
    whole_numbers = image.slope == 1 and image.intercept.is_integer()
    low = min(int(values.min()), 0) + image.intercept
    high = max(int(values.max()), 0) + image.intercept
    if whole_numbers and low >= -(2**15) and high < 2**15:
        hu = values.astype(np.int16, copy=False) + np.array(int(image.intercept)).astype(np.int16)
    else:
        hu = (values * image.slope + image.intercept).astype(np.float32)
    if storage.padding:
        lowest, highest = storage.padding
        padded = (stored >= lowest) & (stored <= highest)
        if values is not stored:
            padded |= (values >= lowest) & (values <= highest)
        if (padded & (hu > AIR_HU)).any():  # tissue or metal may have the same value, but not out to the image's edge
            padded = np.logical_and.accumulate(padded, 1) | np.logical_and.accumulate(padded[:, ::-1], 1)[:, ::-1]
        hu[padded & ((hu < LOWEST_HU) | (hu > AIR_HU))] = AIR_HU
    if hu.dtype == np.int16:
        return hu
    whole = hu.clip(-(2**15), 2**15 - 1).astype(np.int16)
    return whole if np.array_equal(whole, hu) else hu
