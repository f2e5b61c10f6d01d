"""Closed planar contours, and the voxels inside them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask


@dataclass(frozen=True, eq=False)
class Contours:
    """Polygons ``(n, 3)`` in patient coordinates, each closed implicitly. Those of one plane combine even-odd."""

    polygons: tuple[NDArray[np.float64], ...]

    @property
    def empty(self) -> bool:
        return not self.polygons

    def on(self, grid: Grid) -> Mask:
        """The voxels of `grid` whose centres are inside."""
        raise NotImplementedError
