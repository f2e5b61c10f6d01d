"""Where voxels are.

Points are DICOM patient coordinates (x left, y posterior, z superior) in mm. Shapes, spacings and indices are in
array order (slice, row, column). In the *canonical* orientation, which every reader returns, slices run towards the
head, rows towards the back and columns towards the patient's left.
"""

from dataclasses import dataclass, replace
from itertools import permutations
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Triple = tuple[float, float, float]
Shape = tuple[int, int, int]
Box = tuple[slice, slice, slice]

CANONICAL_AXES = ((0.0, 0.0, 1.0), (0.0, 1.0, 0.0), (1.0, 0.0, 0.0))
POSITION_TOLERANCE_MM = 0.01
DIRECTION_TOLERANCE = 1e-3
MAX_SKEW = 0.02  # the cosine between two axes, about a degree off square; positions allow for it exactly
SAME_SLICE = 0.1  # in slices: a plane this near a slice is that slice
FINEST_EVEN_SLICES_MM = 0.5


def triple(values: ArrayLike) -> Triple:
    a, b, c = np.asarray(values, dtype=float).tolist()
    return a, b, c


def shape3(values: ArrayLike) -> Shape:
    a, b, c = np.asarray(values, dtype=int).tolist()
    return a, b, c


def box_between(start: ArrayLike, stop: ArrayLike) -> Box:
    a, b, c = map(slice, shape3(start), shape3(stop))
    return a, b, c


def bounding_box(array: NDArray) -> Box:
    """The smallest box around the non-zero voxels; empty if there are none."""
    slices = np.flatnonzero(array.any(axis=(1, 2)))
    if not slices.size:
        return box_between((0, 0, 0), (0, 0, 0))
    shadow = np.asarray(array[slices[0] : slices[-1] + 1].any(axis=0))
    used = slices, np.flatnonzero(shadow.any(axis=1)), np.flatnonzero(shadow.any(axis=0))
    return box_between([u[0] for u in used], [u[-1] + 1 for u in used])


