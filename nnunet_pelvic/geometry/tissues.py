"""A patient's bone, fat and gas in coarse cells, which show the body site and not the person."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Grid, shape3
from nnunet_pelvic.geometry.volume import Mask, Volume

CELL_MM = 8.0
SAMPLING_MM = 2.7
# What a voxel counts as, by HU: gas, fat, muscle, bone. Whatever lies outside the body counts as fat does.
TISSUE_HU = (-700, -300, -50, 10, 120, 270)
TISSUE_VALUES = (-0.6, -0.3, -0.3, 0.0, 0.0, 1.0)
OUTSIDE_VALUE = -0.3
DETAIL_CELLS = (0.7, 3.0)  # what is finer differs between patients, and what is coarser is their build


@dataclass(frozen=True, eq=False)
class Tissues:
    """One patient in cells. `inside` is the share of each cell that the body fills."""

    pattern: Volume
    inside: Volume


def tissues(ct: Volume, body: Mask) -> Tissues:
    """The cells cover the box around the body."""
    from scipy.ndimage import gaussian_filter

    box = body.padded_box(0)
    grid = ct.grid.crop(box)
    steps = np.maximum(SAMPLING_MM // np.array(grid.spacing), 1).astype(int)
    sampled = tuple(slice(None, None, step) for step in steps)
    inside = np.zeros(grid.shape, bool)[sampled] if body.empty else body.voxels[sampled]
    values = np.interp(ct.array[box][sampled], TISSUE_HU, TISSUE_VALUES)
    cells = np.array([np.where(inside, values, OUTSIDE_VALUE), inside], np.float32)
    positions = grid.planes, np.arange(grid.shape[1]) * grid.spacing[1], np.arange(grid.shape[2]) * grid.spacing[2]
    for axis, at in enumerate(positions):
        weights = _cell_weights(at[sampled[axis]])
        cells = np.moveaxis(np.tensordot(weights, cells, (1, axis + 1)), 0, axis + 1)
    smooth = gaussian_filter(cells[0], DETAIL_CELLS[0], mode="nearest")
    pattern = smooth - gaussian_filter(smooth, DETAIL_CELLS[1], mode="nearest")
    cell_grid = Grid(shape3(pattern.shape), (CELL_MM, CELL_MM, CELL_MM), grid.origin, grid.axes)
    return Tissues(Volume(pattern, cell_grid), Volume(cells[1], cell_grid))


def _cell_weights(positions: NDArray) -> NDArray:
    """For each cell along an axis, how much each sample counts in it."""
    centres = np.arange(0, positions[-1] + CELL_MM / 2, CELL_MM)
    reach = max(CELL_MM, np.diff(positions).max(initial=0))
    weights = np.maximum(reach - np.abs(centres[:, None] - positions), 0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
