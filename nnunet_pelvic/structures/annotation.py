"""On which slices a structure's contours can be believed."""

import math
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.structures.dataset_info import CaseInfo
from nnunet_pelvic.structures.protocol import Protocol

Range = tuple[float, float]
EVERYWHERE: Range = (-math.inf, math.inf)
NOWHERE: Range = (math.inf, -math.inf)


def annotated_ranges(
    protocol: Protocol, extents: Mapping[str, tuple[int, int]], unknown: Collection[str], absent: Collection[str] = ()
) -> dict[str, Range]:
    """The first and last slice on which each structure is known, both included.

    Args:
        extents: The first and last slice, counted towards the head, of each structure that has voxels.
        unknown: The structures that were not contoured.
        absent: The structures that the scan does not hold, which are known everywhere.
    """

    def known(name: str) -> Range:
        spec = protocol[name]
        if name in absent:
            return EVERYWHERE
        if name in unknown or (spec.open_ends and name not in extents):
            return NOWHERE
        first = extents[name][0] if "inferior" in spec.open_ends else -math.inf
        last = extents[name][1] if "superior" in spec.open_ends else math.inf
        # Past the open end of one part, a union lacks that part, however far the others go.
        parts = [known(part) for part in spec.union_of if part in extents and part not in unknown]
        return max([first, *(part[0] for part in parts)]), min([last, *(part[1] for part in parts)])

    return {name: known(name) for name in protocol.names}


def skipped_on(case: CaseInfo, stored: Grid, grid: Grid) -> dict[str, list[int]]:
    """The slices of `grid` that hold part of a structure's skipped slices, for each structure that has any.

    Args:
        stored: The canonical grid of the case's image in the raw dataset.
        grid: A resampled or cropped form of it.
    """
    edges = np.zeros((grid.shape[0] + 1, 3))
    edges[:, 0] = np.arange(len(edges)) - 0.5
    levels = stored.to_index(grid.to_patient(edges))[:, 0]
    reach = 0.5 - 1e-3  # slices that only touch do not overlap

    def overlapping(skipped: tuple[int, ...]) -> NDArray[np.intp]:
        column = np.array(skipped)[:, None]
        overlaps = (levels[:-1] < column + reach) & (levels[1:] > column - reach)
        return np.flatnonzero(overlaps.any(axis=0))

    return {name: overlapping(skipped).tolist() for name, skipped in case.skipped.items()}
