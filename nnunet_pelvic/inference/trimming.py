"""What of a network's output is delivered: nothing outside the body or past an open end, and unions with their parts.

`contour` trims logits, and `rtstruct` and `review` trim nnU-Net's labels, by this one rule.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Box, Grid, box_between
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.open_ends import Cut, find_cuts
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.site_check import Located
from nnunet_pelvic.model.levels import OUTWARDS, slice_heights
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.tiling import FLOOR_LOGIT, Placed
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec

OUTSIDE_KINDS = ("EXTERNAL", "BOLUS", "SUPPORT", "FIXATION", "MARKER")
OUTSIDE_NAMES = re.compile("couch|table|bolus", re.IGNORECASE)  # another project's model gives no kinds
SAME_HEIGHT_MM = 0.02


@dataclass(frozen=True, eq=False)
class Trimmed:
    """One structure on the CT's grid.

    Attributes:
        logits: Positive in `mask`; None if that is empty.
        cuts: Those that removed something, each at the last slice that stayed.
        slices: Which of the CT's slices it may have.
        outside_cc: What the network drew outside the body on those slices.
    """

    logits: Placed | None
    mask: Mask
    cuts: tuple[Cut, ...]
    slices: NDArray[np.bool_]
    outside_cc: float = 0.0

    @property
    def note(self) -> str:
        return " ".join(map(str, self.cuts))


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
    _parts: dict[str, Trimmed] = field(default_factory=dict)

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

    def __call__(self, name: str, own: Placed | None) -> Trimmed:
        spec = self.protocol[name]
        pieces = [self._parts[part] for part in spec.union_of]
        if not is_its_parts(name, self.profile):
            pieces.append(self._trim(spec, own))
        trimmed = pieces[0] if len(pieces) == 1 else _joined(pieces, self.body.grid)
        if any(name in other.union_of for other in self.protocol.structures):
            self._parts[name] = trimmed
        return trimmed

    def _trim(self, spec: StructureSpec, placed: Placed | None) -> Trimmed:
        grid = self.body.grid
        heights = slice_heights(grid)
        slices = self.located.covers(heights) if self.located else np.ones(len(heights), bool)
        if placed is None:
            return Trimmed(None, Mask.from_array(np.zeros((0, 0, 0)), grid), (), slices)
        logits, box = placed[0].array, _box(placed)
        inside = logits > 0
        drawn = np.zeros(len(heights), bool)
        drawn[box[0]] = inside.any(axis=(1, 2))
        applied = []
        for cut in self.cuts.get(spec.name, ()):
            past = OUTWARDS[cut.end] * (heights - cut.z_mm) > SAME_HEIGHT_MM
            slices &= ~past
            if (drawn & past).any():
                last = heights[~past][-1 if cut.end == "superior" else 0] if not past.all() else cut.z_mm
                applied.append(cut.model_copy(update={"z_mm": round(float(last), 2)}))
        inside[~slices[box[0]]] = False
        allowed = np.broadcast_to(slices[box[0], None, None], logits.shape)
        if self.keep_in_body and _belongs_in_body(spec):
            allowed = allowed & self.body.within(box)
        outside = Mask.from_array(inside & ~allowed, grid, placed[1])
        mask = Mask.from_array(inside & allowed, grid, placed[1])
        # As far below zero as any logit is above it, so that no outline passes the edge of the last voxel allowed.
        floor = np.float32(min(FLOOR_LOGIT, -logits.max()))
        logits = np.where(allowed | (logits <= 0), logits, floor)
        kept = None if mask.empty else (Volume(logits, placed[0].grid), placed[1])
        return Trimmed(kept, mask, tuple(applied), slices, outside.volume_cc)


def _belongs_in_body(spec: StructureSpec) -> bool:
    return spec.kind not in OUTSIDE_KINDS and not OUTSIDE_NAMES.search(spec.name)


def _box(placed: Placed) -> Box:
    logits, start = placed
    return box_between(start, np.add(start, logits.grid.shape))


def _joined(pieces: Sequence[Trimmed], grid: Grid) -> Trimmed:
    """The greatest logit of all pieces, which is what makes a union contain its parts."""
    cuts = [cut for piece in pieces for cut in piece.cuts]
    outermost = {cut.end: cut for cut in sorted(cuts, key=lambda cut: OUTWARDS[cut.end] * cut.z_mm)}
    present = [piece.logits for piece in pieces if piece.logits]
    logits = None
    if present:
        low = np.min([start for _, start in present], axis=0)
        high = np.max([np.add(start, volume.grid.shape) for volume, start in present], axis=0)
        values = np.full(high - low, min(volume.array.min() for volume, _ in present), np.float32).clip(max=FLOOR_LOGIT)
        for volume, start in present:
            view = values[_box((volume, (start - low).tolist()))]
            np.maximum(view, volume.array, out=view)
        logits = Volume(values, grid.crop(box_between(low, high))), low.tolist()
    return Trimmed(
        logits=logits,
        mask=Mask.union([piece.mask for piece in pieces]),
        cuts=tuple(outermost.values()),
        slices=np.any([piece.slices for piece in pieces], axis=0),
        outside_cc=pieces[-1].outside_cc,
    )
