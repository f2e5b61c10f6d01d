"""Collects tiles to calibrate INT8 on, by watching what a model's networks are given while it contours."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.ensemble import Ensemble
from nnunet_pelvic.model.trained import Stage

CALIBRATING_TILES = 2  # of each patient


class Watched:
    """An ensemble's first network, which remembers the tiles that it saw, and the outputs that won a voxel in each."""

    size = 1

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble, self.patch = ensemble, ensemble.patch
        self.memory, self.release = ensemble.memory, ensemble.release
        self.seen: list[tuple[NDArray, set[int]]] = []

    def logits(self, tile: NDArray, member: int) -> Any:
        logits = self.ensemble.logits(tile, member)
        some = logits[:, ::2, ::4, ::4]
        self.seen.append((tile, set(some.argmax(axis=0)[some.max(axis=0) > 0].tolist())))
        return logits

    def most_varied(self) -> list[NDArray]:
        """A few of the tiles since the last call, which between them show as many outputs as they can."""
        chosen: list[NDArray] = []
        shown: set[int] = set()
        while self.seen and len(chosen) < CALIBRATING_TILES:
            merits = [(len(outputs - shown), len(outputs)) for _, outputs in self.seen]
            tile, outputs = self.seen.pop(merits.index(max(merits)))
            chosen.append(tile)
            shown |= outputs
        self.seen.clear()
        return chosen


@dataclass(frozen=True)
class Watching(Segmenter):
    watched: Mapping[Stage, Watched] = field(default_factory=dict)

    def ensemble(self, stage: Stage) -> Ensemble:
        return self.watched.get(stage) or super().ensemble(stage)
