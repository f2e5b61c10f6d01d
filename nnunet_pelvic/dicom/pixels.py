"""Pixel data as stored values. pydicom decodes them, with imagecodecs as its plugin for JPEG and its relatives."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from nnunet_pelvic.dicom.elements import Unreadable, number

CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
}
SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *CODECS)
END_OF_IMAGE = b"\xff\xd9"
FEWEST_LEVELS = 16  # an image with fewer cannot show which of two readings is the smooth one


def decode(dataset: Dataset, frames: list[int] | None = None) -> Iterator[NDArray]:
    """These frames (from 0) of a grey-scale image, or all of them, one at a time."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax not in SYNTAXES:
        raise Unreadable(f"it is compressed as {syntax.name!r}", "Export it uncompressed")
    dataset.setdefault("SamplesPerPixel", 1)
    dataset.setdefault("BitsStored", dataset.BitsAllocated)
    dataset.setdefault("PixelRepresentation", 0)
    dataset.PhotometricInterpretation = "MONOCHROME2"  # it says only how the values are displayed
    if not syntax.is_encapsulated:
        count = int(number(dataset, "NumberOfFrames") or 1)
        require_size(len(dataset.PixelData), count, dataset.Rows, dataset.Columns, dataset.BitsAllocated // 8)
    if syntax == uid.ExplicitVRBigEndian and dataset.BitsAllocated == 32:
        dataset.PixelData = _high_word_first(dataset.PixelData, signed=dataset.PixelRepresentation == 1)
    by_header = syntax not in uid.JPEG2000TransferSyntaxes  # whose streams have the last word on their depth
    decoded = _decoder(syntax).iter_array(
        dataset, indices=frames, allow_excess_frames=False, correct_unused_bits=by_header
    )
    for frame, _ in decoded:
        yield frame.astype(frame.dtype.newbyteorder("="), copy=False)


def require_size(held: int, frames: int, rows: int, columns: int, itemsize: int) -> None:
    """Bytes to spare are padding, unless there are as many as further columns or another frame would take."""
    needed = frames * rows * columns * itemsize
    spare = held - needed
    more_columns = spare > 1 and spare % (frames * rows * itemsize) == 0
    if spare < 0 or more_columns or spare >= needed / frames:
        raise ValueError(f"it holds {held:,} bytes of pixels, not {needed:,}")


@cache
def _decoder(syntax: uid.UID) -> Decoder:
    """One of our own where a plugin is needed, so that the result does not depend on what else is installed."""
    if syntax not in CODECS:
        return get_decoder(syntax)
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder


def is_available(syntax: str) -> bool:
    """pydicom asks this of every plugin."""
    return syntax in CODECS


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytes:
    """The plugin."""
    import imagecodecs

    if END_OF_IMAGE not in stream.rstrip(b"\0")[-16:]:  # the codecs would make up the rest
        raise ValueError("a compressed image has no end marker")
    frame = getattr(imagecodecs, CODECS[runner.transfer_syntax])(stream)
    if frame.shape != (runner.rows, runner.columns) or frame.itemsize > runner.pixel_dtype.itemsize:
        raise ValueError("a compressed image does not have the size that its header declares")
    return frame.astype(runner.pixel_dtype).tobytes()


def _high_word_first(data: bytes, *, signed: bool) -> bytes:
    """32-bit big endian pixels as pydicom expects them.

    DCMTK follows the standard and writes the low 16 bits first; others write the high ones. Nothing in a file says
    which, but the wrong reading turns a smooth image into noise.
    """
    swapped = np.frombuffer(data, ">u2").reshape(-1, 2)[:, ::-1].tobytes()
    readings = [np.frombuffer(content, ">i4" if signed else ">u4").astype(np.float32) for content in (data, swapped)]
    for content, values in zip((data, swapped), readings, strict=True):
        if np.abs(values).max() < 2**16:
            return content
    as_stored, as_swapped = (np.abs(np.diff(values)).mean() for values in readings)
    clear = max(as_stored, as_swapped) > 2 * min(as_stored, as_swapped)
    if not clear or len(np.unique(readings[0])) < FEWEST_LEVELS:
        raise Unreadable(
            "its pixels are 32-bit big endian, whose two halves programs store in either order",
            "Export it as little endian",
        )
    return data if as_stored < as_swapped else swapped
