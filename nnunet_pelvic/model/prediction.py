"""What networks found in an image: each output's logits, kept only near its structure."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Grid, bounding_box, box_between, triple
from nnunet_pelvic.geometry.memory import HOST, Memory
from nnunet_pelvic.geometry.volume import Mask, Volume

NEAR_LOGIT = -4.0  # above it, logits are kept
NEAR_VOTES = 0.1  # and above this share of the folds' votes
FLOOR_LOGIT = -16.0  # stands for logits that are not kept
TIE_VOXELS = 0.003

Placed = tuple[Volume, list[int]]  # logits in a box of a grid, and where the box begins


@dataclass(frozen=True)
class Field:
    """One structure's logits in a box around it, and the share of folds that voted for each voxel.

    Logits are interpolated linearly, except along `nearest_axes`, and in `memory`.
    """

    logits: Volume
    votes: NDArray | None = None
    nearest_axes: tuple[int, ...] = ()
    memory: Memory = HOST

    def mask(self) -> Mask:
        return Mask.from_array(self.logits.array > 0, self.logits.grid)

    def on(self, grid: Grid) -> Placed | None:
        """Only the box around the structure is resampled. None if it has no voxel on the canonical `grid`."""
        if not (inside := bounding_box(self.logits.array > 0))[0].stop:
            return None
        around = box_between(np.maximum([part.start - 1 for part in inside], 0), [part.stop + 1 for part in inside])
        logits = self.logits.crop(around)
        box = grid.box_around(logits.grid, margin=1)
        if any(part.start == part.stop for part in box):
            return None
        orders = [int(axis not in self.nearest_axes) for axis in range(3)]
        nudge = np.subtract(orders, 1) * TIE_VOXELS  # at a tie, nnU-Net takes the upper voxel
        logits = Volume(logits.array, replace(logits.grid, origin=triple(logits.grid.to_patient(nudge)))).reoriented()
        return logits.on(grid.crop(box), order=orders, outside=FLOOR_LOGIT, memory=self.memory), [
            part.start for part in box
        ]


@dataclass
class Prediction:
    """Each output's values near its structure, kept in pieces so that only one whole box is ever in memory."""

    grid: Grid
    pieces: dict[int, list[tuple[NDArray, NDArray]]] = field(default_factory=dict)
    nearest_axes: tuple[int, ...] = ()
    memory: Memory = HOST

    def add(self, output: int, start: NDArray, values: Any, memory: Memory, precision: type = np.float16) -> None:
        """Keep what matters of ``(1 or 2, z, y, x)`` logits and votes whose first voxel has index `start`."""
        is_near = values[0] > NEAR_LOGIT
        if len(values) > 1:
            is_near |= values[1] > NEAR_VOTES
        box = bounding_box(memory.to_host(is_near))
        if box[0].stop:
            # With one voxel more on each side, interpolation finds the same surface as in the whole image.
            low = np.maximum([part.start - 1 for part in box], 0)
            kept = values[:, *box_between(low, [part.stop + 1 for part in box])]
            self.pieces.setdefault(output, []).append((start + low, memory.to_host(kept).astype(precision)))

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
        return Field(logits, whole[1] if len(whole) > 1 else None, self.nearest_axes, self.memory)
