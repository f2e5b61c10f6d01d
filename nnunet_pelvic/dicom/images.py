"""Single CT images: where each lies, and its pixels in HU."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import generate_frames

from nnunet_pelvic.dicom.elements import UNDEFINED_LENGTH, code, items, number, numbers, raw, reading
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.volume import AIR_HU

MAX_SLICES = 5000
LOWEST_HU = -1024
PIXEL_DATA = 0x7FE00010
NATIVE = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
NOT_HU = ("ED", "EDW", "MGML", "OD", "PCT", "Z_EFF")  # "US" is absent, since many writers put it on plain CT
CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
}
FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
)


@dataclass(frozen=True, slots=True)
class Storage:
    """How a file holds its pixels.

    Attributes:
        offset: Where plain little-endian pixels start in the file; None if they need decoding.
        padding: The lowest and highest stored value that means "outside the reconstructed circle".
    """

    shape: tuple[int, int]
    frames: int
    dtype: str
    bits: int
    offset: int | None
    padding: tuple[int, int] | None


@dataclass(frozen=True, slots=True)
class Image:
    """One slice: a file, or a frame (from 0) of a multi-frame file. `unit` is empty for HU."""

    file: Path
    sop_uid: str
    frame: int | None
    number: float | None
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    slope: float
    intercept: float
    unit: str
    storage: Storage


def images_of(file: Path, dataset: Dataset, file_size: int) -> tuple[Image, ...]:
    """The slices of a CT file that was parsed with its pixels deferred. Raises ValueError if it is incomplete."""
    storage, meta = _storage(dataset, file_size), getattr(dataset, "file_meta", Dataset())
    sop_uid = code(dataset, "SOPInstanceUID") or code(meta, "MediaStorageSOPInstanceUID")
    if storage.frames > MAX_SLICES:
        raise ValueError(f"its {storage.frames:,} frames are past the limit of {MAX_SLICES:,} slices")
    frames = items(dataset, "PerFrameFunctionalGroupsSequence")
    if max(len(frames), 1) != storage.frames:
        raise ValueError(f"it has {storage.frames} frames, but positions for {len(frames)}")
    if not frames:
        return (_image(file, sop_uid, None, dataset, storage),)
    shared = items(dataset, "SharedFunctionalGroupsSequence")
    images = []
    for index, frame in enumerate(frames):
        flat = Dataset()
        for groups in (*shared, frame):
            for item in (item for keyword in FUNCTIONAL_GROUPS for item in items(groups, keyword)):
                flat.update(dict(item.items()))
            if "RealWorldValueMappingSequence" in groups:
                flat.RealWorldValueMappingSequence = groups.RealWorldValueMappingSequence
        images.append(_image(file, sop_uid, index, flat, storage))
    return tuple(images)


def _image(file: Path, sop_uid: str, frame: int | None, dataset: Dataset, storage: Storage) -> Image:
    position, orientation, spacing = (
        _exactly(dataset, keyword, count)
        for keyword, count in (("ImagePositionPatient", 3), ("ImageOrientationPatient", 6), ("PixelSpacing", 2))
    )
    slope, intercept = number(dataset, "RescaleSlope"), number(dataset, "RescaleIntercept")
    if min(spacing) <= 0 or slope == 0:
        raise ValueError("its pixel spacing or rescale slope is zero")
    if intercept is None and storage.dtype.startswith("<u"):
        raise ValueError("it has no RescaleIntercept, so its HU are unknown")
    units = [
        code(item, "CodeValue")
        for item in items(dataset, "RealWorldValueMappingSequence", "MeasurementUnitsCodeSequence")
    ]
    if (rescale_type := code(dataset, "RescaleType")) in NOT_HU:
        units = [rescale_type]
    unit = units[0] if units and "[hnsf'U]" not in units and rescale_type != "HU" else ""
    instance = number(dataset, "InstanceNumber")
    return Image(
        file, sop_uid, frame, instance, position, orientation, spacing, slope or 1.0, intercept or 0.0, unit, storage
    )


def _exactly(dataset: Dataset, keyword: str, count: int) -> tuple[float, ...]:
    values = numbers(dataset, keyword)
    if len(values) != count:
        raise ValueError(f"it has no complete {keyword}")
    return tuple(values.tolist())


def _storage(dataset: Dataset, file_size: int) -> Storage:
    pixels = dataset.get_item(PIXEL_DATA, keep_deferred=True)
    if not isinstance(pixels, RawDataElement):
        raise ValueError("its pixel data are missing or incomplete")

    def integer(keyword: str, signed: bool = False) -> int:
        return int.from_bytes(raw(dataset, keyword), "little" if pixels.is_little_endian else "big", signed=signed)

    shape, allocated = (integer("Rows"), integer("Columns")), integer("BitsAllocated")
    bits, signed = integer("BitsStored") or allocated, integer("PixelRepresentation") == 1
    frames = int(number(dataset, "NumberOfFrames") or 1)
    if not min(shape) or allocated not in (8, 16, 32) or bits > allocated or integer("SamplesPerPixel") > 1:
        raise ValueError("it does not describe a grey-scale image")
    syntax = dataset.file_meta.get("TransferSyntaxUID", NATIVE[0])  # type: ignore[attr-defined]
    offset = None
    if syntax in NATIVE and pixels.length != UNDEFINED_LENGTH:
        offset, needed = pixels.value_tell, frames * shape[0] * shape[1] * allocated // 8
        if pixels.length != needed + needed % 2 or offset + needed > file_size:
            raise ValueError(f"it holds {min(pixels.length, file_size - offset):,} bytes of pixels, not {needed:,}")
    limits = [integer(key, signed) for key in ("PixelPaddingValue", "PixelPaddingRangeLimit") if raw(dataset, key)]
    padding = (min(limits), max(limits)) if limits else None
    return Storage(shape, frames, f"<{'i' if signed else 'u'}{allocated // 8}", bits, offset, padding)


def stored_frames(file: Path, storage: Storage) -> list[NDArray]:
    """Every frame of a file, as stored."""
    with reading(file):
        if storage.offset is not None:
            count = storage.frames * storage.shape[0] * storage.shape[1]
            frames = list(np.fromfile(file, storage.dtype, count, offset=storage.offset).reshape(-1, *storage.shape))
        else:
            frames = [frame.astype(storage.dtype, copy=False) for frame in _decode(file, storage)]
        if [frame.shape for frame in frames] != [storage.shape] * storage.frames:
            raise ValueError("its pixel data do not have the size that it declares")
        return frames


def _decode(file: Path, storage: Storage) -> Iterator[NDArray]:
    dataset = dcmread(file, force=True)
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in CODECS:
        import imagecodecs

        for frame in generate_frames(dataset.PixelData, number_of_frames=storage.frames):
            if b"\xff\xd9" not in frame[-16:]:  # the decoders would make up the rest
                raise ValueError("a compressed image has no end marker")
            yield getattr(imagecodecs, CODECS[syntax])(frame)
    elif syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
        yield from dataset.pixel_array.reshape(-1, *storage.shape)
    else:
        raise InputError(f"{file} is compressed as {syntax.name!r}, which cannot be read. Export it uncompressed.")


def to_hu(stored: NDArray, image: Image) -> NDArray:
    """A frame in HU with its padding as air: int16 if that is exact, else float32."""
    storage = image.storage
    values = stored
    if spare := 8 * stored.itemsize - storage.bits:  # the upper bits may hold an overlay, or lack the sign
        values = (stored << spare) >> spare
    low, high = int(values.min()) + image.intercept, int(values.max()) + image.intercept
    if image.slope == 1 and image.intercept.is_integer() and -(2**15) <= min(low, image.intercept) <= high < 2**15:
        hu = values.astype(np.int16, copy=False) + np.array(int(image.intercept)).astype(np.int16)
    else:
        hu = (values * image.slope + image.intercept).astype(np.float32)
    if storage.padding:
        lowest, highest = storage.padding
        padded = (stored >= lowest) & (stored <= highest) | (values >= lowest) & (values <= highest)
        if (padded & (hu > AIR_HU)).any():  # tissue or metal may have the same value, but not out to the image's edge
            padded = np.logical_and.accumulate(padded, 1) | np.logical_and.accumulate(padded[:, ::-1], 1)[:, ::-1]
        hu[padded & ((hu < LOWEST_HU) | (hu > AIR_HU))] = AIR_HU
    if hu.dtype != np.int16 and np.array_equal(whole := hu.clip(-(2**15), 2**15 - 1).astype(np.int16), hu):
        return whole
    return hu
