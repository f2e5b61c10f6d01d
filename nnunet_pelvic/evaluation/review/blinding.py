"""Taking from contours what shows who drew them, and leaving what is to be rated.

A model's contours run on past an open end, skip no slices, and are smoother or more stepped than a person's. So all
sets of a structure end on one slice, and skipped slices are filled. Each set then keeps its own shape, but wears a
random mixture of all the sets' fine texture. Smoothing alone would not do: the rougher set would stay the rougher.
"""

import random
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache
from itertools import pairwise
from math import inf

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_pelvic.evaluation.naming import meaning
from nnunet_pelvic.evaluation.review.key import REFERENCE
from nnunet_pelvic.geometry.grid import Box, Triple
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.loading import built_in_protocols, load_protocol

SKIPPED_MM = 15  # a longer gap in a model's contour is a fault, and stays to be rated
TEXTURE_MM = 6.0  # the Gaussian that parts a contour's shape from its texture
PIXEL_CORNERS = 0.7  # the Gaussian, in pixels, that takes them off
MOST_MOVED_MM = 2.0  # observers ignore deviations under 5 mm
MOST_MOVED_SHARE = 0.4  # of a thin structure's radius
REACH_MM = 10.0  # of the distances
WITHIN_A_SLICE = np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0)))

Distances = NDArray[np.float32]  # the distance in mm to the slice's outline, positive inside


@cache
def usual_open_ends() -> dict[str, set[str]]:
    """Where the built-in protocols leave each organ open, by its meaning, for contours that no protocol speaks of."""
    ends: dict[str, set[str]] = defaultdict(set)
    for name in built_in_protocols():
        for spec in load_protocol(name).structures:
            ends[meaning(spec.name)].update(spec.open_ends)
    return dict(ends)


def disguised(
    masks: Mapping[str, Mask], open_ends: Collection[str], lot: random.Random
) -> tuple[dict[str, Distances], Box]:
    """Each set's form of one structure, as fields on a shared box. No mask may be empty."""
    whole = Mask.union(list(masks.values()))
    spacing = whole.grid.spacing
    box = whole.padded_box((0, REACH_MM, REACH_MM))
    contoured = np.asarray(whole.within(box).any(axis=(1, 2)))
    filled = {}
    for model, mask in masks.items():
        longest = inf if model == REFERENCE else SKIPPED_MM / spacing[0]
        filled[model] = _without_gaps(mask.within(box), spacing, contoured, longest)
    depths = {model: _depths(voxels, spacing) for model, voxels in _with_shared_ends(filled, open_ends).items()}
    shapes = {model: _shape(depth, spacing) for model, depth in depths.items()}
    textures = [depths[model] - shapes[model] for model in masks]

    fields = {}
    for model in masks:
        weights = [lot.expovariate(1) for _ in textures]
        mixture = sum(weight * texture for weight, texture in zip(weights, textures, strict=True)) / sum(weights)
        fields[model] = _held_near(shapes[model] + mixture, depths[model])
    return fields, box


def _without_gaps(voxels: NDArray, spacing: Triple, contoured: NDArray, longest: float) -> NDArray:
    """With shapes interpolated on up to `longest` empty slices in a row, where some set is `contoured`."""
    for below, above in pairwise(np.flatnonzero(voxels.any(axis=(1, 2)))):
        if not 1 < above - below <= longest + 1:
            continue
        lower, upper = _depths(voxels[[below, above]], spacing)
        for k in range(below + 1, above):
            share = (k - below) / (above - below)
            between = (1 - share) * lower + share * upper > 0
            nearest = voxels[below if share < 0.5 else above]
            voxels[k] = (between if between.any() else nearest) & contoured[k]
    return voxels


def _with_shared_ends(sets: Mapping[str, NDArray], open_ends: Collection[str]) -> dict[str, NDArray]:
    """Cut at the shortest set's open end, unless that would leave nothing of one."""
    used = [np.flatnonzero(voxels.any(axis=(1, 2))) for voxels in sets.values()]
    first = max(slices[0] for slices in used) if "inferior" in open_ends else 0
    last = min(slices[-1] for slices in used) if "superior" in open_ends else inf
    cut = {}
    for model, voxels in sets.items():
        slices = np.arange(len(voxels))
        cut[model] = voxels & ((slices >= first) & (slices <= last))[:, None, None]
    return cut if all(voxels.any() for voxels in cut.values()) else dict(sets)


def _depths(voxels: NDArray, spacing: Triple) -> Distances:
    pixel = spacing[1:]
    depths = np.full(voxels.shape, -REACH_MM, np.float32)
    for k in np.flatnonzero(voxels.any(axis=(1, 2))):
        inside = ndimage.distance_transform_edt(voxels[k], pixel) - min(pixel) / 2
        outside = ndimage.distance_transform_edt(~voxels[k], pixel) - min(pixel) / 2
        depths[k] = np.where(voxels[k], inside, -outside).clip(-REACH_MM, REACH_MM)
    return depths


def _shape(depths: Distances, spacing: Triple) -> Distances:
    """Blurred within the structure's own slices, so that it ends where it did."""
    used = np.flatnonzero((depths > 0).any(axis=(1, 2)))
    own = slice(used[0], used[-1] + 1)
    shape = depths.copy()
    shape[own] = ndimage.gaussian_filter(depths[own], TEXTURE_MM / np.array(spacing), mode="mirror", truncate=3)
    return shape


def _held_near(field: Distances, depths: Distances) -> Distances:
    """With no outline far from where it was drawn, and no piece lost."""
    radii = depths.max(axis=(1, 2), keepdims=True)
    allowed = np.clip(MOST_MOVED_SHARE * radii, 0, MOST_MOVED_MM)
    held = ndimage.gaussian_filter(field.clip(depths - allowed, depths + allowed), (0, PIXEL_CORNERS, PIXEL_CORNERS))
    pieces, _ = ndimage.label(depths > 0, WITHIN_A_SLICE)
    lost = (depths > 0) & ~np.isin(pieces, np.unique(pieces[held > 0]))
    return np.where(lost, depths, held)
