"""Runs a network over an image in as few overlapping tiles as the organs need."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Box, Grid, Shape, bounding_box, box_between, triple
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.preprocessing import BODY_MARGIN_MM

# Shares of a tile's edge.
EXACT_OVERLAP = 0.5  # nnU-Net's
SCOUT_SLIVER = 0.1  # the scout leaves out a rim this thin, both sides together, rather than add a row of tiles
REGION_MARGIN = 0.125
OVERLAP_VOXELS = 16  # at least, unless that is over half a tile; the errors at a tile's edge do not grow with it

SCOUT_LOGIT = -1.0  # above it, the scout counts a voxel as a possible organ
NEAR_LOGIT = -4.0  # above it, logits are kept
NEAR_VOTES = 0.1  # and above this share of the folds' votes
FLOOR_LOGIT = -16.0  # stands for logits that are not kept
TIE_VOXELS = 0.003

Placed = tuple[Volume, list[int]]  # logits in a box of a grid, and where the box begins


class Ensemble(Protocol):
    """One or more networks on canonical ``(z, y, x)`` tiles of the shape `patch`."""

    patch: Shape
    size: int

    def __call__(self, tile: NDArray, members: int) -> tuple[NDArray, NDArray | None]:
        """The mean logits of the first `members` networks and, if several, the share that vote for each voxel."""


@dataclass(frozen=True)
class Memory:
    """Where tiles are blended: NumPy's arrays on the host, or torch's on a device."""

    library: Any = np
    device: Any = "cpu"

    def zeros(self, shape: Sequence[int]) -> Any:
        return self.library.zeros(tuple(map(int, shape)), dtype=self.library.float32, device=self.device)

    def take(self, values: Any) -> Any:
        return self.library.asarray(values, device=self.device)

    def to_host(self, values: Any) -> NDArray:
        return np.asarray(self.library.asarray(values, device="cpu"))


@runtime_checkable
class DeviceEnsemble(Protocol):
    """An `Ensemble` that can leave its outputs on its device, so that only the organs are copied from there."""

    def outputs(self, tile: NDArray, members: int) -> tuple[Any, Any]: ...

    def memory(self, values: int = 0) -> Memory:
        """Its device's, if there is room for this many numbers."""


@dataclass(frozen=True)
class Field:
    """One structure's logits in a box around it, and the share of folds that voted for each voxel.

    Logits are interpolated linearly, except along `nearest_axis`.
    """

    logits: Volume
    votes: NDArray | None = None
    nearest_axis: int | None = None

    def mask(self) -> Mask:
        return Mask.from_array(self.logits.array > 0, self.logits.grid)

    def on(self, grid: Grid) -> Placed | None:
        """Only the box around the structure is resampled. None if it has no voxel on the canonical `grid`."""
        if not (inside := bounding_box(self.logits.array > 0))[0].stop:
            return None
        around = box_between(np.maximum([part.start - 1 for part in inside], 0), [part.stop + 1 for part in inside])
        logits = self.logits.crop(around).reoriented()
        box = grid.box_around(logits.grid, margin=1)
        if any(part.start == part.stop for part in box):
            return None
        if self.nearest_axis is not None:  # at a tie, nnU-Net takes the upper voxel
            nudge = np.eye(3)[self.nearest_axis] * -TIE_VOXELS
            logits = Volume(logits.array, replace(logits.grid, origin=triple(logits.grid.to_patient(nudge))))
        orders = [int(axis != self.nearest_axis) for axis in range(3)]
        return logits.on(grid.crop(box), order=orders, outside=FLOOR_LOGIT), [part.start for part in box]


@dataclass
class Prediction:
    """Each output's values near its structure, kept in pieces so that only one whole box is ever in memory."""

    grid: Grid
    pieces: dict[int, list[tuple[NDArray, NDArray]]] = field(default_factory=dict)
    tiles: int = 0
    nearest_axis: int | None = None

    def add(self, output: int, start: NDArray, values: Any, memory: Memory) -> None:
        """Keep what matters of ``(1 or 2, z, y, x)`` logits and votes whose first voxel has index `start`."""
        is_near = values[0] > NEAR_LOGIT
        if len(values) > 1:
            is_near |= values[1] > NEAR_VOTES
        box = bounding_box(memory.to_host(is_near))
        if box[0].stop:
            # With one voxel more on each side, interpolation finds the same surface as in the whole image.
            low = np.maximum([part.start - 1 for part in box], 0)
            kept = values[:, *box_between(low, [part.stop + 1 for part in box])]
            self.pieces.setdefault(output, []).append((start + low, memory.to_host(kept).astype(np.float16)))

    def field(self, output: int) -> Field | None:
        """None if nothing came near to being found."""
        if not (pieces := self.pieces.get(output)):
            return None
        low = np.min([start for start, _ in pieces], axis=0)
        high = np.max([start + values.shape[1:] for start, values in pieces], axis=0)
        whole = np.zeros((len(pieces[0][1]), *(high - low)), np.float32)
        whole[0] = FLOOR_LOGIT
        for start, values in pieces:
            whole[:, *box_between(start - low, start - low + values.shape[1:])] = values
        logits = Volume(whole[0], self.grid.crop(box_between(low, high)))
        return Field(logits, whole[1] if len(whole) > 1 else None, self.nearest_axis)

    def reaches(self, axis: int, index: int) -> bool:
        """Whether any structure has a voxel on this plane."""
        return any(
            0 <= index - start[axis] < values.shape[axis + 1] and (values[0].take(index - start[axis], axis) > 0).any()
            for pieces in self.pieces.values()
            for start, values in pieces
        )


