"""A shape as the bytes of a Contour Sequence.

pydicom builds and checks an object for every number, which would take ten times as long as all else. Implicit VR is
only tag, length and value, so this one sequence is encoded here.
"""

import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydicom.datadict import keyword_dict
from pydicom.tag import ItemTag

from nnunet_pelvic.geometry.contours import DECIMALS, Contours, locate
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.keyholes import join_holes
from nnunet_pelvic.geometry.trace import Ring, place, trace_mask
from nnunet_pelvic.geometry.volume import Mask


def rings_by_slice(shape: Contours | Mask, grid: Grid) -> dict[int, list[Ring]]:
    """Contours that lie on the slices keep their points. Anything else is outlined along the voxels that it fills."""
    if isinstance(shape, Contours):
        shape = Contours(tuple(polygon for polygon in shape.polygons if len(polygon) >= 3))
        nearest, on_slice, within = locate(shape.planes(grid)[0], grid)
        if not (on_slice[within].all() and np.diff(nearest[within]).all()):
            shape = shape.on(grid)
    contours = trace_mask(shape.on(grid)) if isinstance(shape, Mask) else shape
    if contours.empty:
        return {}
    planes, plane_of_polygon = contours.planes(grid)
    nearest, _, within = locate(planes, grid)
    indices = grid.to_index(np.concatenate(contours.polygons))[:, 1:]
    rings = defaultdict(list)
    for plane, ring in zip(plane_of_polygon, np.split(indices, _ends(contours.polygons)[:-1]), strict=True):
        if within[plane]:
            rings[int(nearest[plane])].append(ring)
    return dict(sorted(rings.items()))


def encode_contours(shape: Contours | Mask, grid: Grid, images: Sequence[bytes], *, keyholes: bool, xor: bool) -> bytes:
    """The items of a Contour Sequence. `images` holds, for each slice, the encoded item that refers to it."""
    slices: list[int] = []
    rings: list[Ring] = []
    has_holes = False
    for k, found in rings_by_slice(shape, grid).items():
        has_holes = has_holes or (xor and len(join_holes(found)) < len(found))
        rings += join_holes(found) if keyholes else found
        slices += [k] * (len(rings) - len(slices))
    if not rings:
        return b""
    texts = _decimal_strings(np.concatenate(place(slices, rings, grid).polygons).ravel())
    references = {k: _element(keyword_dict["ContourImageSequence"], _element(ItemTag, images[k])) for k in set(slices)}
    kind = _text("ContourGeometricType", "CLOSEDPLANAR_XOR" if has_holes else "CLOSED_PLANAR")  # all of an ROI, or none
    return b"".join(
        _element(
            ItemTag,
            references[k]
            + kind
            + _text("NumberOfContourPoints", str(len(ring)))
            + _text("ContourNumber", str(number))
            + _text("ContourData", "\\".join(texts[3 * (end - len(ring)) : 3 * end])),
        )
        for number, (k, ring, end) in enumerate(zip(slices, rings, _ends(rings), strict=True), 1)
    )


def _ends(arrays: Sequence[NDArray]) -> list[int]:
    return np.cumsum([len(array) for array in arrays]).tolist()


def _decimal_strings(values: NDArray[np.float64]) -> list[str]:
    """At most 16 characters each. Most values recur, so each is formatted once."""
    distinct, which = np.unique(values.round(DECIMALS) + 0.0, return_inverse=True)
    return np.array([f"{value:.10g}" for value in distinct.tolist()], dtype=object)[which].tolist()


def _element(tag: int, value: bytes) -> bytes:
    return struct.pack("<HHI", *divmod(tag, 0x10000), len(value)) + value


def _text(keyword: str, text: str) -> bytes:
    return _element(keyword_dict[keyword], text.encode("ascii") + b" " * (len(text) % 2))
