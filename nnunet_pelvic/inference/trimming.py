"""What of a network's output is delivered: nothing outside the body or past an open end, and unions with their parts.

`contour` trims logits, and `rtstruct` and `review` trim nnU-Net's labels, by this one rule.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Box, Grid, box_between
from nnunet_pelvic.geometry.trace import trace
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.open_ends import Cut, find_cuts
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.site_check import Located
from nnunet_pelvic.model.levels import OUTWARDS, slice_heights
from nnunet_pelvic.model.prediction import FLOOR_LOGIT, Field, Placed
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec

OUTSIDE_KINDS = ("EXTERNAL", "BOLUS", "SUPPORT", "FIXATION", "MARKER")
OUTSIDE_NAMES = re.compile("couch|table|bolus", re.IGNORECASE)  # another project's model gives no kinds
SAME_HEIGHT_MM = 0.02
SLAB_VOXELS = 48_000_000  # of the CT at a time, so that the logits of a scan of thin slices fit in memory


@dataclass(frozen=True, eq=False)
class Trimmed:
    """One structure on the CT's grid.

    Attributes:
        contours: Smooth outlines of `mask`, if they were asked for.
        cuts: Those that removed something, each at the last slice that stayed.
        slices: Which of the CT's slices it may have.
        outside_cc: What the network drew outside the body on those slices.
    """

    mask: Mask
    contours: Contours | None
    cuts: tuple[Cut, ...]
    slices: NDArray[np.bool_]
    outside_cc: float = 0.0

    @property
    def note(self) -> str:
        return " ".join(map(str, self.cuts))


@dataclass(frozen=True, eq=False)
class _Source:
    """One output of the network, and where it may count."""

    field: Field
    slices: NDArray[np.bool_]
    cuts: list[Cut]
    in_body: bool


def is_its_parts(name: str, profile: Profile | None) -> bool:
    """Whether training showed a union to hold nothing else. Its own output is then not used."""
    seen = profile.structures.get(name) if profile else None
    return bool(seen and seen.is_its_parts)


@dataclass
class Trimmer:
    """Give it one patient's structures, each union after its parts.

    Attributes:
        located: Where the model's site lies in the patient, if that is known.
        keep_in_body: False only to reproduce what nnU-Net gives for another project's model.
    """

    protocol: Protocol
    profile: Profile | None
    body: Mask
    cuts: Mapping[str, Sequence[Cut]]
    located: Located | None = None
    keep_in_body: bool = True
    _sources: dict[str, list[_Source]] = field(default_factory=dict)

    @classmethod
    def for_patient(
        cls,
        patient: Patient,
        protocol: Protocol,
        profile: Profile | None,
        uncut: Mapping[str, Mask],
        located: Located | None,
    ) -> Self:
        """`uncut` holds the structures as the network drew them. A site in doubt is no guide."""
        sure = located if located and located.is_sure else None
        cuts = find_cuts(protocol, profile, uncut, patient.target, sure.height if sure else None)
        return cls(protocol, profile, patient.body, cuts, sure)

    def __call__(self, name: str, own: Field | None, *, smooth: bool = False) -> Trimmed:
        spec, grid = self.protocol[name], self.body.grid
        sources = [source for part in spec.union_of for source in self._sources[part]]
        if own and not is_its_parts(name, self.profile):
            sources.append(self._source(spec, own))
        self._sources[name] = sources
        masks = [Mask.from_array(np.zeros((0, 0, 0)), grid)]
        polygons: list[NDArray] = []
        outside_cc = 0.0
        step = max(SLAB_VOXELS // (grid.shape[1] * grid.shape[2]), 1)
        for first in range(0, grid.shape[0], step):
            pieces = [self._on_slab(source, first, first + step) for source in sources]
            outside_cc += sum(removed_cc for _, removed_cc in pieces)
            joined = _greatest([placed for placed, _ in pieces if placed], grid)
            if joined:
                logits, start = joined
                masks.append(Mask.from_array(logits.array > 0, grid, start))
                polygons += trace(logits).polygons if smooth else ()
        cuts = sorted((cut for source in sources for cut in source.cuts), key=lambda cut: OUTWARDS[cut.end] * cut.z_mm)
        outermost = {cut.end: cut for cut in cuts}
        return Trimmed(
            mask=Mask.union(masks),
            contours=Contours(tuple(polygons)) if smooth else None,
            cuts=tuple(outermost.values()),
            slices=np.any([np.zeros(grid.shape[0], bool), *(source.slices for source in sources)], axis=0),
            outside_cc=outside_cc,
        )

    def _source(self, spec: StructureSpec, own: Field) -> _Source:
        heights = slice_heights(self.body.grid)
        slices = self.located.covers(heights) if self.located else np.ones(len(heights), bool)
        applied = []
        for cut in self.cuts.get(spec.name, ()):
            outwards = OUTWARDS[cut.end]
            is_past = outwards * (heights - cut.z_mm) > SAME_HEIGHT_MM
            slices &= ~is_past
            drawn = slice_heights(own.logits.grid)[(own.logits.array > 0).any(axis=(1, 2))]
            reaches = (outwards * (drawn - cut.z_mm) > -own.logits.grid.spacing[0] / 2).any()
            if reaches and is_past.any() and not is_past.all():
                last = outwards * (outwards * heights[~is_past]).max()
                applied.append(cut.model_copy(update={"z_mm": round(float(last), 2)}))
        return _Source(own, slices, applied, self.keep_in_body and belongs_in_body(spec))

    def _on_slab(self, source: _Source, first: int, stop: int) -> tuple[Placed | None, float]:
        """The logits that count on these slices of the CT, and the cc that were drawn outside the body there."""
        grid = self.body.grid
        allowed = first + np.flatnonzero(source.slices[first:stop])
        if not allowed.size:
            return None, 0.0
        placed = source.field.on(grid.crop((slice(allowed[0], allowed[-1] + 1), slice(None), slice(None))))
        if placed is None:
            return None, 0.0
        logits, start = placed[0], np.add(placed[1], (allowed[0], 0, 0)).tolist()
        if not source.in_body:
            return (logits, start), 0.0
        outside = (logits.array > 0) & ~self.body.within(_box(start, logits))
        if not outside.any():
            return (logits, start), 0.0
        # As far below zero as any logit is above it, so that no outline passes the edge of the last voxel allowed.
        floor = np.float32(min(FLOOR_LOGIT, -logits.array.max()))
        kept = Volume(np.where(outside, floor, logits.array), logits.grid)
        return (kept, start), Mask.from_array(outside, grid, start).volume_cc


def belongs_in_body(spec: StructureSpec) -> bool:
    return spec.kind not in OUTSIDE_KINDS and not OUTSIDE_NAMES.search(spec.name)


def _box(start: ArrayLike, logits: Volume) -> Box:
    return box_between(start, np.add(start, logits.grid.shape))


def _greatest(pieces: Sequence[Placed], grid: Grid) -> Placed | None:
    """The greatest logit of all pieces, which is what makes a union contain its parts."""
    if len(pieces) < 2:
        return pieces[0] if pieces else None
    low = np.min([start for _, start in pieces], axis=0)
    high = np.max([np.add(start, logits.grid.shape) for logits, start in pieces], axis=0)
    floor = min(FLOOR_LOGIT, *(logits.array.min() for logits, _ in pieces))
    values = np.full(high - low, floor, np.float32)
    for logits, start in pieces:
        view = values[_box(start - low, logits)]
        np.maximum(view, logits.array, out=view)
    return Volume(values, grid.crop(box_between(low, high))), low.tolist()
