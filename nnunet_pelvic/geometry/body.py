"""The patient's outline in a CT.

Tissue is split into *solid* parts and *thin* ones. The solid parts that are made of soft tissue are the patient. Thin
parts join them if they look like anatomy (an ear, a thin chest wall) and not like a couch or a mask. Whatever the
result encloses in a slice belongs to it.
"""

import cc3d
import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Grid, bounding_box, box_between, shape3
from nnunet_pelvic.geometry.volume import Mask, Volume

Plane = NDArray[np.bool_]

SKIN_HU = -350  # well below fat, and above blankets, mattresses and thin carbon fibre
SOFT_TISSUE_HU = (-200, 100)
SOLID_RADIUS_MM = 3.0  # sheets that a disc of this radius does not fit in are thin
SAMPLING_MM = 3.0  # for finding which solid parts are the patient
LIMB_SOFT_SHARE = 0.4
LIMB_MIN_CC = 2.0
RAIL_MAX_MM2 = 600.0  # no limb is this slim along the whole of a long scan
LONG_SCAN_MM = 100.0  # over this length anatomy changes, and a couch does not
RAIL_MAX_CONTACT = 0.25  # the share of the space around a rail that may be tissue
COUCH_TOP_MIN_MM = 80.0
APPENDAGE_MAX_MM = 45.0
WALL_SOFT_SHARE = 0.6
OPENING_RADIUS_MM = 4.0  # a cavity whose opening is narrower than this disc is inside: nostrils, lips, ear canals
MOUTH_MAX_MM = 30.0  # a cavity may lie wide open on this many millimetres of slices


def body_mask(ct: Volume) -> Mask:
    """The patient with limbs, lungs, airways and gas, without the couch. Empty if the image holds only air.

    Args:
        ct: In HU, with transverse slices.
    """
    tissue, solid = _Stack(ct.grid.shape), _Stack(ct.grid.shape)
    radii = _in_pixels(SOLID_RADIUS_MM, ct)
    for k, image in enumerate(ct.array):
        tissue[k] = plane = image > SKIN_HU
        solid[k] = _grow(~_grow(~plane, radii), radii)
    if not solid.bits.any():
        return tissue.mask(ct.grid)
    is_long = ct.grid.planes[-1] >= LONG_SCAN_MM
    couch = _couch(tissue, solid, ct) if is_long else np.zeros(ct.grid.shape[1:], dtype=bool)
    tissue.remove(couch)
    solid.remove(couch)

    steps = _in_pixels(SAMPLING_MM, ct)
    seeds = _patient(solid, _grow(couch, radii), ct, steps)
    if not seeds.any():
        return tissue.mask(ct.grid)
    _, *seeded = bounding_box(seeds)
    margins = _in_pixels(APPENDAGE_MAX_MM, ct)
    start = np.maximum(np.array([part.start for part in seeded]) * steps - margins, 0)
    stop = np.minimum(np.array([part.stop for part in seeded]) * steps + margins, ct.grid.shape[1:])
    box = box_between((0, *start), (len(seeds), *stop))[1:]

    shape = (len(seeds), *(stop - start))
    body, cavities = _Stack(shape), _Stack(shape)
    for k, seed in enumerate(seeds):
        near = np.zeros(ct.grid.shape[1:], dtype=bool)
        near[:: steps[0], :: steps[1]] = seed
        core = near[box] if steps.max() == 1 else _grow(near[box], steps + 1) & solid[k][box]
        flesh = _with_thin_anatomy(core, tissue[k][box], ct.array[k][box], ct)
        body[k] = filled = _filled(flesh, _in_pixels(OPENING_RADIUS_MM, ct))
        cavities[k] = filled & ~flesh
    _continue_cavities(body, cavities, ct.grid.planes)
    return body.mask(ct.grid, (0, *start))