@dataclass(frozen=True)
class Grid:
    """A stack of parallel slices.

    Attributes:
        shape: Slices, rows and columns.
        spacing: Distance between voxel centres along each array axis, in mm; the typical gap if slices are uneven.
        origin: Centre of voxel ``[0, 0, 0]``.
        axes: The unit vector along which each array axis runs.
        uneven: Distance of every slice from the first, in mm, or None if slices are evenly spaced.
    """

    shape: Shape
    spacing: Triple
    origin: Triple = (0.0, 0.0, 0.0)
    axes: tuple[Triple, Triple, Triple] = CANONICAL_AXES
    uneven: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if min(self.shape) < 1 or not min(self.spacing) > 0 or not np.isfinite([self.spacing, self.origin]).all():
            raise ValueError(f"shape {self.shape} and spacing {self.spacing} must be positive, and positions finite")
        axes = np.array(self.axes)
        if not np.allclose(axes @ axes.T, np.eye(3), atol=MAX_SKEW):
            raise ValueError(f"axes {self.axes} are not perpendicular unit vectors")
        if self.uneven is not None and (len(self.uneven) != self.shape[0] or not (np.diff(self.uneven) > 0).all()):
            raise ValueError("uneven slice positions must increase, one for each slice")

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.shape[::-1]))
        spacing = " x ".join(f"{value:.5g}" for value in self.spacing[::-1])
        origin = ", ".join(f"{value:.2f}" for value in self.origin)
        return f"{shape} voxels of {spacing} mm from ({origin})" + (", on uneven slices" if self.uneven else "")

    @classmethod
    def from_planes(cls, planes: ArrayLike, like: "Grid") -> Self:
        """`like`'s rows and columns, on slices at these increasing distances (mm) from its origin."""
        offsets = np.asarray(planes, dtype=float)
        origin = triple(like.origin + offsets[0] * np.array(like.axes[0]))
        offsets = offsets - offsets[0]
        gap = offsets[-1] / (len(offsets) - 1) if len(offsets) > 1 else like.spacing[0]
        uneven = None
        if np.abs(offsets - gap * np.arange(len(offsets))).max() > POSITION_TOLERANCE_MM:
            gap, uneven = np.median(np.diff(offsets)), tuple(offsets.tolist())
        return cls((len(offsets), *like.shape[1:]), (float(gap), *like.spacing[1:]), origin, like.axes, uneven)

    @property
    def planes(self) -> NDArray[np.float64]:
        """Distance of every slice from the first, in mm."""
        return np.array(self.uneven or np.arange(self.shape[0]) * self.spacing[0], dtype=np.float64)

    @property
    def thicknesses(self) -> NDArray[np.float64]:
        """The slab that each slice stands for, in mm: half-way to each neighbour."""
        return np.full(self.shape[0], float(self.spacing[0])) if self.uneven is None else np.gradient(self.planes)

    def to_patient(self, indices: ArrayLike) -> NDArray[np.float64]:
        """Points ``(..., 3)`` at continuous array indices ``(..., 3)``."""
        indices = np.asarray(indices, dtype=float)
        distances = indices * self.spacing
        if self.uneven is not None:
            distances[..., 0] = _interpolate(indices[..., 0], np.arange(self.shape[0], dtype=float), self.planes)
        return distances @ np.array(self.axes) + self.origin

    def to_index(self, points: ArrayLike) -> NDArray[np.float64]:
        """Continuous array indices ``(..., 3)`` of points ``(..., 3)``."""
        distances = (np.asarray(points, dtype=float) - self.origin) @ np.linalg.inv(self.axes)
        indices = distances / self.spacing
        if self.uneven is not None:
            indices[..., 0] = _interpolate(distances[..., 0], self.planes, np.arange(self.shape[0], dtype=float))
        return indices

    def crop(self, box: Box) -> "Grid":
        start, stop = np.array([part.indices(size)[:2] for part, size in zip(box, self.shape, strict=True)]).T
        origin = triple(self.to_patient(start))
        cropped = replace(self, shape=shape3(stop - start), origin=origin, uneven=None)
        return (
            cropped if self.uneven is None else Grid.from_planes(self.planes[box[0]] - self.planes[start[0]], cropped)
        )

    def box_around(self, other: "Grid", margin: int = 0) -> Box:
        """The voxels of this grid that `other`'s voxels cover, and `margin` more on each side."""
        corners = np.array(list(np.ndindex(2, 2, 2))) * other.shape - 0.5
        indices = self.to_index(other.to_patient(corners))
        edges = np.round(indices + 0.5, 6)  # an edge that the grids share must not add a voxel
        start, stop = np.floor(edges.min(axis=0)) - margin, np.ceil(edges.max(axis=0)) + margin
        return box_between(np.clip(start, 0, self.shape), np.clip(stop, 0, self.shape))

    def even(self) -> "Grid":
        """This grid if its slices are evenly spaced; otherwise an even one from its first slice to its last.

        That has the widest slices that include every true plane, or failing that, slices as close as the closest.
        """
        if self.uneven is None:
            return self
        planes = self.planes
        length = planes[-1]
        closest = np.diff(planes).min()
        finer = [closest / parts for parts in range(1, 7) if closest / parts >= FINEST_EVEN_SLICES_MM]
        for gaps in [len(planes) - 1, *(round(length / gap) for gap in finer)]:
            indices = planes * gaps / length
            slices = np.round(indices)
            if np.abs(indices - slices).max() <= SAME_SLICE and np.diff(slices).all():
                break
        else:
            gaps = int(np.ceil(length / max(closest, FINEST_EVEN_SLICES_MM)))
        return Grid.from_planes(np.linspace(0, length, gaps + 1), self)

    def with_shape(self, shape: ArrayLike) -> "Grid":
        """The same outer edges divided into other voxels, which is how nnU-Net resamples."""
        even = self.even()
        step = np.array(even.shape) / np.asarray(shape)
        return Grid(shape3(shape), triple(step * even.spacing), triple(even.to_patient((step - 1) / 2)), even.axes)

    def matches(self, other: "Grid", tolerance_mm: float = POSITION_TOLERANCE_MM) -> bool:
        """Whether every voxel of the two grids is in the same place."""
        if self.shape != other.shape:
            return False
        probes = [(k, 0, 0) for k in range(self.shape[0])] + [(0, self.shape[1], 0), (0, 0, self.shape[2])]
        return bool(np.abs(self.to_patient(probes) - other.to_patient(probes)).max() <= tolerance_mm)

    def reorientation(self, axes: ArrayLike = CANONICAL_AXES) -> tuple[Shape, tuple[int, ...]]:
        """The transposition, and then the axes to flip, that bring this grid closest to `axes`."""
        cosines = np.asarray(axes) @ np.array(self.axes).T
        order = max(permutations(range(3)), key=lambda o: np.abs(cosines[range(3), o]).sum())
        return shape3(order), tuple(axis for axis in range(3) if cosines[axis, order[axis]] < 0)

    def reoriented(self, axes: ArrayLike = CANONICAL_AXES) -> "Grid":
        """The same voxels, numbered as `reorientation` says."""
        order, flips = self.reorientation(axes)
        if self.uneven is not None and order[0] != 0:
            raise ValueError("unevenly spaced slices must stay on the first axis")
        first = np.zeros(3)
        for axis in flips:
            first[order[axis]] = self.shape[order[axis]] - 1
        a, b, c = (triple(np.array(self.axes[order[i]]) * (-1 if i in flips else 1) + 0.0) for i in range(3))
        uneven = self.uneven
        if uneven is not None and 0 in flips:
            uneven = tuple(uneven[-1] - offset for offset in reversed(uneven))
        shape, spacing = np.take(self.shape, order), np.take(self.spacing, order)
        return Grid(shape3(shape), triple(spacing), triple(self.to_patient(first)), (a, b, c), uneven)


def _interpolate(x: NDArray, known_x: NDArray, known_y: NDArray) -> NDArray[np.float64]:
    """Piecewise linear, continuing the first and last pieces."""
    i = np.clip(np.searchsorted(known_x, x) - 1, 0, len(known_x) - 2)
    return known_y[i] + (x - known_x[i]) * (known_y[i + 1] - known_y[i]) / (known_x[i + 1] - known_x[i])
