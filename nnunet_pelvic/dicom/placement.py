"""Whether a structure set was drawn on a CT, and which of its ROIs lie on the slices."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.gaps import WIDE_GAP
from nnunet_pelvic.dicom.index import OTHER_SCANS, Header
from nnunet_pelvic.dicom.structure_set import StructureSet
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.contours import Contours, locate, plane_through_origin
from nnunet_pelvic.geometry.grid import Grid

log = logging.getLogger(__name__)

Stacks = list[tuple[str, NDArray[np.float64]]]  # the name and the contour planes of each ROI


def refers_to(structure_set: Header, series: CtSeries) -> bool:
    """Whether a structure set names this series, or any of its slices."""
    return series.uid in structure_set.series or any(h.sop_uid in structure_set.references for h in series.headers)


def another_scan(structure_set: Header, ct: Header, evidence: str) -> InputError:
    if structure_set.drawn_on:
        return InputError(
            f"The structure set {structure_set.file} was drawn on {OTHER_SCANS[structure_set.drawn_on]} images, and "
            f"not on the CT in {ct.file.parent}. Copy its ROIs to the CT in the planning system, and export again."
        )
    return InputError(
        f"The structure set {structure_set.file} belongs to another scan than the CT in {ct.file.parent}: "
        f"{evidence}. Export it together with the CT that it was drawn on."
    )


def _in_planes(found: StructureSet, grid: Grid) -> tuple[StructureSet, Stacks]:
    """The set without ROIs whose planes are not parallel to the grid's slices, and the planes of the others."""
    kept, stacks, unreadable = [], [], dict(found.unreadable)
    for structure in found.structures:
        try:
            if isinstance(structure.shape, Contours) and not structure.shape.empty:
                stacks.append((structure.name, structure.shape.planes(grid)[0]))
            kept.append(structure)
        except InputError as error:
            cause = str(error).partition(". ")[0]
            unreadable[structure.name] = cause[0].lower() + cause[1:]
    return replace(found, structures=tuple(kept), unreadable=unreadable), stacks


def on_one_stack(found: StructureSet) -> StructureSet:
    """Where there is no CT: the set without the ROIs that are not axial, unless none is."""
    axial, stacks = _in_planes(found, plane_through_origin())
    return axial if stacks else found


def lies_on_slices(found: StructureSet, grid: Grid) -> bool:
    """Whether the contours within the scan lie on its slices, and not just on every second or third."""
    return _fit(_in_planes(found, grid)[1], grid)


def _fit(stacks: Stacks, grid: Grid) -> bool:
    """A few ROIs may have planes of their own, if the others show the slices."""
    slices: set[int] = set()
    astray = 0
    for _, planes in stacks:
        nearest, on_slice, within = locate(planes, grid)
        if on_slice[within].all():
            slices.update(nearest[within].tolist())
        else:
            astray += 1
    has_neighbours = 1 in np.diff(sorted(slices))
    if astray:
        return has_neighbours and astray <= len(stacks) / 2
    return has_neighbours or len(slices) in (1, 2)


def on_scan(found: StructureSet, header: Header, series: CtSeries) -> StructureSet:
    """The set without the ROIs that cannot be put on the slices. Raises `InputError` if it is not this CT's."""
    grid = series.grid
    found, stacks = _in_planes(found, grid)
    gaps = np.diff(grid.planes)
    beyond, between, inside = [], [], False
    for name, planes in stacks:
        _, on_slice, within = locate(planes, grid)
        inside |= bool(within.any())
        if not within.all():
            beyond.append(name)
        astray = planes[within & ~on_slice]
        if not astray.size:
            continue
        between.append(name)
        widest = gaps[np.searchsorted(grid.planes[1:-1], astray)].max()
        if widest > WIDE_GAP * gaps.min():
            raise InputError(
                f"The CT in {series.files[0].parent} has missing slices: {name!r} of "
                f"{header.file.name} has contours in a gap between them. Export the whole series again."
            )
    if beyond and not inside:
        raise another_scan(header, series.headers[0], "none of its contours lies within this CT")
    if inside:
        _require_identity(header, series, fits=_fit(stacks, grid), between=bool(between))
    warnings = {
        "cut off at the end of the CT": beyond,
        "drawn between slices, which take the nearest contour": between,
        "on another slice than the one they refer to, and read where their coordinates are": _misplaced(found, series),
    }
    for warning, names in warnings.items():
        if names:
            log.warning("%s: %s: %s.", header.file, warning, name_some(names))
    return found


def _misplaced(found: StructureSet, series: CtSeries) -> list[str]:
    """ROIs whose first contour names one slice of the CT, and lies on another."""
    slices = {uid: index for index, uid in enumerate(series.sop_uids)}
    if len(slices) < len(series.sop_uids):
        return []
    anchors = {name: anchor for name, anchor in found.anchors.items() if anchor[0] in slices}
    off = {name: series.grid.to_index(point)[:, 0] - slices[uid] for name, (uid, point) in anchors.items()}
    return [name for name in off if name not in found.unreadable and (np.abs(off[name]) > 0.9).any()]


def _require_identity(header: Header, series: CtSeries, *, fits: bool, between: bool) -> None:
    """Where the UIDs leave doubt, the contours have to lie on the slices."""
    ct = series.headers[0]
    same_frame = not series.frame_of_reference or not header.frames or series.frame_of_reference in header.frames
    if not same_frame or not refers_to(header, series):
        differs = "series" if same_frame else "frame of reference"
        if not fits:
            raise another_scan(header, ct, f"it names another {differs}, and was not drawn on these slices")
        log.warning("%s does not name the CT's %s. It is used, as all else fits.", header.file, differs)
    elif not fits and not between:
        if header.references and header.references.isdisjoint(series.sop_uids):
            raise another_scan(header, ct, "it was drawn on other slices, which lie further apart")
        log.warning("%s: no two neighbouring slices have contours; those between stay empty.", header.file)
