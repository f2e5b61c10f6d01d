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
from nnunet_pelvic.model.levels import slice_heights
from nnunet_pelvic.model.tiling import Field

SLICES_TO_CHECK = 3


@dataclass(frozen=True, eq=False)
class Doubt:
    """Attributes:
    agreed_cc: The part of the delivered volume that the model expects to be right.
    believed_cc: The volume that it expects the structure to have.
    areas_mm2: For each slice of the CT, the area that it expects to be wrong.
    """

    delivered_cc: float
    agreed_cc: float
    believed_cc: float
    areas_mm2: NDArray

    @classmethod
    def of(cls, field: Field | None, trimmed: Trimmed, body: Mask) -> Self:
        """From the network's own grid, on the slices that are delivered and inside the body."""
        heights = slice_heights(body.grid)
        if field is None or trimmed.mask.empty:
            return cls(0, 0, 0, np.zeros(len(heights)))
        belief = expit(field.logits.array)
        if field.votes is not None:
            belief = (belief + field.votes) / 2  # a few votes alone are too coarse a scale
        belief = Volume(belief, field.logits.grid).reoriented()
        grid = belief.grid
        own_heights = slice_heights(grid)
        delivered = np.interp(own_heights, heights, trimmed.slices) >= 0.5
        counts = body.on(grid).to_array() & delivered[:, None, None]
        inside = (field.logits.reoriented().array > 0) & counts
        believed = belief.array * counts
        areas = np.abs(inside - believed).sum(axis=(1, 2)) * grid.spacing[1] * grid.spacing[2]
        voxel_cc = float(np.prod(grid.spacing)) / 1000
        return cls(
            delivered_cc=float(inside.sum()) * voxel_cc,
            agreed_cc=float(believed[inside].sum()) * voxel_cc,
            believed_cc=float(believed.sum()) * voxel_cc,
            areas_mm2=np.interp(heights, own_heights, areas, left=0, right=0) * trimmed.slices,
        )

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """That of a union that is these parts."""
        return cls(
            delivered_cc=sum(part.delivered_cc for part in parts),
            agreed_cc=sum(part.agreed_cc for part in parts),
            believed_cc=sum(part.believed_cc for part in parts),
            areas_mm2=np.sum([part.areas_mm2 for part in parts], axis=0),
        )

    @property
    def soft_dsc(self) -> float:
        """The DSC to expect if this doubt were the only error."""
        return 2 * self.agreed_cc / (self.delivered_cc + self.believed_cc) if self.delivered_cc else 0.0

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
