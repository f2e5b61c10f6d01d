"""The quick way through an image: the folds take turns, and each looks only where the ones before left work.

The first fold searches the trunk. The others segment what it found, each in tiles of its own, and what the first
computed counts like theirs. A structure that a further fold no longer changes is left alone.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cc3d
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_pelvic.geometry.grid import Box, bounding_box, box_between
from nnunet_pelvic.geometry.memory import Memory
from nnunet_pelvic.geometry.volume import Mask, Volume, dice
from nnunet_pelvic.model.covering import Coverer
from nnunet_pelvic.model.ensemble import Activation, Ensemble, activated, cut_tile
from nnunet_pelvic.model.prediction import FLOOR_LOGIT, NEAR_LOGIT, Prediction

POSSIBLE_LOGIT = -1.0  # above it, a voxel is shown to the next fold
ASSUMED_LOGIT = -8.0  # stands for what a fold said far from all that it found
SKIN_MM = 20.0  # without this rim, arms come apart from the trunk; the search takes half of it back
EDGE_WEIGHT = 0.01  # of a voxel on a tile's face; it rises to 1 over two margins

Delivered = Callable[[Mapping[int, Mask]], Mapping[int, tuple[float, float]]]
"""From the outputs as the first fold drew them, the first and last slice that will be delivered of each."""


@dataclass
class _Sums:
    """One output, in a box that grows with it: weighted logits above `ASSUMED_LOGIT`, and the votes for each voxel."""

    start: NDArray
    logits: Any
    votes: Any

    @property
    def stop(self) -> NDArray:
        return self.start + tuple(self.logits.shape)

    @property
    def box(self) -> Box:
        return box_between(self.start, self.stop)

    def grown(self, low: NDArray, high: NDArray, memory: Memory) -> "_Sums":
        low, high = np.minimum(low, self.start), np.maximum(high, self.stop)
        if (high - low == self.stop - self.start).all():
            return self
        larger = _Sums(low, memory.zeros(high - low), memory.zeros(high - low, "uint8"))
        old = box_between(self.start - low, self.stop - low)
        larger.logits[old] = self.logits
        larger.votes[old] = self.votes
        return larger


class Rounds:
    """One image, once.

    Args:
        body: Nothing is looked for outside it.
        outputs: Those that every patient is expected to have. If the first fold misses one, all search the whole body.
        settled: A structure is left alone once a fold has changed it by less than this, in DSC.
        activation: Applied to each fold's logits.
    """

    def __init__(
        self,
        image: Volume,
        ensemble: Ensemble,
        coverer: Coverer,
        body: Mask,
        *,
        outputs: frozenset[int],
        settled: float = 0.0,
        activation: Activation | None = None,
        delivered: Delivered | None = None,
    ) -> None:
        self.image, self.ensemble, self.coverer = image, ensemble, coverer
        self.expected, self.settled, self.activation, self.delivered = outputs, settled, activation, delivered
        self.memory = ensemble.memory(max(len(outputs), 2) * math.prod(image.grid.shape))
        self.weights = self.memory.zeros(image.grid.shape)
        self.voters = self.memory.zeros(image.grid.shape, "uint8")
        self.sums: dict[int, _Sums] = {}
        self.seen, self.body = np.zeros((2, *coverer.cells), bool)
        if not body.empty:
            coverer.mark(self.body, body.voxels, body.start)

    def run(self) -> Prediction:
        self._look(0, self._trunk())
        self._follow(0)
        is_missing = not self.expected <= {output for output in self.sums if self._above(output, POSSIBLE_LOGIT).any()}
        if is_missing:
            self._look(0, self.body & ~self.seen)
        self._consult_others(everywhere=is_missing)
        self.ensemble.release()
        return self._prediction()

    def _trunk(self) -> NDArray[np.bool_]:
        cell_mm = self.coverer.cell * self.image.grid.spacing
        rows, columns = 2 * np.round(SKIN_MM / cell_mm[1:]).astype(int) + 1
        core = ndimage.minimum_filter(self.body, (1, rows, columns), mode="nearest")
        if not core.any():
            return self.body
        return ndimage.maximum_filter(cc3d.largest_k(core, 1) > 0, (1, rows // 2 + 1, columns // 2 + 1)) & self.body

    def _follow(self, member: int) -> None:
        """Until no structure borders on a part of the body that nobody has seen."""
        while (self.body & ~self.seen).any():
            beside = ndimage.maximum_filter(self._possible(dict.fromkeys(self.sums, (0, math.inf))), 3)
            unseen = beside & self.body & ~self.seen
            if not unseen.any():
                return
            self._look(member, unseen)

    def _consult_others(self, *, everywhere: bool) -> None:
        if self.ensemble.size == 1:
            return
        masks = {output: self._mask(output) for output in self.sums}
        slices = self.delivered(masks) if self.delivered else {}
        settled: set[int] = set()
        for member in range(1, self.ensemble.size):
            unsettled = {output: slices.get(output, (0, math.inf)) for output in self.sums.keys() - settled}
            if settled and not unsettled:
                return
            self._look(member, self.body if everywhere else self._possible(unsettled) & self.body)
            self._follow(member)
            if not self.settled or member == self.ensemble.size - 1:
                continue
            for output in masks.keys() - settled:
                before = masks[output].between(*unsettled[output])
                masks[output] = self._mask(output)
                if _change(before, masks[output].between(*unsettled[output])) < self.settled:
                    settled.add(output)

    def _above(self, output: int, logit: float) -> NDArray[np.bool_]:
        sums = self.sums[output]
        return self.memory.to_host(sums.logits > (logit - ASSUMED_LOGIT) * self.weights[sums.box])

    def _mask(self, output: int) -> Mask:
        return Mask.from_array(self._above(output, 0), self.image.grid, self.sums[output].start)

    def _possible(self, slices: Mapping[int, tuple[float, float]]) -> NDArray[np.bool_]:
        """The cells that may hold any of these outputs, each between its first and last slice."""
        voxels = np.zeros(self.image.grid.shape, bool)
        for output, (first, last) in slices.items():
            box = self.sums[output].box
            at = np.arange(box[0].start, box[0].stop)
            possible = self._above(output, POSSIBLE_LOGIT)
            possible[(at < first) | (at > last)] = False
            voxels[box] |= possible
        cells = np.zeros(self.coverer.cells, bool)
        self.coverer.mark(cells, voxels, (0, 0, 0))
        return cells

    def _look(self, member: int, wanted: NDArray[np.bool_]) -> None:
        if not wanted.any():
            return
        shape, starts = self.coverer.cover(wanted)
        for start in starts:
            tile, box, inside = cut_tile(self.image.array, start, shape)
            logits = activated(self.ensemble.logits(tile, member)[:, *inside], self.activation, self.memory)
            low, high = np.array([(part.start, part.stop) for part in box]).T
            weights = self.memory.take(self._ramp(low, high))
            self.weights[box] += weights
            self.voters[box] += 1
            for output, values in enumerate(logits):
                self._add(output, low, high, values, weights)
            cells = np.where(high == self.image.grid.shape, self.coverer.cells, high // self.coverer.cell)
            self.seen[box_between(-(-low // self.coverer.cell), cells)] = True

    def _ramp(self, low: NDArray, high: NDArray) -> NDArray[np.float32]:
        """A tile's weights. They fall towards those of its faces that lie inside the image."""
        ramps = []
        for first, stop, size, margin in zip(low, high, self.image.grid.shape, self.coverer.margin, strict=True):
            at = np.arange(first, stop)
            from_first = at - (first if first else -np.inf)
            from_last = (stop - 1 if stop < size else np.inf) - at
            depth = np.minimum(from_first, from_last)
            ramps.append(np.clip((depth / max(2 * margin, 1)) ** 2, EDGE_WEIGHT, 1).astype(np.float32))
        z, y, x = ramps
        return z[:, None, None] * (y[:, None] * x)

    def _add(self, output: int, low: NDArray, high: NDArray, values: Any, weights: Any) -> None:
        near = bounding_box(self.memory.to_host(values > NEAR_LOGIT))
        if near[0].stop:
            first = np.maximum(low + [part.start - 1 for part in near], low)
            stop = np.minimum(low + [part.stop + 1 for part in near], high)
            nothing = _Sums(first, self.memory.zeros((0, 0, 0)), self.memory.zeros((0, 0, 0), "uint8"))
            self.sums[output] = self.sums.get(output, nothing).grown(first, stop, self.memory)
        if output not in self.sums:
            return
        sums = self.sums[output]
        first, stop = np.maximum(low, sums.start), np.minimum(high, sums.stop)
        if (first >= stop).any():
            return
        in_tile = box_between(first - low, stop - low)
        in_sums = box_between(first - sums.start, stop - sums.start)
        weighted = values[in_tile] - ASSUMED_LOGIT
        weighted *= weights[in_tile]
        sums.logits[in_sums] += weighted
        sums.votes[in_sums] += values[in_tile] > 0

    def _prediction(self) -> Prediction:
        prediction = Prediction(self.image.grid)
        is_unseen = self.voters == 0
        self.weights[is_unseen] = 1
        self.voters[is_unseen] = 1
        while self.sums:
            output, sums = self.sums.popitem()
            values = self.memory.zeros((min(self.ensemble.size, 2), *sums.logits.shape))
            self.memory.library.divide(sums.logits, self.weights[sums.box], out=values[0])
            values[0] += ASSUMED_LOGIT
            values[0][is_unseen[sums.box]] = FLOOR_LOGIT
            if len(values) > 1:
                values[1] = sums.votes
                values[1] /= self.voters[sums.box]
            prediction.add(output, sums.start, values, self.memory, np.float32)
        return prediction


def _change(before: Mask, after: Mask) -> float:
    """1 - DSC; nothing is known of a structure that neither has."""
    if before.empty or after.empty:
        return 1.0
    return 1 - dice(before, after)
