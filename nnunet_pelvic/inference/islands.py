"""Removes stray pieces of a structure that was in one piece in training. Other structures are never touched."""

import cc3d
import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Triple

GAINS_FILE = "island_gains.json"
# A piece stays if it rivals the largest one, or if it is close to it and more than a speck.
RIVAL_SHARE = 0.5
SPECK_SHARE = 0.03
CLOSE_MM = 20.0


def stray_voxels(voxels: NDArray[np.bool_], spacing: Triple) -> NDArray[np.bool_]:
    """The voxels of pieces that do not belong with the largest one."""
    labels, count = cc3d.connected_components(voxels, return_N=True)
    if count < 2:
        return np.zeros_like(voxels)
    statistics = cc3d.statistics(labels)
    sizes = statistics["voxel_counts"][1:] / statistics["voxel_counts"][1:].max()
    boxes = np.array([[(part.start, part.stop) for part in box] for box in statistics["bounding_boxes"][1:]])
    main = boxes[sizes.argmax()]
    gaps = np.maximum(np.maximum(boxes[:, :, 0] - main[:, 1], main[:, 0] - boxes[:, :, 1]), 0)
    close = np.linalg.norm(gaps * spacing, axis=1) <= CLOSE_MM
    return np.r_[False, (sizes < RIVAL_SHARE) & ~(close & (sizes >= SPECK_SHARE))][labels]
