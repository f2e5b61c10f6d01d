"""Where a model is unsure of what it delivers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.quality import DoubtfulSlice
from nnunet_pelvic.inference.trimming import Trimmed
from nnunet_pelvic.model.calibration import soft_dsc
from nnunet_pelvic.model.levels import slice_heights
from nnunet_pelvic.model.prediction import Field

SLICES_TO_CHECK = 3


@dataclass(frozen=True, eq=False)
class Doubt:
    """Attributes:
    soft_dsc: The DSC to expect if the doubt in the logits were the only error.
    voted_dsc: The same, with the folds' disagreement.
    areas_mm2: For each slice of the CT, the area that is expected to be wrong.
    """

    volume_cc: float
    soft_dsc: float
    voted_dsc: float
    areas_mm2: NDArray

    @classmethod
    def of(cls, field: Field | None, trimmed: Trimmed, body: Mask) -> Self:
        """From the network's own grid, on the slices that are delivered and inside the body."""
        heights = slice_heights(body.grid)
        if field is None or trimmed.mask.empty:
            return cls(0, 0, 0, np.zeros(len(heights)))
        logits = field.logits.reoriented()
        own_heights = slice_heights(logits.grid)
        delivered = np.interp(own_heights, heights, trimmed.slices) >= 0.5
        counts = body.on(logits.grid).to_array() & delivered[:, None, None]
        inside = (logits.array > 0) & counts
        belief = voted = expit(logits.array) * counts
        if field.votes is not None:  # a few votes alone are too coarse a scale
            voted = (belief + Volume(field.votes, field.logits.grid).reoriented().array * counts) / 2
        areas = np.abs(inside - voted).sum(axis=(1, 2)) * np.prod(logits.grid.spacing[1:])
        return cls(
            volume_cc=trimmed.mask.volume_cc,
            soft_dsc=soft_dsc(belief, inside),
            voted_dsc=soft_dsc(voted, inside),
            areas_mm2=np.interp(heights, own_heights, areas, left=0, right=0) * trimmed.slices,
        )

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """That of a union that is these parts."""
        volume_cc = sum(part.volume_cc for part in parts)
        shares = np.array([part.volume_cc for part in parts]) / (volume_cc or 1)
        return cls(
            volume_cc=volume_cc,
            soft_dsc=float(shares @ [part.soft_dsc for part in parts]),
            voted_dsc=float(shares @ [part.voted_dsc for part in parts]),
            areas_mm2=np.sum([part.areas_mm2 for part in parts], axis=0),
        )

    def check_first(self, mask: Mask) -> tuple[DoubtfulSlice, ...]:
        """The slices with most doubt, among those of the structure and next to it."""
        if mask.empty:
            return ()
        heights = slice_heights(mask.grid)
        near = np.arange(max(mask.box[0].start - 1, 0), min(mask.box[0].stop + 1, len(heights)))
        worst = near[np.argsort(-self.areas_mm2[near], kind="stable")[:SLICES_TO_CHECK]]
        return tuple(
            DoubtfulSlice(number=k + 1, z_mm=round(heights[k], 2), doubt_mm2=round(float(self.areas_mm2[k]), 1))
            for k in worst.tolist()
            if self.areas_mm2[k] > 0
        )
