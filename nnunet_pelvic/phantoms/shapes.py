"""The few solids that phantoms are made of. Lengths are in mm, and points are (left, posterior, superior)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnunet_pelvic.geometry.grid import Triple

Knot = tuple[float, float, float, float]  # a point and a radius
Section = tuple[float, float, float, float, float]  # a centre, and the half-width and half-depth there


@dataclass(frozen=True)
class Ball:
    """An ellipsoid."""

    centre: Triple
    radii: Triple

    def bounds(self) -> tuple[NDArray, NDArray]:
        return np.subtract(self.centre, self.radii), np.add(self.centre, self.radii)

    def depth(self, x: NDArray, y: NDArray, z: NDArray) -> NDArray:
        """Roughly how far each point lies below the surface; negative outside."""
        u, v, w = (((at - c) / r) ** 2 + 1e-9 for at, c, r in zip((x, y, z), self.centre, self.radii, strict=True))
        a, b, c = self.radii
        reach = np.sqrt(u + v + w)
        return (1 - reach) * reach / np.sqrt(u / a**2 + v / b**2 + w / c**2)


@dataclass(frozen=True)
class Rod:
    """A tapering cylinder with round ends."""

    start: Knot
    end: Knot

    def bounds(self) -> tuple[NDArray, NDArray]:
        ends = np.array([self.start, self.end])
        return (ends[:, :3] - ends[:, 3:]).min(axis=0), (ends[:, :3] + ends[:, 3:]).max(axis=0)

    def depth(self, x: NDArray, y: NDArray, z: NDArray) -> NDArray:
        dx, dy, dz, dr = (b - a for a, b in zip(self.start, self.end, strict=True))
        x, y, z = x - self.start[0], y - self.start[1], z - self.start[2]
        t = ((x * dx + y * dy + z * dz) / (dx * dx + dy * dy + dz * dz + 1e-9)).clip(0, 1)
        return self.start[3] + t * dr - np.sqrt((x - t * dx) ** 2 + (y - t * dy) ** 2 + (z - t * dz) ** 2)


@dataclass(frozen=True)
class Stack:
    """Axial sections from the lowest up, smoothly joined. A `power` of 2 gives ellipses, and more squares them off."""

    sections: tuple[Section, ...]
    power: float = 2.0

    def bounds(self) -> tuple[NDArray, NDArray]:
        rows = _smooth(self.sections)
        radii = np.pad(rows[:, 3:], ((0, 0), (0, 1)))
        return (rows[:, :3] - radii).min(axis=0), (rows[:, :3] + radii).max(axis=0)

    def depth(self, x: NDArray, y: NDArray, z: NDArray) -> NDArray:
        rows = _smooth(self.sections)
        cx, cy, rx, ry = (np.interp(z, rows[:, 2], rows[:, i]).astype(np.float32) for i in (0, 1, 3, 4))
        reach = (np.abs((x - cx) / rx) ** self.power + np.abs((y - cy) / ry) ** self.power) ** (1 / self.power)
        to_ends = np.minimum(z - self.sections[0][2], self.sections[-1][2] - z)
        return np.minimum((1 - reach) * np.sqrt(rx * ry), to_ends)


Primitive = Ball | Rod | Stack


@dataclass(frozen=True)
class Coil:
    """A tube of `length` that winds at random through `region`, differently in each patient."""

    region: Ball
    radius: float
    length: float

    def rods(self, rng: np.random.Generator) -> tuple[Rod, ...]:
        step = 3 * self.radius
        path = np.array([self.region.centre])
        for _ in range(round(self.length / step)):
            turns = rng.normal(size=(24, 3))
            options = path[-1] + step * turns / np.linalg.norm(turns, axis=1, keepdims=True)
            room = np.linalg.norm(options[:, None] - path, axis=2).min(axis=1) + rng.random(len(options))
            path = np.vstack([path, options[np.argmax(room + 10 * np.minimum(self.region.depth(*options.T), 0))]])
        return tuple(_rods(_smooth(np.c_[path, self.radius * rng.uniform(0.85, 1.15, len(path))], rounds=1)))


def tube(*knots: Knot) -> tuple[Rod, ...]:
    """A smooth tube from the first knot to the last, drawn towards those between."""
    return tuple(_rods(_smooth(knots, rounds=1)))


def fan(root: Knot, *rim: Knot) -> tuple[Rod, ...]:
    """A curved plate that spreads from `root` to a rim."""
    return tube(*rim) + tuple(Rod(root, tuple(knot)) for knot in _smooth(rim).tolist())


def _rods(knots: NDArray) -> Iterator[Rod]:
    for start, end in zip(knots[:-1].tolist(), knots[1:].tolist(), strict=True):
        yield Rod(tuple(start), tuple(end))


def _smooth(rows: ArrayLike, rounds: int = 3) -> NDArray:
    """Chaikin's corner cutting, which keeps the two ends."""
    rows = np.asarray(rows, dtype=float)
    for _ in range(rounds if len(rows) > 2 else 0):
        cuts = np.stack([0.75 * rows[:-1] + 0.25 * rows[1:], 0.25 * rows[:-1] + 0.75 * rows[1:]], axis=1)
        rows = np.vstack([rows[:1], cuts.reshape(-1, rows.shape[1])[1:-1], rows[-1:]])
    return rows
