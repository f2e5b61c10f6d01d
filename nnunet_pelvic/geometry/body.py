"""The patient's outline in a CT.

Tissue is split into *solid* parts and *thin* ones. The solid parts that are made of soft tissue are the patient. Thin
parts join them if they look like anatomy (an ear, a thin chest wall) and not like a couch or a mask. Whatever the
result encloses in a slice belongs to it.
"""

import cc3d
import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import bounding_box, box_between
from nnunet_pelvic.geometry.volume import Mask, Volume

Plane = NDArray[np.bool_]

SKIN_HU = -500  # half-way between air and tissue, where a blurred edge truly lies
SOFT_TISSUE_HU = (-200, 100)
SOLID_RADIUS_MM = 3.0  # sheets that a disc of this radius does not fit in are thin
SAMPLING_MM = 3.0  # for finding which solid parts are the patient
LIMB_SOFT_SHARE = 0.4
LIMB_MIN_CC = 2.0
RAIL_MAX_MM2 = 600.0  # no limb is this slim along the whole of a long scan
LONG_SCAN_MM = 100.0  # over this length anatomy changes, and a couch does not
COUCH_TOP_MIN_MM = 80.0
APPENDAGE_MAX_MM = 45.0
WALL_SOFT_SHARE = 0.6
OPENING_RADIUS_MM = 4.0  # a cavity whose opening is narrower than this disc is inside: nostrils, lips, ear canals


def body_mask(ct: Volume) -> Mask:
    """The patient with limbs, lungs, airways and gas, without the couch. Empty if the image holds only air.

    Args:
        ct: In HU, with transverse slices.
    """
    tissue = np.empty(ct.grid.shape, dtype=bool)
    solid = np.empty_like(tissue)
    radii = _in_pixels(SOLID_RADIUS_MM, ct)
    for k, image in enumerate(ct.array):
        tissue[k] = image > SKIN_HU
        solid[k] = _grow(~_grow(~tissue[k], radii), radii)
    if not solid.any():
        return Mask.from_array(tissue, ct.grid)
    if ct.grid.planes[-1] >= LONG_SCAN_MM:
        free = ~_couch(tissue, solid, ct)
        tissue &= free
        solid &= free

    steps = _in_pixels(SAMPLING_MM, ct)
    seeds = _patient(solid, ct, steps)
    if not seeds.any():
        return Mask.from_array(tissue, ct.grid)
    _, *seeded = bounding_box(seeds)
    margins = _in_pixels(APPENDAGE_MAX_MM, ct)
    start = np.maximum(np.array([part.start for part in seeded]) * steps - margins, 0)
    stop = np.array([part.stop for part in seeded]) * steps + margins
    box = box_between((0, *start), (len(tissue), *stop))

    body = tissue[box]  # each slice is replaced as it is done
    for k, seed in enumerate(seeds):
        if not seed.any():
            body[k] = False
            continue
        near = np.zeros(tissue.shape[1:], dtype=bool)
        near[:: steps[0], :: steps[1]] = seed
        core = _grow(near[box[1:]], 2 * steps) & solid[box][k]
        body[k] = _filled(_with_thin_anatomy(core, body[k], ct.array[box][k], ct), _in_pixels(OPENING_RADIUS_MM, ct))
    return Mask.from_array(body, ct.grid, (0, *start))


def _in_pixels(length_mm: float, ct: Volume) -> NDArray[np.intp]:
    """A length as a number of rows and of columns, at least one."""
    return np.maximum(np.round(length_mm / np.array(ct.grid.spacing[1:])), 1).astype(np.intp)


def _grow(plane: Plane, radii: NDArray[np.intp]) -> Plane:
    """Dilation by an octagon. Shifts of a whole plane are many times quicker than a general filter."""
    for step in range(radii.max()):
        grown = plane.copy()
        if step < radii[0]:
            grown[1:] |= plane[:-1]
            grown[:-1] |= plane[1:]
        if step < radii[1]:
            source = grown.copy() if step % 2 else plane
            grown[:, 1:] |= source[:, :-1]
            grown[:, :-1] |= source[:, 1:]
        plane = grown
    return plane


