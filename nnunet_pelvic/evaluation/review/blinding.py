"""Taking from contours what shows who drew them, and leaving what is to be rated.

A model's contours run on past an open end, skip no slices, and are smoother or more stepped than a person's. So all
sets of a structure end on one slice, skipped slices are filled, and each set is smoothed to a roughness drawn by lot.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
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
IN_PLANE_MM = (1.0, 1.4, 2.0, 2.8, 4.0)  # the Gaussians to choose from
ACROSS_MM = (0.0, 1.2, 1.7, 2.4, 3.4)
LOT = (0.75, 1.0)  # of the smoothest set's roughness
MOST_MOVED_MM = 2.0  # observers ignore deviations under 5 mm
PROBE_MM = 3.0  # roughness is measured at this scale
MEASURED_SLICES = 16
MARGIN_MM = 3 * IN_PLANE_MM[-1]
CLEARLY = 0.05  # inside or outside, in a field that runs from about -0.5 to 0.5
WITHIN_A_SLICE = np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0)))

Field = NDArray[np.float32]  # positive inside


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
) -> tuple[dict[str, Field], Box]:
    """Each set's form of one structure, as fields on a shared box. No mask may be empty."""
    whole = Mask.union(list(masks.values()))
    box = whole.padded_box((0, MARGIN_MM, MARGIN_MM))
    spacing = whole.grid.spacing
    contoured = np.asarray(whole.within(box).any(axis=(1, 2)))
    filled = {}
    for model, mask in masks.items():
        longest = inf if model == REFERENCE else SKIPPED_MM / spacing[0]
        filled[model] = _without_gaps(mask.within(box), contoured, longest)
    ended = _with_shared_ends(filled, open_ends)

    samples = {model: _middle_slices(voxels) for model, voxels in ended.items()}
    in_plane = _drawn_by_lot(
        lambda model, sigma: _jaggedness(_smoothed(samples[model], spacing, 0, sigma), spacing), masks, IN_PLANE_MM, lot
    )
    across = _drawn_by_lot(
        lambda model, sigma: _jitter(_smoothed(samples[model], spacing, sigma, in_plane[model]), spacing),
        masks,
        ACROSS_MM,
        lot,
    )
    return {model: _smoothed(ended[model], spacing, across[model], in_plane[model]) for model in masks}, box


def _middle_slices(voxels: NDArray) -> NDArray:
    used = np.flatnonzero(voxels.any(axis=(1, 2)))
    spare = max(len(used) - MEASURED_SLICES, 0) // 2
    return voxels[used[spare : spare + MEASURED_SLICES]]


def _drawn_by_lot(
    roughness: Callable[[str, float], float], models: Collection[str], sigmas: Sequence[float], lot: random.Random
) -> dict[str, float]:
    """For each set, the smoothing that brings it to a random roughness a little under that of the smoothest set."""
    reached = {model: [roughness(model, sigmas[0])] for model in models}
    smoothest = min(values[0] for values in reached.values())
    chosen = {}
    for model, values in reached.items():
        target = smoothest * lot.uniform(*LOT)
        while values[-1] > target and len(values) < len(sigmas):
            values.append(roughness(model, sigmas[len(values)]))
        tried = sigmas[: len(values)]
        chosen[model] = float(np.interp(target, values[::-1][:2], tried[::-1][:2]))
    return chosen


def _without_gaps(voxels: NDArray, contoured: NDArray, longest: float) -> NDArray:
    """With shapes interpolated on up to `longest` empty slices in a row, where some set is `contoured`."""
    used = np.flatnonzero(voxels.any(axis=(1, 2)))
    for below, above in pairwise(used):
        if not 1 < above - below <= longest + 1:
            continue
        lower, upper = _depth(voxels[below]), _depth(voxels[above])
        for k in range(below + 1, above):
            share = (k - below) / (above - below)
            between = (1 - share) * lower + share * upper > 0
            nearest = voxels[below if share < 0.5 else above]
            voxels[k] = (between if between.any() else nearest) & contoured[k]
    return voxels


def _depth(plane: NDArray) -> NDArray:
    return ndimage.distance_transform_edt(plane) - ndimage.distance_transform_edt(~plane)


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


def _smoothed(voxels: NDArray, spacing: Triple, across_mm: float, in_plane_mm: float) -> Field:
    """Of the same volume, on the same slices, with every piece, and nowhere far from the original."""
    used = np.flatnonzero(voxels.any(axis=(1, 2)))
    own = voxels[used[0] : used[-1] + 1]
    pixel = np.array(spacing[1:])
    sigma = np.maximum(in_plane_mm / pixel, 0.6)  # or coarse pixels would keep their corners
    sigmas = across_mm / spacing[0], *sigma
    blurred = ndimage.gaussian_filter(own.astype(np.float32), sigmas, mode="nearest", truncate=3)
    last_outside = max(own.size - int(np.count_nonzero(own)) - 1, 0)
    field = blurred - np.partition(blurred.ravel(), last_outside)[last_outside]

    window = (1, *(2 * np.round(MOST_MOVED_MM / pixel).astype(int) + 1))
    deep = ndimage.minimum_filter(own, window)
    far = ~ndimage.maximum_filter(own, window)
    pieces, _ = ndimage.label(own, WITHIN_A_SLICE)
    lost = own & ~np.isin(pieces, np.unique(pieces[own & (field > 0)]))
    field[deep | lost] = np.maximum(field[deep | lost], CLEARLY)
    field[far] = np.minimum(field[far], -CLEARLY)
    whole = np.full(voxels.shape, -1, np.float32)
    whole[used[0] : used[-1] + 1] = field
    return whole


def _coverage(field: Field) -> Field:
    """The share of each pixel that lies inside."""
    slope = np.hypot(*np.gradient(field, axis=(1, 2))) + 1e-6
    return np.clip(0.5 + field / slope, 0, 1)


def _length(shares: Field) -> float:
    return float(np.hypot(*np.gradient(shares, axis=(1, 2))).sum())


def _probed(shares: Field, spacing: Triple) -> Field:
    return ndimage.gaussian_filter(shares, (0, *np.maximum(PROBE_MM / np.array(spacing[1:]), 1)), truncate=2.5)


def _jaggedness(field: Field, spacing: Triple) -> float:
    """How far the axial outlines lie from smoother ones."""
    shares = _coverage(field)
    return float(np.abs(shares - _coverage(_probed(shares, spacing) - 0.5)).sum()) / _length(shares)


def _jitter(field: Field, spacing: Triple) -> float:
    """How far the outlines lie from the middle between their neighbours'."""
    shares = _coverage(field)
    return float(np.abs(np.diff(_probed(shares, spacing), 2, axis=0)).sum()) / _length(shares)
