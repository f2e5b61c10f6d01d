"""What a model may leave undone, and the record of the check that allowed it."""

from typing import Literal

import numpy as np

from nnunet_pelvic.schema import Table

Precision = Literal["float32", "float16", "bfloat16", "int8"]
Tiles = Literal["fitted", "planned", "needed", "all"]
TILES_IN_WORDS: dict[Tiles, str] = {
    "fitted": "tiles fitted to the organs",
    "planned": "tiles of the planned size, placed on the organs",
    "needed": "those of nnU-Net's tiles that can hold an organ",
    "all": "all of nnU-Net's tiles",
}


class ShortCuts(Table):
    """They are the same on every device.

    Attributes:
        largest_tile: The voxels of the largest fitted tile.
        settled: No further fold is run for a structure that the last one changed by less than this, in DSC.
    """

    tiles: Tiles
    largest_tile: int | None = None
    settled: float = 0.0

    def __str__(self) -> str:
        return TILES_IN_WORDS[self.tiles] + (", and no more folds than a structure needs" if self.settled else "")


NO_SHORT_CUTS = ShortCuts(tiles="all")


class Trial(Table):
    """One way to run a model, against all of nnU-Net's tiles in float.

    Attributes:
        agreement: Each structure's DSC between the two, pooled over the patients. One that neither drew is left out.
        loss: The DSC against a clinician that each is expected to lose by that.
    """

    short_cuts: ShortCuts
    precision: Precision
    agreement: dict[str, float]
    loss: dict[str, float]
    passed: bool

    def __str__(self) -> str:
        if not self.agreement:
            return f"{self.precision} with {self.short_cuts} could not be checked, since no structure was found"
        worst = min(self.agreement, key=self.agreement.__getitem__)
        return (
            f"{self.precision} with {self.short_cuts} {'passed' if self.passed else 'failed'}: DSC "
            f"{np.mean(list(self.agreement.values())):.3f} against `--exact`, least for {worst} "
            f"({self.agreement[worst]:.3f})"
        )


class Proof(Table):
    """Attributes:
    patients: How many were checked. INT8 was not calibrated on any of them.
    offered: How many there were to choose from. One alone allows no INT8.
    unseen: How many of those no fold had trained on.
    trials: From the quickest on, up to the first that passed.
    """

    patients: int
    offered: int
    unseen: int
    calibrated_on: int
    trials: tuple[Trial, ...]