def _is_soft(hu: NDArray) -> NDArray[np.bool_]:
    return (hu > SOFT_TISSUE_HU[0]) & (hu < SOFT_TISSUE_HU[1])


def _couch(tissue: NDArray[np.bool_], solid: NDArray[np.bool_], ct: Volume) -> Plane:
    """Sheets that run the length of the scan, also where the patient's touch makes them look solid."""
    every = slice(None, None, max(1, len(tissue) // 20))
    count = len(tissue[every])
    always = tissue[every].sum(axis=0, dtype=np.uint8) >= 0.9 * count
    sheets = always & (solid[every].sum(axis=0, dtype=np.uint8) <= 0.7 * count)
    # A flat top that shows on either side of the patient goes on beneath, unless that would cut into the patient.
    rows = sheets.sum(axis=1, keepdims=True) * ct.grid.spacing[2] >= COUCH_TOP_MIN_MM
    columns = sheets.sum(axis=0, keepdims=True) * ct.grid.spacing[1] >= COUCH_TOP_MIN_MM
    return sheets | (always & (rows | columns) & _grow(~always, _in_pixels(OPENING_RADIUS_MM, ct)))


def _patient(solid: NDArray[np.bool_], ct: Volume, steps: NDArray[np.intp]) -> NDArray[np.bool_]:
    """At every `steps`-th row and column: the solid part with the most soft tissue, and every limb."""
    sampled = np.s_[:, :: steps[0], :: steps[1]]
    used = np.ascontiguousarray(solid[sampled])
    labels = cc3d.connected_components(used, connectivity=6)
    parts = labels[used]
    if not parts.size:
        return used
    sizes = np.bincount(parts)
    soft = np.bincount(parts[_is_soft(ct.array[sampled][used])], minlength=len(sizes))
    areas = sizes * np.prod(steps * ct.grid.spacing[1:])
    keep = (soft >= LIMB_SOFT_SHARE * sizes) & (areas * ct.grid.spacing[0] >= LIMB_MIN_CC * 1000)
    if ct.grid.planes[-1] >= LONG_SCAN_MM:
        throughout = np.intersect1d(labels[0], labels[-1])
        keep[throughout] &= areas[throughout] > RAIL_MAX_MM2 * len(labels)
    keep[np.argmax(soft if soft.any() else sizes)] = True
    used[used] = keep[parts]
    return used


def _with_thin_anatomy(core: Plane, tissue: Plane, image: NDArray, ct: Volume) -> Plane:
    """`core`, and the pieces of tissue on it that are short or soft."""
    one = np.ones(2, dtype=np.intp)
    core = _grow(core, one) & tissue
    rest = tissue & ~core
    at = np.flatnonzero(rest)
    touching = _grow(core, one).ravel()[at]
    if not touching.any():
        return core
    labels, count = cc3d.connected_components(rest, connectivity=8, return_N=True)
    pieces = labels.ravel()[at]
    indices = np.unravel_index(at, rest.shape)
    short = np.ones(count + 1, dtype=bool)
    for index, limit in zip(indices, _in_pixels(APPENDAGE_MAX_MM, ct), strict=True):
        first = np.full(count + 1, max(rest.shape))
        np.minimum.at(first, pieces, index)
        short[pieces[index - first[pieces] >= limit]] = False
    soft = np.bincount(pieces, _is_soft(image[indices])) >= WALL_SOFT_SHARE * np.bincount(pieces)
    keep = (short | soft) & (np.bincount(pieces, touching) > 0)
    core.ravel()[at[keep[pieces]]] = True
    return core


def _holes(plane: Plane) -> Plane:
    air = np.ones(np.add(plane.shape, 2), dtype=bool)
    air[1:-1, 1:-1] = ~plane
    labels = cc3d.connected_components(air, connectivity=4)
    return (air & (labels != labels[0, 0]))[1:-1, 1:-1]


def _filled(plane: Plane, radii: NDArray[np.intp]) -> Plane:
    """With its holes, and with the cavities behind narrow openings. Narrow gaps, as between legs, stay open."""
    plane |= _holes(plane)
    cavities = _holes(_grow(plane, radii))
    if cavities.any():
        plane |= _grow(cavities, radii + 1)
        plane |= _holes(plane)
    return plane
