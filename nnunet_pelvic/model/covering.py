"""Covers the wanted parts of an image with tiles of one shape, in as few voxels as it can."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Shape, bounding_box, box_between, shape3

MARGIN_VOXELS = 8  # of context around what a tile is there for; the errors at a tile's edge do not grow with it
CELLS_A_PATCH = 20
MOST_STRETCH = 3  # times the planned edge
SHAPES_TRIED = 12
AXIS_ORDERS = ((0, 1, 2), (0, 2, 1))

Span = NDArray[np.intp]  # the first index and the stop along each axis


@dataclass(frozen=True)
class Coverer:
    """It plans in *cells* of a few voxels.

    Attributes:
        shape: The image's.
        step: A tile's edges are multiples of this.
        largest: The voxels of the largest tile. With None, every tile has the shape `patch`.
    """

    shape: Shape
    patch: Shape
    step: Shape
    largest: int | None = None

    @property
    def cell(self) -> NDArray[np.intp]:
        return np.maximum(np.array(self.patch) // CELLS_A_PATCH, 1)

    @property
    def margin(self) -> NDArray[np.intp]:
        """Less along an axis that the network pools less."""
        return np.minimum(MARGIN_VOXELS * np.array(self.step) // max(self.step), np.array(self.patch) // 4)

    @property
    def cells(self) -> Shape:
        return shape3(-(-np.array(self.shape) // self.cell))

    def mark(self, cells: NDArray[np.bool_], voxels: NDArray[np.bool_], start: NDArray | Shape) -> None:
        """Set the cells that hold any of these voxels, which begin at index `start` of the image."""
        first, before = np.divmod(start, self.cell)
        after = -(before + voxels.shape) % self.cell
        pooled: Any = np.pad(voxels, list(zip(before, after, strict=True)))
        for axis, size in enumerate(self.cell):
            pooled = pooled.reshape(*pooled.shape[:axis], -1, size, *pooled.shape[axis + 1 :]).any(axis=axis + 1)
        cells[box_between(first, first + pooled.shape)] |= pooled

    def cover(self, wanted: NDArray[np.bool_]) -> tuple[Shape, list[NDArray]]:
        """The tiles' shape, and where each begins. Some cell must be wanted."""
        whole = _tight(wanted, np.array([(0, 0, 0), wanted.shape]))
        plans = [
            (tile, list(self._pieces(wanted, whole, tile, order)))
            for tile in self._shapes(whole)
            for order in AXIS_ORDERS
        ]
        tile, pieces = min(plans, key=lambda plan: math.prod(plan[0]) * len(plan[1]))
        return tile, [self._placed(piece, tile) for piece in pieces]

    def _with_margin(self, span: Span) -> Span:
        """In voxels."""
        return np.clip(span * self.cell + [-self.margin, self.margin], 0, self.shape)

    def _split(self, span: Span, axis: int, edge: int) -> list[Span]:
        """As few equal parts as fit into this edge, with their margins."""
        length = span[1, axis] - span[0, axis]
        low, high = self._with_margin(span)[:, axis]
        for count in range(max((high - low) // edge, 1), length + 1):
            borders = span[0, axis] + length * np.arange(count + 1) // count
            parts = np.repeat(span[None], count, axis=0)
            parts[:, 0, axis] = borders[:-1]
            parts[:, 1, axis] = borders[1:]
            if np.diff(self._with_margin(parts)[..., axis]).max() <= edge:
                break
        return list(parts)

    def _pieces(self, wanted: NDArray, span: Span, tile: Shape, axes: tuple[int, ...]) -> Iterator[Span]:
        if not axes:
            yield span
            return
        for part in self._split(span, axes[0], tile[axes[0]]):
            if wanted[box_between(*part)].any():
                yield from self._pieces(wanted, _tight(wanted, part), tile, axes[1:])

    def _shapes(self, whole: Span) -> list[Shape]:
        """The most promising ones. An edge is shorter than the planned one only where the image is."""
        if self.largest is None:
            return [self.patch]
        by_axis = []
        for axis, (size, planned, step) in enumerate(zip(self.shape, self.patch, self.step, strict=True)):
            least = min(planned, max(math.ceil(size / step), 2) * step)
            shortest: dict[int, int] = {}  # for each number of tiles
            for edge in range(least, MOST_STRETCH * planned + 1, step):
                shortest.setdefault(len(self._split(whole, axis, edge)), edge)
            by_axis.append(shortest.items())
        costs = {}
        for choice in product(*by_axis):
            counts, edges = zip(*choice, strict=True)
            if math.prod(edges) <= max(self.largest, math.prod(self.patch)):
                costs[shape3(edges)] = math.prod(counts) * math.prod(edges)
        return sorted(costs, key=costs.__getitem__)[:SHAPES_TRIED]

    def _placed(self, piece: Span, tile: Shape) -> NDArray:
        """Around the piece, and inside the image; or around the image, as in nnU-Net, where that is smaller."""
        low, high = self._with_margin(piece)
        room = np.subtract(self.shape, tile)
        return np.where(room > 0, np.clip((low + high - tile) // 2, 0, room), -(-room // 2))


def _tight(wanted: NDArray, span: Span) -> Span:
    box = bounding_box(wanted[box_between(*span)])
    return span[0] + np.array([[part.start for part in box], [part.stop for part in box]])
