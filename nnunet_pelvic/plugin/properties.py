"""The grid and the body outline, carried through any preprocessor in nnU-Net's case properties."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from nnunet_pelvic.geometry.grid import Grid, box_between
from nnunet_pelvic.geometry.volume import Mask


def describe_image(body: Mask) -> dict[str, Any]:
    """The properties of the CT that this body outline belongs to, as plain values."""
    bits = zlib.compress(np.packbits(body.voxels).tobytes(), 1)
    outline = {"start": body.start, "shape": body.voxels.shape, "bits": bits}
    return {"spacing": list(body.grid.spacing), "grid": asdict(body.grid), "body": outline}


def body_of(properties: Mapping[str, Any]) -> Mask:
    """The body outline, on the CT's grid."""
    outline = properties["body"]
    bits = np.unpackbits(np.frombuffer(zlib.decompress(outline["bits"]), np.uint8), count=math.prod(outline["shape"]))
    return Mask(bits.reshape(outline["shape"]).view(bool), Grid(**properties["grid"]), outline["start"])


def preprocessed_grid(grid: Grid, properties: Mapping[str, Any], shape: Sequence[int], backward: Sequence[int]) -> Grid:
    """Where a preprocessed array of `shape` lies, once transposed `backward` to the axes of the CT's `grid`."""
    start, stop = np.take(properties["bbox_used_for_cropping"], backward, axis=0).T
    return grid.crop(box_between(start, stop)).with_shape(np.take(shape, backward))
