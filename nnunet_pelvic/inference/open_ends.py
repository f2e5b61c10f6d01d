"""Where a structure with an open end is cut. Past that, no training contour constrained the network."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.model.levels import (
    LANDMARK_SHARE,
    OUTWARDS,
    SITE,
    Landmarks,
    heights_in,
    landmarks_of,
    slice_heights,
)
from nnunet_pelvic.model.profile import Profile, StructureProfile
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.names import PLANNING_AID, plain
from nnunet_pelvic.structures.protocol import End, Protocol, StructureSpec

log = logging.getLogger(__name__)

PAST_TARGET_MM = 20.0
PAST_TRAINING_MM = 20.0  # how far a target may draw an end past the longest training contour
TARGET_KINDS = ("PTV", "CTV")  # the first that the patient has; a GTV alone says too little of what will be treated


@dataclass(frozen=True, eq=False)
class Target:
    """What is to be treated. One that the user `named` decides the top of every structure, and nothing else."""

    mask: Mask
    named: bool = False


class Cut(Table):
    """Nothing past `z_mm` is delivered.

    Attributes:
        rule: "target" is 2 cm past the target; "training" is the level at which the training contours ended.
        short_mm: How far this is from 2 cm past the target, if the model has learnt nothing so far out.
    """

    end: End
    z_mm: float
    rule: Literal["target", "training"]
    short_mm: float = 0.0

    def __str__(self) -> str:
        side = "above" if self.end == "superior" else "below"
        reason = f"2 cm {side} the target" if self.rule == "target" else "as trained"
        return f"Cut {side} z = {self.z_mm:g} mm, {reason}."


def find_target(case: CaseSource, grid: Grid, name: str | None = None) -> Target | None:
    """The ROI of this name, or else all of the patient's PTVs, or else all CTVs."""
    if name is not None:
        return Target(_named_roi(case, grid, name), named=True)
    try:
        return _all_targets(case, grid)
    except InputError as error:
        log.warning("%s: Open ends are cut as trained, because the target cannot be read. %s", case.name, error)
        return None


def _all_targets(case: CaseSource, grid: Grid) -> Target | None:
    structures = case.structures()
    for roi, cause in case.unreadable().items():
        if _kind_by_name(roi):  # the others may be only part of the target
            raise InputError(cause)
    for kind in TARGET_KINDS:
        masks = [structure.shape.on(grid) for structure in structures if _is_target(structure, kind)]
        if any(not mask.empty for mask in masks):
            return Target(Mask.union(masks))
    return None


def _kind_by_name(name: str) -> str | None:
    return next((kind for kind in TARGET_KINDS if plain(name).startswith(kind.lower())), None)


def _is_target(structure: Structure, kind: str) -> bool:
    is_of_kind = kind in (structure.kind, _kind_by_name(structure.name))
    return is_of_kind and not PLANNING_AID.search(plain(structure.name))


def _named_roi(case: CaseSource, grid: Grid, name: str) -> Mask:
    drawn = [structure for structure in case.structures() if not structure.shape.empty]
    matches = [s for s in drawn if s.name == name] or [s for s in drawn if plain(s.name) == plain(name)]
    masks = [structure.shape.on(grid) for structure in matches]
    if len(masks) != 1 or masks[0].empty:
        names = ", ".join(structure.name for structure in drawn) or "none"
        raise InputError(f"{case.path} has no single ROI {name!r} to cut above. Name one of its ROIs: {names}.")
    return masks[0]


def find_cuts(
    protocol: Protocol,
    profile: Profile | None,
    masks: Mapping[str, Mask],
    target: Target | None,
    site_height: float | None,
) -> dict[str, list[Cut]]:
    """The cuts of each structure that was found. Without a profile, only a target gives any.

    Args:
        masks: The structures as the network drew them, on any canonical grids.
        site_height: The z of the atlas's centre in this patient, if it was found.
    """
    learnt = profile.structures if profile else {}
    found = {name: mask for name, mask in masks.items() if not mask.empty}
    landmarks = {} if site_height is None else {SITE: site_height}
    for name in found.keys() & learnt.keys():
        if found[name].volume_cc >= LANDMARK_SHARE * learnt[name].volume_cc[0]:
            landmarks |= landmarks_of(protocol[name], found[name])
    cuts = {}
    for name, mask in found.items():
        spec = protocol[name]
        ends = (_cut(spec, end, mask, learnt.get(name), landmarks, target) for end in spec.open_ends)
        cuts[name] = [cut for cut in ends if cut]
    return cuts


def _cut(
    spec: StructureSpec,
    end: End,
    mask: Mask,
    seen: StructureProfile | None,
    landmarks: Landmarks,
    target: Target | None,
) -> Cut | None:
    outwards = OUTWARDS[end]

    def at(reach: float, rule: Literal["target", "training"], short_mm: float = 0.0) -> Cut:
        return Cut(end=end, z_mm=round(outwards * reach, 2), rule=rule, short_mm=round(short_mm))

    # From here on, heights count outwards: the greater one gives the longer structure.
    asked = _past_target(target, end, mask)
    if seen is None:
        return None if asked is None else at(asked, "target")
    usual, furthest = _learnt_reach(spec, end, mask, seen, landmarks)
    if target is None or asked is None:
        return at(usual, "training")
    if spec.is_serial and usual > asked and not target.named:
        return at(usual, "training")
    limit = furthest + PAST_TRAINING_MM
    if asked > limit:
        return at(limit, "training", short_mm=asked - limit)
    return at(asked, "target")


def _past_target(target: Target | None, end: End, mask: Mask) -> float | None:
    """2 cm past the target, counted outwards; None if there is no target that concerns this end."""
    if target is None or (target.named and end != "superior"):
        return None
    outwards = OUTWARDS[end]
    grid, slices = target.mask.grid, target.mask.box[0]
    edges = outwards * slice_heights(grid)[slices] + grid.thicknesses[slices] / 2
    reach = edges.max() + PAST_TARGET_MM
    begins = (outwards * slice_heights(mask.grid)[mask.box[0]]).min()
    if begins > reach and not target.named:
        return None  # the structure lies wholly elsewhere, and would vanish
    return float(reach)


def _learnt_reach(
    spec: StructureSpec, end: End, mask: Mask, seen: StructureProfile, landmarks: Landmarks
) -> tuple[float, float]:
    """Where training contours usually ended in such a patient, and where the longest did; both counted outwards."""
    outwards = OUTWARDS[end]
    level = seen.levels.get(end)
    located = level.locate(landmarks) if level else None
    if level and located is not None:
        usual = outwards * located
        return usual + (level.long_mm if spec.is_serial else 0), usual + level.furthest_mm
    own = heights_in(mask)
    if len(spec.open_ends) == 2:
        longest = outwards * own["middle"] + seen.longest_mm / 2
    else:
        longest = outwards * own["bottom" if end == "superior" else "top"] + seen.longest_mm
    return longest, longest
