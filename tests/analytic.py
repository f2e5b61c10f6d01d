"""Spheres and boxes with known surfaces, and how far contours lie from them."""

from collections.abc import Callable

import numpy as np

from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid

Distance = Callable[[np.ndarray], np.ndarray]  # signed, from points (n, 3) to a surface; negative inside

UNEVEN = np.cumsum([0, *[3] * 9, *[2] * 8, *[5] * 3, *[2.5] * 8, *[3] * 8])
GRIDS = {
    "1 x 1 x 3 mm": Grid((36, 140, 140), (3, 1, 1), (-70, -70, -51)),
    "2 x 2 x 3 mm": Grid((36, 70, 70), (3, 2, 2), (-70, -70, -51)),
    "uneven": Grid.from_planes(UNEVEN, Grid((1, 140, 140), (3, 1, 1), (-70, -70, -51))),
}


def heights(grid: Grid) -> np.ndarray:
    return grid.planes + grid.origin[2]


def sphere(centre, radius: float) -> Distance:
    return lambda points: np.linalg.norm(points - centre, axis=-1) - radius


def box(low, high) -> Distance:
    def distance(points):
        beyond = np.maximum(np.subtract(low, points), np.subtract(points, high))
        return np.linalg.norm(np.maximum(beyond, 0), axis=-1) + np.minimum(beyond.max(axis=-1), 0)

    return distance


def draw_sphere(centre, radius: float, grid: Grid) -> Contours:
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    cut = [(z, radius**2 - (z - centre[2]) ** 2) for z in heights(grid)]
    return Contours(tuple(circle * square**0.5 + (*centre[:2], z) for z, square in cut if square > 0))


def draw_box(low, high, grid: Grid) -> Contours:
    corners = [(low[0], low[1]), (high[0], low[1]), (high[0], high[1]), (low[0], high[1])]
    return Contours(tuple(np.array([(*c, z) for c in corners], float) for z in heights(grid) if low[2] < z < high[2]))


def between_slices(z: float, grid: Grid) -> float:
    """The nearest level half-way between two slices, which is all that contours can say of a flat end."""
    middles = (heights(grid)[1:] + heights(grid)[:-1]) / 2
    return float(middles[np.abs(middles - z).argmin()])


def errors(contours: Contours, truth: Distance, grid: Grid) -> np.ndarray:
    """In mm: from points all along the contours to the true surface, and then to it from wherever they are wrong."""
    along = [p + share * (np.roll(p, -1, axis=0) - p) for p in contours.polygons for share in (0, 0.25, 0.5, 0.75)]
    fine = Grid.from_planes(grid.planes, Grid((1, 200, 200), (3, 0.7, 0.7), (-70, -70, grid.origin[2])))
    centres = fine.to_patient(np.moveaxis(np.indices(fine.shape), 0, -1))
    depth = truth(centres)
    wrong = contours.on(fine).to_array() != (depth < 0)
    return np.abs(np.concatenate([*map(truth, along), depth[wrong]]))
