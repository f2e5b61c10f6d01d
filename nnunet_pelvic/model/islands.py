"""Removes stray pieces of a structure that was in one piece in training. Other structures are never touched."""

import cc3d
import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Grid, Triple
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.names import Side

GAINS_FILE = "island_gains.json"
# A piece stays if it rivals the largest one, or if it is close to it and more than a speck.
RIVAL_SHARE = 0.5
SPECK_SHARE = 0.03
CLOSE_MM = 20.0
MIDLINE_MM = 5.0


def wrong_columns(grid: Grid, side: Side, body: Mask) -> NDArray[np.bool_]:
    """Which columns of a canonical grid lie clearly on the other side of the body, on that grid's slices."""
    slices = body.grid.box_around(grid)[0]
    beside = Mask.from_array(body.within((slices, *body.box[1:])), body.grid, (slices.start, *body.start[1:]))
    if beside.empty:
        return np.zeros(grid.shape[2], bool)
    row = [(grid.shape[0] // 2, grid.shape[1] // 2, column) for column in range(grid.shape[2])]
    towards_left = grid.to_patient(row)[:, 0] - beside.centre[0]
    return (towards_left if side == "left" else -towards_left) < -MIDLINE_MM


def stray_voxels(voxels: NDArray[np.bool_], spacing: Triple, wrong: NDArray | None = None) -> NDArray[np.bool_]:
    """The voxels of pieces that do not belong with the largest one.

    Pieces that lie wholly in the `wrong` columns are stray too, provided that a rival piece does not.
    """
    labels, count = cc3d.connected_components(voxels, return_N=True)
    if count < 2:
        return np.zeros_like(voxels)
    statistics = cc3d.statistics(labels)
    sizes = statistics["voxel_counts"][1:] / statistics["voxel_counts"][1:].max()
    boxes = np.array([[(part.start, part.stop) for part in box] for box in statistics["bounding_boxes"][1:]])
    if wrong is not None:
        astray = np.array([wrong[start:stop].all() for start, stop in boxes[:, 2]])
        if (sizes[~astray] >= RIVAL_SHARE).any():
            sizes = np.where(astray, 0, sizes / sizes[~astray].max())
    main = boxes[sizes.argmax()]
    gaps = np.maximum(np.maximum(boxes[:, :, 0] - main[:, 1], main[:, 0] - boxes[:, :, 1]), 0)
    close = np.linalg.norm(gaps * spacing, axis=1) <= CLOSE_MM
    return np.r_[False, (sizes < RIVAL_SHARE) & ~(close & (sizes >= SPECK_SHARE))][labels]
