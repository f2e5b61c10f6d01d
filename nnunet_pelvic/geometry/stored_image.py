"""What an image file's header says, whatever its format, and the voxels that it points to."""

import bz2
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import NDArray

BLOCK_BYTES = 2**18  # stays in the processor's cache; with 4 MB, a mask takes twice as long
MAX_SKIP_BYTES = 2**26
MAX_DEFLATE_RATIO = 1032  # what the format can reach

Encoding = Literal["raw", "gzip", "zlib", "bzip2", "text"]


@dataclass(frozen=True, eq=False)
class StoredImage:
    """A header.

    Attributes:
        sizes: Of the file's axes, the fastest first.
        spatial: Which three of those run through space.
        affine: From indices along these three to DICOM patient coordinates in mm, 3 x 4.
        data_file: Holds the voxels from byte `start` on; once decoded, after `skip` more. A `skip` of -1 means that
            they are the last bytes of the file.
        texts: Free texts, by their keys.
    """

    sizes: tuple[int, ...]
    spatial: tuple[int, ...]
    affine: NDArray[np.float64]
    dtype: np.dtype
    data_file: Path
    encoding: Encoding
    start: int = 0
    skip: int = 0
    slope: float = 1.0
    intercept: float = 0.0
    texts: Mapping[str, str] = field(default_factory=dict)

    @property
    def layers(self) -> int:
        """How many values each voxel has."""
        return math.prod(size for axis, size in enumerate(self.sizes) if axis not in self.spatial)

    def read(self) -> NDArray:
        """The values as ``(layers, slices, rows, columns)``. Raises `ValueError` unless all of them are there."""
        values = self._flat()
        if not values.dtype.isnative:
            values = values.byteswap(inplace=True).view(values.dtype.newbyteorder())
        in_space = [len(self.sizes) - 1 - axis for axis in reversed(self.spatial)]
        array = np.moveaxis(self._scaled(values).reshape(self.sizes[::-1]), in_space, (-3, -2, -1))
        return array.reshape(self.layers, *array.shape[-3:])

    def _flat(self) -> NDArray:
        count = math.prod(self.sizes)
        wanted = count * self.dtype.itemsize
        with self.data_file.open("rb") as file:
            stored = os.fstat(file.fileno()).st_size - self.start
            most = {"raw": stored, "gzip": stored * MAX_DEFLATE_RATIO, "zlib": stored * MAX_DEFLATE_RATIO}
            if wanted > most.get(self.encoding, wanted):
                raise ValueError("it is cut short")
            file.seek(self.start)
            if self.encoding == "text":
                values = np.array(file.read().replace(b",", b" ").split(), float).astype(self.dtype)
                if values.size != count:
                    raise ValueError(f"it holds {values.size} values, and its header promises {count}")
                return values
            skip = stored - wanted if self.skip == -1 and self.encoding == "raw" else self.skip
            return _gather(_decoded(file, self.encoding), skip, wanted).view(self.dtype)

    def _scaled(self, values: NDArray) -> NDArray:
        if self.slope == 1 and self.intercept == 0:
            return values
        if self.slope == 1 and self.intercept.is_integer() and values.dtype.kind in "iu":
            ends = [self.intercept, int(values.min()) + self.intercept, int(values.max()) + self.intercept]
            if max(map(abs, ends)) < 2**15:
                values = values.astype(np.int16, copy=False)
                values += np.int16(self.intercept)  # what the cast wrapped around, this wraps back
                return values
        scaled = np.empty(values.shape, np.float32)
        for at in range(0, len(values), BLOCK_BYTES):
            scaled[at : at + BLOCK_BYTES] = values[at : at + BLOCK_BYTES].astype(float) * self.slope + self.intercept
        return scaled


def _decoded(file: BinaryIO, encoding: Encoding) -> Iterator[bytes]:
    if encoding != "zlib":
        stream: Any = file if encoding == "raw" else igzip.open(file) if encoding == "gzip" else bz2.open(file)  # noqa: SIM115
        yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
        return
    inflater = isal_zlib.decompressobj(isal_zlib.MAX_WBITS | 32)  # with either wrapper
    while not inflater.eof:
        packed = inflater.unconsumed_tail or file.read(BLOCK_BYTES // 16)
        block = inflater.decompress(packed, BLOCK_BYTES)
        if not packed and not block:
            raise ValueError("it is cut short")
        yield block


def _gather(blocks: Iterator[bytes], skip: int, wanted: int) -> NDArray[np.uint8]:
    """Read to the end, where the checksum is."""
    if not 0 <= skip <= MAX_SKIP_BYTES:
        raise ValueError(f"its voxels are said to start at byte {skip}")
    result = np.empty(wanted, np.uint8)
    at = -skip
    for block in blocks:
        used = np.frombuffer(block, np.uint8)[max(-at, 0) : max(wanted - at, 0)]
        result[max(at, 0) :][: used.size] = used
        at += len(block)
        if at >= 2 * wanted:
            raise ValueError("it holds more voxels than its header says")
    if at < wanted:
        raise ValueError("it is cut short")
    return result
