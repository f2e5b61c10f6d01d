"""Runs networks over an image in nnU-Net's own tiles, and blends those as it does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Box, Shape, box_between
from nnunet_pelvic.geometry.memory import Memory
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.model.ensemble import Activation, Ensemble, activated, cut_tile
from nnunet_pelvic.model.prediction import FLOOR_LOGIT, Prediction

STEP = 0.5  # nnU-Net's, as a share of a tile's edge
LEAST_SAY = 0.1  # a tile counts where it has this share of the weight, along each axis

Start = tuple[int, ...]


def tile_starts(size: int, tile: int, step: float = STEP) -> list[int]:
    """Where nnU-Net's tiles begin along one axis."""
    if size <= tile:
        return [-((tile - size) // 2)]
    count = math.ceil((size - tile) / max(tile * step, 1)) + 1
    return [round((size - tile) / (count - 1) * i) for i in range(count)]


def _bell(offsets: NDArray, tile: int) -> NDArray:
    return np.exp(-0.5 * ((offsets - tile // 2) / (tile / 8)) ** 2) * (offsets >= 0) * (offsets < tile)


@dataclass
class Tiler:
    """Attributes:
    activation: Applied to the blended logits.
    """

    image: Volume
    ensemble: Ensemble
    activation: Activation | None = None
    step: float = STEP

    @cached_property
    def _layout(self) -> list[list[int]]:
        sizes = zip(self.image.grid.shape, self.ensemble.patch, strict=True)
        return [tile_starts(size, tile, self.step) for size, tile in sizes]

    @cached_property
    def _zones(self) -> dict[Start, Box]:
        """For each tile, the part of the image in which it has a say."""
        by_axis = []
        for size, tile, starts in zip(self.image.grid.shape, self.ensemble.patch, self._layout, strict=True):
            weights = _bell(np.arange(size) - np.array(starts)[:, None], tile)
            counted = map(np.flatnonzero, weights >= LEAST_SAY * weights.sum(axis=0))
            by_axis.append({start: slice(at[0], at[-1] + 1) for start, at in zip(starts, counted, strict=True)})
        return {(z, y, x): (by_axis[0][z], by_axis[1][y], by_axis[2][x]) for z, y, x in product(*self._layout)}

    def everywhere(self) -> Prediction:
        """As ``nnUNetv2_predict --disable_tta`` does it."""
        return self._sweep(set(self._zones))

    def within(self, needed: Mask, followed: Sequence[int] = ()) -> Prediction:
        """Only the tiles that have a say in `needed`, and further ones while the `followed` outputs run into those."""
        tiles = self._tiles_for(needed)
        while True:
            prediction = self._sweep(tiles)
            fields = filter(None, map(prediction.field, followed))
            more = {tile for field in fields for tile in self._tiles_for(field.mask().on(self.image.grid))}
            if more <= tiles:
                return prediction
            tiles |= more

    def _tiles_for(self, needed: Mask) -> set[Start]:
        return {start for start, zone in self._zones.items() if needed.within(zone).any()}

    def _sweep(self, tiles: set[Start]) -> Prediction:
        """Blend tiles in a slab one tile deep that moves through the image."""
        prediction = Prediction(self.image.grid)
        if not tiles:
            return prediction
        patch = self.ensemble.patch
        origin = np.maximum(np.min(list(tiles), axis=0), 0)
        end = np.minimum(np.max(list(tiles), axis=0) + patch, self.image.grid.shape)
        shape = (min(patch[0], end[0] - origin[0]), *(end - origin)[1:])
        levels = [z for z in self._layout[0] if min(tiles)[0] <= z <= max(tiles)[0]]
        has_votes = self.ensemble.size > 1 and self.activation is None
        slab: _Slab | None = None
        last_slice = None
        for z, following in zip(levels, [*levels[1:], end[0]], strict=True):
            origin[0] = max(z, 0)
            # Fold by fold, since changing to another costs a compiled network its working memory.
            for member, start in product(range(self.ensemble.size), sorted(at for at in tiles if at[0] == z)):
                tile, _, inside = cut_tile(self.image.array, np.array(start), patch)
                logits = self.ensemble.logits(tile, member)[:, *inside]
                if slab is None:
                    counts = 1 + has_votes, len(logits)
                    slab = _Slab(self.ensemble.memory(math.prod((*counts, *shape))), counts, shape, patch)
                slab.add(np.maximum(start, 0) - origin, inside, logits)
            if slab is not None:
                done = int(following - origin[0])
                last_slice = self._finish(prediction, origin, slab, done, last_slice)
                if following < end[0]:
                    slab.advance(done)
        self.ensemble.release()
        return prediction

    def _finish(self, prediction: Prediction, origin: NDArray, slab: "_Slab", done: int, before: Any) -> Any:
        """Store the slices that no later tile touches, joined to the slice `before` them. Returns their last one."""
        memory, total, fields = slab.memory, slab.total[:done], slab.sums[:, :, :done]
        is_unseen = total == 0
        fields /= total + is_unseen
        if self.activation is not None:
            fields = activated(fields[0], self.activation, memory)[None]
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
        z, y, x = (_bell(np.arange(size), size) for size in patch)
        self.weights = memory.take((z[:, None, None] * y[:, None] * x).astype(np.float32))
        self.sums = memory.zeros((*counts, *shape))
        self.total = memory.zeros(shape)

    def add(self, start: NDArray, inside: Box, logits: Any) -> None:
        box = box_between(start, start + tuple(logits.shape[1:]))
        weights = self.weights[inside]
        self.total[box] += weights
        for output, plane in enumerate(map(self.memory.take, logits)):
            self.sums[0, output][box] += plane * weights
            if len(self.sums) > 1:
                self.sums[1, output][box] += (plane > 0) * weights

    def advance(self, slices: int) -> None:
        for channel in (self.total, *(channel for sums in self.sums for channel in sums)):
            rest = self.memory.library.asarray(channel[slices:], copy=True)
            channel[: len(rest)] = rest
            channel[len(rest) :] = 0
