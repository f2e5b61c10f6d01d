"""The DVH of a structure in a dose, from its contours or its mask."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates

from nnunet_pelvic.case import Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.dvh.curve import Dvh, Index, dvh_row, parse_indices
from nnunet_pelvic.evaluation.dvh.sections import contour_sections, mask_sections
from nnunet_pelvic.evaluation.dvh.solid import SampledSolid
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume

__all__ = ["Dvh", "Index", "compute_dvh", "compute_dvhs", "dvh_row", "parse_indices"]

ROUNDING = 1e-6  # relative: a dose of exactly 50 Gy, stored in single precision, still counts towards V50Gy
BINS_A_DECADE = 9000


def compute_dvhs(structures: Sequence[Structure], dose: Volume, *, scan: Grid | None = None) -> list[Dvh]:
    """The DVH of each structure of one structure set, in order."""
    return [compute_dvh(structure, dose, scan=scan, others=structures) for structure in structures]


def compute_dvh(
    structure: Structure | Contours | Mask, dose: Volume, *, scan: Grid | None = None, others: Iterable[Structure] = ()
) -> Dvh:
    """The DVH of a structure in a dose (Gy). One that is empty or beyond the dose grid has no values, and says why.

    Contours do not say how thick their slices are, which matters for single planes and for gaps between parts. Give
    `scan`, the CT's grid, or else `others`, the rest of the structure set.
    """
    shape = structure.shape if isinstance(structure, Structure) else structure
    if shape.empty:
        return Dvh.without_dose(None, None, "not contoured")
    coarsest, remark = min(dose.grid.spacing) / 2, ""
    if isinstance(shape, Mask):
        return _histogram(SampledSolid(mask_sections(shape, coarsest)), shape.volume_cc, dose, remark)
    neighbours = [other.shape for other in others if isinstance(other.shape, Contours) and other.shape is not shape]
    try:
        sections, assumed = contour_sections(shape, coarsest, neighbours, scan, dose.grid.spacing[0])
    except InputError as error:
        return Dvh.without_dose(None, None, str(error))
    if assumed:
        remark = f"slice thickness unknown: taken as the dose grid's {dose.grid.spacing[0]:g} mm"
    elif len(sections.joined) > 1 and sections.joined.mean() < 0.5:
        remark = "slices between most of its contours were not contoured, and do not count"
    solid = SampledSolid(sections)
    if not solid.volume_cc:
        return Dvh.without_dose(0, None, "its contours enclose no area")
    return _histogram(solid, solid.volume_cc, dose, remark)


def _peak(solid: SampledSolid, dose: Volume, sampled: float) -> float:
    """Interpolated dose peaks at the points of its grid, which samples miss."""
    box = dose.grid.box_around(solid.sections.grid)
    hotter = np.argwhere(dose.array[box] > sampled)
    inside = hotter[solid.sections.holds(dose.grid.to_patient(hotter + np.array([part.start for part in box])))]
    return float(max(sampled, dose.array[box][*inside.T].max(initial=0)))


def _bin_of(gray: NDArray[np.float64]) -> NDArray[np.intp]:
    """Bins are 0.001 Gy wide below 10 Gy, and ten times wider in each decade above, however hot the hottest voxel."""
    decade = np.log10(np.maximum(gray, 1)).astype(int)
    return (gray * (1000 / 10.0 ** np.arange(decade.max() + 1))[decade]).astype(int) + BINS_A_DECADE * decade


def _bin_edges(count: int) -> NDArray[np.float64]:
    bins = np.arange(count)
    decade = np.maximum(bins - 1000, 0) // BINS_A_DECADE
    return (bins - BINS_A_DECADE * decade) * 10.0**decade / 1000


def _histogram(solid: SampledSolid, volume_cc: float, dose: Volume, remark: str) -> Dvh:
    batches, total = [], 0.0
    for points, weights in solid.points(float(np.prod(dose.grid.spacing)) / 1000):
        at = dose.grid.to_index(points).T
        inside = weights > 0
        for positions, size in zip(at, dose.grid.shape, strict=True):
            inside &= (positions >= -0.5) & (positions <= size - 0.5)
        total += weights.sum()
        if not inside.all():
            at, weights = at[:, inside], weights[inside]
        batches.append((map_coordinates(dose.array, at, np.float64, order=1, mode="nearest"), weights))
    gray, cc = (np.concatenate(field) for field in zip(*batches, strict=True))
    if not len(gray):
        return Dvh.without_dose(volume_cc, 0, "outside the dose grid")
    gray, cc = np.maximum(gray, 0), cc * (volume_cc / total)
    differential = np.append(np.bincount(_bin_of(gray * (1 + ROUNDING)), cc), 0)
    cumulative = differential[::-1].cumsum()[::-1]
    coverage = min(100.0, round(100 * float(cumulative[0]) / volume_cc, 6))
    statistics = float(np.average(gray, weights=cc)), float(gray.min()), _peak(solid, dose, gray.max())
    return Dvh(_bin_edges(len(cumulative)), cumulative, volume_cc, coverage, *statistics, remark)
