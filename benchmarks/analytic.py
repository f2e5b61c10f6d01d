"""Spheres and boxes with known surfaces, and how far contours lie from them."""

from collections.abc import Callable, Iterator

import numpy as np

from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.margins import with_margin
from nnunet_pelvic.geometry.solid import Solid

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


def grown(shape: Distance, mm: float) -> Distance:
    return lambda points: shape(points) - mm


def wall(shape: Distance, mm: float) -> Distance:
    return lambda points: np.maximum(shape(points), -shape(points) - mm)


def swept_sphere(centre, radius: float, reach: np.ndarray) -> Distance:
    """With a margin of its own on each side. A convex body's distance is the largest to any of its tangent planes."""
    index = np.arange(1500) + 0.5
    z = 1 - 2 * index / len(index)
    angle = np.pi * (1 + 5**0.5) * index
    normals = np.column_stack([np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z])
    support = radius + np.linalg.norm(normals * np.where(normals > 0, reach[:, 1], reach[:, 0]), axis=1)
    normals, support = normals.astype(np.float32), support.astype(np.float32)

    def distance(points):
        result = sphere(centre, radius)(points)
        near = (result > 0) & (result < reach.max() + 1)
        chunks = np.array_split((points[near] - centre).astype(np.float32), 40)
        result[near] = np.concatenate([(chunk @ normals.T - support).max(axis=1) for chunk in chunks])
        return result

    return distance


def largest_error(contours: Contours, truth: Distance, grid: Grid) -> float:
    """In mm to the true surface: from points all along the contours, and from any point that is on the wrong side."""
    along = [p + share * (np.roll(p, -1, axis=0) - p) for p in contours.polygons for share in (0, 0.25, 0.5, 0.75)]
    probes = Grid.from_planes(grid.planes, Grid((1, 60, 60), (3, 1.7, 1.7), (-50.3, -50.6, grid.origin[2])))
    depth = truth(probes.to_patient(np.moveaxis(np.indices(probes.shape), 0, -1)))
    wrong = contours.on(probes).to_array() != (depth < 0)
    on_contours = truth(np.concatenate(along)) if along else []
    return float(np.abs(np.concatenate([on_contours, depth[wrong], [0]])).max())


def random_jobs(random: np.random.Generator, grid: Grid) -> Iterator[tuple[str, Solid, Distance]]:
    """What is done, its result, and the truth; for a sphere and a box that lie anyhow among the slices and pixels."""
    centre = random.uniform(-5, 5, 3)
    radius = random.uniform(8, 30)
    low = -random.uniform(12, 30, 3)
    high = random.uniform(12, 30, 3)
    low[2] = between_slices(low[2], grid)
    high[2] = between_slices(high[2], grid)
    out = random.uniform(0.5, 12)
    inwards = random.uniform(1, 5)
    reach = random.uniform(1, 9, (3, 2))
    ball, block = Solid.of(draw_sphere(centre, radius, grid), grid), Solid.of(draw_box(low, high, grid), grid)
    to_ball, to_block = sphere(centre, radius), box(low, high)

    for name, solid, truth in (("Sphere", ball, to_ball), ("Box", block, to_block)):
        yield f"{name}, grown", with_margin([solid], out), grown(truth, out)
        yield f"{name}, wall", with_margin([solid], 0, inwards), wall(truth, inwards)
        yield f"{name}, grown, then its wall", with_margin([solid], out, inwards), wall(grown(truth, out), inwards)
    yield "Sphere, shrunk", with_margin([ball], -inwards), sphere(centre, radius - inwards)
    yield "Box, shrunk", with_margin([block], -inwards), box(low + inwards, high - inwards)
    yield "Sphere, six margins", with_margin([ball], reach), swept_sphere(centre, radius, reach)
    yield "Box, shrunk by six margins", with_margin([block], -reach), box(low + reach[:, 0], high - reach[:, 1])
    yield "Sphere, grown twice", with_margin([with_margin([ball], inwards)], out), grown(to_ball, inwards + out)

    def to_union(points):
        return np.minimum(to_ball(points), to_block(points))

    bigger = with_margin([ball], out)
    yield "Union, grown", with_margin([ball, block], out), grown(to_union, out)
    yield "Grown sphere within box", bigger & block, lambda p: np.maximum(to_ball(p) - out, to_block(p))
    yield "Grown sphere minus box", bigger - block, lambda p: np.maximum(to_ball(p) - out, -to_block(p))
