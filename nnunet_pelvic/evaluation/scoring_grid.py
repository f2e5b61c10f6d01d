"""The grid on which one case's contours are compared."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnunet_pelvic.geometry.contours import Contours, grid_of_contours
from nnunet_pelvic.geometry.grid import Grid, shape3, triple
from nnunet_pelvic.geometry.limits import require_plausible
from nnunet_pelvic.geometry.volume import Mask

PIXEL_MM = 1.0  # when no side has a CT or a mask
ComparedShapes = Sequence[Contours | Mask]


def grid_without_scan(reference: ComparedShapes, predicted: ComparedShapes, room_mm: float = 0) -> Grid:
    """The first mask's voxels, or else 1 mm pixels on the reference's planes; wide enough that nothing is cut off.

    Args:
        room_mm: For margins that are yet to be added.
    """
    filled = [shape for shape in (*reference, *predicted) if not shape.empty]
    masks = [shape for shape in filled if isinstance(shape, Mask)]
    drawn = [shape for shape in reference if isinstance(shape, Contours)]
    grid = masks[0].grid if masks else grid_of_contours(drawn, PIXEL_MM)
    corners = np.concatenate([grid.to_index(_extremes(shape)) for shape in filled])
    room = np.divide(room_mm, grid.spacing)
    low = np.minimum(np.floor(corners.min(axis=0) - room + 0.5), 0).astype(int)
    high = np.maximum(np.floor(corners.max(axis=0) + room + 1.5), grid.shape).astype(int)
    wide = replace(grid, shape=shape3(high - low), origin=triple(grid.to_patient([0, *low[1:]])), uneven=None)
    require_plausible(wide, "The box around these contours, which lie too far apart to be of one scan,")
    steps = np.outer(np.arange(low[0], high[0]), [1, 0, 0])
    return Grid.from_planes((grid.to_patient(steps) - grid.origin) @ grid.axes[0], wide)


def _extremes(shape: Contours | Mask) -> np.ndarray:
    if isinstance(shape, Contours):
        return np.concatenate(shape.polygons)
    return shape.grid.to_patient(np.array(list(np.ndindex(2, 2, 2))) * np.subtract(shape.voxels.shape, 1) + shape.start)
