"""One structure as a network saw it."""

from dataclasses import dataclass, replace
from typing import Self

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.model.prediction import Field


@dataclass(frozen=True)
class Sighting:
    """Attributes:
    field: Without islands; None if nothing came near to being found.
    islands_cc: The volume of the islands that were removed.
    problem: Why it could not be segmented in full, if so.
    """

    name: str
    field: Field | None
    islands_cc: float = 0.0
    problem: str | None = None

    def seen_within(self, region: Grid, scan: Grid) -> Self:
        """With a problem if the structure touches a face of `region` that is not also the end of the scan."""
        mask = self.field.mask().on(region) if self.field else None
        if mask is None or mask.empty:
            return self
        for part, placed, size, whole in zip(mask.box, scan.box_around(region), region.shape, scan.shape, strict=True):
            if (part.start == 0 and placed.start > 0) or (part.stop == size and placed.stop < whole):
                return replace(self, problem="reaches the edge of the region that was segmented, so it may be cut off")
        return self