class _Stack:
    """Slices at one bit a voxel, so that a long scan costs little beyond its CT."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.columns = shape[2]
        self.bits = np.zeros((*shape[:2], -(-self.columns // 8)), np.uint8)

    def __getitem__(self, slices: int | slice) -> NDArray[np.bool_]:
        return self._unpacked(self.bits[slices])

    def __setitem__(self, k: int, plane: Plane) -> None:
        self.bits[k] = np.packbits(plane, axis=-1)

    def _unpacked(self, bits: NDArray[np.uint8]) -> NDArray[np.bool_]:
        return np.unpackbits(bits, axis=-1, count=self.columns).view(bool)

    def remove(self, plane: Plane) -> None:
        """Clear these pixels on every slice."""
        self.bits &= ~np.packbits(plane, axis=-1)

    def mask(self, grid: Grid, start: tuple[int, ...] = (0, 0, 0)) -> Mask:
        slices, rows, _ = bounding_box(self.bits)
        shadow = self._unpacked(np.bitwise_or.reduce(self.bits, axis=0))
        columns = bounding_box(shadow[None])[2]
        box = slices, rows, columns
        voxels = np.empty([part.stop - part.start for part in box], dtype=bool)
        for k, plane in enumerate(voxels, slices.start):
            plane[:] = self[k][rows, columns]
        return Mask(voxels, grid, shape3(np.add(start, [part.start for part in box])))


def _in_pixels(length_mm: float, ct: Volume) -> NDArray[np.intp]:
    """A length as a number of rows and of columns, at least one."""
    return np.maximum(np.round(length_mm / np.array(ct.grid.spacing[1:])), 1).astype(np.intp)


def _grow(plane: Plane, radii: NDArray[np.intp]) -> Plane:
    """Dilation by an octagon, as shifts of 64 pixels at a time: many times quicker than a general filter."""
    rows, columns = radii.tolist()
    packed = np.packbits(plane, axis=1, bitorder="little")
    bits = np.zeros((len(plane), (plane.shape[1] + columns) // 64 + 1), dtype="<u8")  # spare bits keep rows apart
    bits.view(np.uint8)[:, : packed.shape[1]] = packed
    for step in range(max(rows, columns)):
        grown = bits.copy()
        if step < rows:
            grown[1:] |= bits[:-1]
            grown[:-1] |= bits[1:]
        if step < columns:
            words, source = grown.ravel(), grown.flatten() if step % 2 else bits.ravel()
            words |= (source << 1) | (source >> 1)
            words[1:] |= source[:-1] >> 63
            words[:-1] |= source[1:] << 63
        bits = grown
    return np.unpackbits(bits.view(np.uint8), axis=1, count=plane.shape[1], bitorder="little").view(bool)


def _is_soft(hu: NDArray) -> NDArray[np.bool_]:
    return (hu > SOFT_TISSUE_HU[0]) & (hu < SOFT_TISSUE_HU[1])


def _couch(tissue: _Stack, solid: _Stack, ct: Volume) -> Plane:
    """Sheets and rails that run the length of the scan, also where the patient touches them."""
    every = slice(None, None, max(1, len(ct.array) // 20))
    tissue_share, solid_share = (part.sum(axis=0, dtype=np.uint8) / len(part) for part in (tissue[every], solid[every]))
    always, reach = tissue_share >= 0.9, _in_pixels(OPENING_RADIUS_MM, ct)
    pieces = cc3d.connected_components(always & (solid_share <= 0.7), connectivity=8)
    sheets = (pieces > 0) & (np.bincount(pieces.ravel()) >= _in_pixels(APPENDAGE_MAX_MM, ct).max())[pieces]
    # A flat top that shows on either side of the patient goes on beneath, unless that would cut into the patient.
    rows = sheets.sum(axis=1, keepdims=True) * ct.grid.spacing[2] >= COUCH_TOP_MIN_MM
    columns = sheets.sum(axis=0, keepdims=True) * ct.grid.spacing[1] >= COUCH_TOP_MIN_MM
    couch = sheets | (always & (rows | columns) & _grow(~always, reach))

    bars = cc3d.connected_components(solid_share > 0.7, connectivity=4)
    for label in np.flatnonzero(np.bincount(bars.ravel()) * np.prod(ct.grid.spacing[1:]) <= RAIL_MAX_MM2):
        bar = _grow(bars == label, _in_pixels(SOLID_RADIUS_MM, ct))
        around = solid_share[_grow(bar, reach) & ~bar]
        if label and around.size and around.mean() <= RAIL_MAX_CONTACT:
            couch |= bar
    return couch


def _patient(solid: _Stack, near_couch: Plane, ct: Volume, steps: NDArray[np.intp]) -> NDArray[np.bool_]:
    """At every `steps`-th row and column: the solid part with the most soft tissue, and every limb."""
    sampled = np.s_[:: steps[0], :: steps[1]]
    apart = ~near_couch[sampled]  # crumbs of the couch can look soft
    used = np.empty((len(ct.array), *apart.shape), dtype=bool)
    for k, plane in enumerate(used):
        plane[:] = solid[k][sampled]
    labels, count = cc3d.connected_components(used, connectivity=6, return_N=True)
    if not count:
        return used
    sizes, soft = np.zeros((2, count + 1), np.intp)
    for image, plane, parts in zip(ct.array, used, labels, strict=True):
        sizes += np.bincount(parts[plane], minlength=count + 1)
        soft += np.bincount(parts[plane & apart & _is_soft(image[sampled])], minlength=count + 1)
    volumes_cc = sizes * steps.prod() * np.prod(ct.grid.spacing) / 1000
    keep = (soft >= LIMB_SOFT_SHARE * sizes) & (volumes_cc >= LIMB_MIN_CC)
    keep[np.argmax(soft if soft.any() else sizes)] = True
    for plane, parts in zip(used, labels, strict=True):
        plane &= keep[parts]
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
    box = bounding_box(plane[None])[1:]
    filled = plane.copy()
    if (part := filled[box]).size:
        if (cavities := _holes(_grow(part, radii))).any():
            part |= _grow(cavities, radii + 1)
        part |= _holes(part)
    return filled


def _continue_cavities(body: _Stack, cavities: _Stack, planes: NDArray[np.float64]) -> None:
    """Fill short gaps along the patient that begin or end at a cavity, so that an open mouth spares the throat."""
    left_at = np.full(body[0].shape, -1)
    left_cavity = np.zeros(left_at.shape, dtype=bool)
    for k in range(1, len(planes)):
        plane = body[k]
        at = np.unravel_index(np.flatnonzero(plane ^ body[k - 1]), left_at.shape)
        entering, last = plane[at], left_at[at]
        gaps = entering & (last >= 0) & (planes[k - 1] - planes[last] <= MOUTH_MAX_MM)
        gaps &= cavities[k][at] | left_cavity[at]
        left_at[at] = k - 1
        left_cavity[at] = cavities[k - 1][at]
        for between in range(last[gaps].min(initial=k) + 1, k):
            chosen = gaps & (last < between)
            filled = body[between]
            filled[at[0][chosen], at[1][chosen]] = True
            body[between] = filled