def tile_starts(low: int, high: int, size: int, tile: int, overlap: float, sliver: float = 0.0) -> list[int]:
    """Where evenly spread tiles begin so as to cover ``low:high`` of an axis of `size`; nnU-Net's for the whole."""
    if size <= tile:
        return [-((tile - size) // 2)]
    count = max(math.ceil((high - low - tile * (1 + sliver)) / max(tile * (1 - overlap), 1)), 0) + 1
    span = min(max(high - low, tile), count * tile)
    first = min(max((low + high - span) // 2, 0), size - span)
    return [first + round(i * (span - tile) / max(count - 1, 1)) for i in range(count)]


def _layout(region: Box, shape: Shape, patch: Shape, overlap: float, sliver: float = 0.0) -> list[list[int]]:
    """`overlap` is in voxels."""
    return [
        tile_starts(part.start, part.stop, size, tile, min(overlap / tile, EXACT_OVERLAP), sliver)
        for part, size, tile in zip(region, shape, patch, strict=True)
    ]


def _gaussian(patch: Shape) -> NDArray[np.float32]:
    z, y, x = (np.exp(-0.5 * ((np.arange(size) - size // 2) / (size / 8)) ** 2) for size in patch)
    return (z[:, None, None] * y[:, None] * x).astype(np.float32)


@dataclass
class Tiler:
    """Attributes:
    body: Tiles that hold none of it are skipped. Without it, every tile is run.
    activation: Turns ``(outputs, z, y, x)`` logits into one field a structure, positive inside, unless they are.
    """

    image: Volume
    ensemble: Ensemble
    body: Mask | None = None
    activation: Callable[[NDArray], NDArray] | None = None

    def exact(self) -> Prediction:
        """Half-overlapping tiles over the whole image, as ``nnUNetv2_predict --disable_tta`` places them."""
        shape = self.image.grid.shape
        return self._sweep(_layout(box_between((0, 0, 0), shape), shape, self.ensemble.patch, math.inf))

    def fast(self) -> Prediction:
        """One network looks for the organs in tiles that hardly overlap; then all segment the region that has them.

        The whole body is segmented instead if the scout misses a structure, or if one runs out of the region.
        """
        shape, patch = self.image.grid.shape, self.ensemble.patch
        body = self.body.padded_box(BODY_MARGIN_MM) if self.body else box_between((0, 0, 0), shape)
        scout, whole = _layout(body, shape, patch, 0, SCOUT_SLIVER), _layout(body, shape, patch, OVERLAP_VOXELS)
        scouted = math.prod(map(len, scout))
        if math.prod(map(len, whole)) * self.ensemble.size <= 2 * scouted:
            return self._sweep(whole)
        region = self._scout(scout)
        layout = whole if region is None else _layout(region, shape, patch, OVERLAP_VOXELS)
        prediction = self._sweep(layout)
        faces = [(axis, at) for axis, starts in enumerate(layout) for at in (starts[0], starts[-1] + patch[axis] - 1)]
        if layout != whole and any(0 < at < shape[axis] - 1 and prediction.reaches(axis, at) for axis, at in faces):
            scouted += prediction.tiles
            prediction = self._sweep(whole)
        prediction.tiles += scouted
        return prediction

    def _memory(self, values: int = 0) -> Memory:
        return self.ensemble.memory(values) if isinstance(self.ensemble, DeviceEnsemble) else Memory()

    def _run(self, layout: Sequence[Sequence[int]], members: int) -> Iterator[tuple[NDArray, Box, list[Any]]]:
        """For each tile: the first image voxel in it, the part of it that is not padding, and the outputs there."""
        patch = np.array(self.ensemble.patch)
        run = self.ensemble.outputs if isinstance(self.ensemble, DeviceEnsemble) else self.ensemble
        for start in map(np.array, product(*layout)):
            low = np.maximum(start, 0)
            high = np.minimum(start + patch, self.image.grid.shape)
            if self.body is None or self.body.within(box_between(low, high)).any():
                inside = box_between(low - start, high - start)
                tile = np.zeros(patch, np.float32)
                tile[inside] = self.image.array[box_between(low, high)]
                yield low, inside, [values[:, *inside] for values in run(tile, members) if values is not None]

    def _activated(self, logits: Any, memory: Memory) -> Any:
        return logits if self.activation is None else memory.take(self.activation(memory.to_host(logits)))

    def _scout(self, layout: list[list[int]]) -> Box | None:
        memory = self._memory()
        seen, found = [], np.zeros(1, bool)
        for low, _, (logits,) in self._run(layout, members=1):
            possible = self._activated(logits, memory) > SCOUT_LOGIT
            found = found | memory.to_host(possible.any(axis=(1, 2, 3)))
            seen.append(Mask.from_array(memory.to_host(possible.any(axis=0)), self.image.grid, low))
        if not found.all():
            return None
        organs, margin = Mask.union(seen), np.ceil(np.multiply(self.ensemble.patch, REGION_MARGIN))
        stop = np.add(organs.start, organs.voxels.shape) + margin
        return box_between(np.maximum(organs.start - margin, 0), np.minimum(stop, self.image.grid.shape))

    def _sweep(self, layout: list[list[int]]) -> Prediction:
        """Blend tiles in a slab one tile deep that moves through the image."""
        prediction = Prediction(self.image.grid)
        patch = self.ensemble.patch
        origin = np.maximum([starts[0] for starts in layout], 0)
        end = np.minimum(np.add([starts[-1] for starts in layout], patch), self.image.grid.shape)
        shape = (min(patch[0], end[0] - origin[0]), *(end - origin)[1:])
        slab: _Slab | None = None
        last_slice = None
        for z, following in zip(layout[0], [*layout[0][1:], end[0]], strict=True):
            origin[0] = max(z, 0)
            for low, inside, outputs in self._run([[z], *layout[1:]], self.ensemble.size):
                if slab is None:
                    counts = len(outputs), len(outputs[0])
                    slab = _Slab(self._memory(math.prod((*counts, *shape))), counts, shape, patch)
                slab.add(low - origin, inside, outputs)
                prediction.tiles += self.ensemble.size
            if slab is not None:
                done = int(following - origin[0])
                last_slice = self._finish(prediction, origin, slab, done, last_slice)
                slab.advance(done)
        return prediction

    def _finish(self, prediction: Prediction, origin: NDArray, slab: "_Slab", done: int, before: Any) -> Any:
        """Store the slices that no later tile touches, joined to the slice `before` them. Returns their last one."""
        memory, total, fields = slab.memory, slab.total[:done], slab.sums[:, :, :done]
        is_unseen = total == 0
        fields /= total + is_unseen
        if self.activation is not None:
            fields[0] = self._activated(fields[0], memory)
        for output in range(fields.shape[1]):
            values = fields[:, output]
            values[0][is_unseen] = FLOOR_LOGIT
            if before is None:
                prediction.add(output, origin, values, memory)
            else:
                joined = memory.library.concatenate([before[:, output], values], axis=1)
                prediction.add(output, origin - (1, 0, 0), joined, memory)
        return memory.library.asarray(fields[:, :, -1:], copy=True)


class _Slab:
    """Sums of tiles under Gaussian weights: ``(logits and perhaps votes, outputs, z, y, x)``."""

    def __init__(self, memory: Memory, counts: tuple[int, int], shape: Sequence[int], patch: Shape) -> None:
        self.memory = memory
        self.weights = memory.take(_gaussian(patch))
        self.sums = memory.zeros((*counts, *shape))
        self.total = memory.zeros(shape)

    def add(self, start: NDArray, inside: Box, outputs: Sequence[Any]) -> None:
        box = box_between(start, start + tuple(outputs[0].shape[1:]))
        weights = self.weights[inside]
        self.total[box] += weights
        for sums, values in zip(self.sums, outputs, strict=True):
            for channel, plane in zip(sums, values, strict=True):
                channel[box] += self.memory.take(plane) * weights

    def advance(self, slices: int) -> None:
        for channel in (self.total, *(channel for sums in self.sums for channel in sums)):
            rest = self.memory.library.asarray(channel[slices:], copy=True)
            channel[: len(rest)] = rest
            channel[len(rest) :] = 0
