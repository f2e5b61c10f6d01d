"""What training needs to know of the original CT, carried through any preprocessor in nnU-Net's case properties."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.grid import Grid, box_between
from nnunet_pelvic.geometry.metal import METAL_CC, largest_metal
from nnunet_pelvic.geometry.tissues import Tissues, tissues
from nnunet_pelvic.geometry.volume import Mask, Volume


def describe_image(ct: Volume) -> dict[str, Any]:
    """The CT's grid, body outline, metal and coarse tissues, as plain values."""
    body = body_mask(ct)
    bits = zlib.compress(np.packbits(body.voxels).tobytes(), 1)
    outline = {"start": body.start, "shape": body.voxels.shape, "bits": bits}
    cells = tissues(ct, body)
    values = np.array([cells.pattern.array, cells.inside.array], np.float16)
    metal = largest_metal(ct, METAL_CC, body)
    return {
        "spacing": list(ct.grid.spacing),
        "grid": asdict(ct.grid),
        "body": outline,
        "tissues": {"grid": asdict(cells.pattern.grid), "values": values.tobytes()},
        "metal_cc": metal.volume_cc if metal else 0.0,
    }


def tissues_of(properties: Mapping[str, Any]) -> Tissues:
    grid = Grid(**properties["tissues"]["grid"])
    pattern, inside = np.frombuffer(properties["tissues"]["values"], np.float16).reshape(2, *grid.shape)
    return Tissues(Volume(pattern.astype(np.float32), grid), Volume(inside.astype(np.float32), grid))


def body_of(properties: Mapping[str, Any]) -> Mask:
    """The body outline, on the CT's grid."""
    outline = properties["body"]
    bits = np.unpackbits(np.frombuffer(zlib.decompress(outline["bits"]), np.uint8), count=math.prod(outline["shape"]))
    return Mask(bits.reshape(outline["shape"]).view(bool), Grid(**properties["grid"]), outline["start"])


def preprocessed_grid(grid: Grid, properties: Mapping[str, Any], shape: Sequence[int], backward: Sequence[int]) -> Grid:
    """Where a preprocessed array of `shape` lies, once transposed `backward` to the axes of the CT's `grid`."""
    start, stop = np.take(properties["bbox_used_for_cropping"], backward, axis=0).T
    return grid.crop(box_between(start, stop)).with_shape(np.take(shape, backward))
