"""From a clinic's ROI names to a protocol's structures."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache

import numpy as np

from nnunet_pelvic.case import Sex, Structure
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.names import keys, organ_named, plain, side_of, spellings, word_runs
from nnunet_pelvic.structures.protocol import Protocol

# How closely an ROI's name fits a structure; of several ROIs, the closest is used.
OWN_NAME, ALIAS, RESPELT, COMMON_NAME, STAND_IN = range(5)
LARGER_THAN_PARTS = 1.5  # a union's own contour over this many times its parts is probably something else


@lru_cache(maxsize=16)
def _spellings(protocol: Protocol) -> dict[str, tuple[str, int]]:
    """Every spelling that means one of the structures, with that structure and its closeness."""
    claims = defaultdict(list)
    for spec in protocol.structures:
        organ = organ_named("External" if spec.outline else spec.name)
        for spelling in organ.same if organ else ():
            claims[spelling].append(spec.name)
    table = {spelling: (names[0], COMMON_NAME) for spelling, names in claims.items() if len(names) == 1}
    for spec in protocol.structures:
        table |= {spelling: (spec.name, RESPELT) for name in (spec.name, *spec.aliases) for spelling in spellings(name)}
    return table


def _match(roi: str, protocol: Protocol) -> tuple[str, int] | None:
    table = _spellings(protocol)
    found = next((table[key] for key in keys(roi) if key in table), None)
    if found is None:
        return None
    name, closeness = found
    if roi == name:
        return name, OWN_NAME
    meant = organ_named(name)
    if meant and organ_named(roi) not in (None, meant) and not meant.near.isdisjoint(keys(roi)):
        return name, STAND_IN  # an alias joins two organs, such as the bowel bag and the cavity
    return name, ALIAS if roi in protocol[name].aliases else closeness


def match_name(roi: str, protocol: Protocol) -> str | None:
    """The structure that an ROI name means, if any. Nothing is matched for being merely similar."""
    found = _match(roi, protocol)
    return found[0] if found else None


def stands_in(roi: str, protocol: Protocol) -> bool:
    """Whether an ROI names a similar organ, which only an alias makes the same."""
    found = _match(roi, protocol)
    return found is not None and found[1] == STAND_IN


def suggest(roi: str, protocol: Protocol) -> list[str]:
    """Structures that an unmatched ROI name resembles, for a person to decide on."""
    table, side = _spellings(protocol), side_of(roi)
    longest = next((run for run in word_runs(roi) if run in table and len(run) > 3), None)
    found = [table[longest][0]] if longest else []
    for spec in protocol.structures:
        if (organ := organ_named(spec.name)) and not organ.near.isdisjoint(keys(roi)):
            found.append(spec.name)
    found = found or [table[close][0] for close in get_close_matches(plain(roi), table, 3, cutoff=0.8)]
    return [name for name in dict.fromkeys(found) if side is None or protocol[name].side in (None, side)]


@dataclass(frozen=True)
class Matches:
    """Which of one case's ROIs stands for which structure. Empty ROIs take no part.

    Attributes:
        chosen: The ROI of each structure that has one, in the protocol's order.
        unmatched: Names of the ROIs that mean no structure.
        notes: One sentence for each doubt, to be shown to the user.
    """

    chosen: dict[str, Structure]
    unmatched: tuple[str, ...]
    notes: tuple[str, ...]


def match_structures(structures: Iterable[Structure], protocol: Protocol) -> Matches:
    """Choose an ROI for each structure.

    Of several, the structure's exact name wins, then an exact alias, then another spelling of either, then a common
    name, then an alias that names a similar organ. If the best ones tie and differ in shape, none is chosen.
    """
    candidates, unmatched, chosen, notes = defaultdict(list), [], {}, []
    for structure in structures:
        if structure.shape.empty:
            continue
        if found := _match(structure.name, protocol):
            candidates[found[0]].append((found[1], structure))
        else:
            unmatched.append(structure.name)
    for name in (spec.name for spec in protocol.structures if spec.name in candidates):
        closest = min(closeness for closeness, _ in candidates[name])
        best, *rivals = (structure for closeness, structure in candidates[name] if closeness == closest)
        if all(_same_shape(best, rival) for rival in rivals):
            chosen[name] = best
        if len(candidates[name]) > 1:
            listed = " and ".join(repr(structure.name) for _, structure in candidates[name])
            outcome = f"{best.name!r} is used" if name in chosen else "none is used. Make the right one its only alias"
            notes.append(f"The ROIs {listed} each match {name}; {outcome}.")
    return Matches(chosen, tuple(unmatched), tuple(notes))


def _same_shape(first: Structure, second: Structure) -> bool:
    def arrays(structure: Structure) -> Sequence:
        shape = structure.shape
        return (shape.start, shape.voxels) if isinstance(shape, Mask) else shape.polygons

    ours, theirs = arrays(first), arrays(second)
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def absent_structures(
    structures: Iterable[Structure],
    protocol: Protocol,
    *,
    sex: Sex | None = None,
    stated: Collection[str] = (),
    unreadable: Collection[str] = (),
) -> tuple[str, ...]:
    """The learnt structures that a scan does not hold, as against those that nobody contoured.

    They are the `stated` ones, the organs of the other `sex`, and those with an empty ROI if the protocol says that
    this means absent. A drawn contour always wins, even one of the `unreadable` ROIs. A union is absent if and only
    if all its parts are.
    """
    rois = [(name, roi) for roi in structures if (name := match_name(roi.name, protocol))]
    drawn = {name for name, roi in rois if not roi.shape.empty}
    drawn.update(filter(None, (match_name(roi, protocol) for roi in unreadable)))
    other_sex = {spec.name for spec in protocol.learnt if sex and spec.only_in not in (None, sex)}
    if not other_sex.isdisjoint(drawn):  # the recorded sex does not describe this patient's organs
        other_sex = set()
    claimed = {*stated, *other_sex}
    claimed |= {part for name in claimed for part in protocol.parts(name)}
    if protocol.empty_masks == "absent":
        claimed |= {name for name, roi in rois if roi.shape.empty}
    absent: set[str] = set()
    for spec in protocol.parts_first:
        lacking = absent.issuperset(spec.union_of) if spec.union_of else spec.name in claimed
        if lacking and spec.name not in drawn:
            absent.add(spec.name)
    return tuple(name for name in protocol.names if name in absent)


@dataclass(frozen=True)
class ProtocolMasks(Matches):
    """Attributes:
    masks: The structures that are there, none of them empty, in the protocol's order.
    unknown: The learnt structures that are neither there nor absent: not contoured, or a union with such a part and
        no contour of its own.
    own: The mask of each structure's own ROI, without its parts.
    """

    masks: dict[str, Mask]
    unknown: tuple[str, ...]
    own: dict[str, Mask]


def protocol_masks(
    structures: Iterable[Structure],
    protocol: Protocol,
    grid: Grid,
    *,
    outline: bool = True,
    absent: Collection[str] = (),
) -> ProtocolMasks:
    """One case's masks on `grid` under the protocol's names. A union is its own contour together with its parts.

    Args:
        outline: Whether to fill the body outline too, which is the slowest by far.
        absent: What `absent_structures` gave. A union is whole without these parts.
    """
    skipped = [spec.name for spec in protocol.structures if spec.outline and not outline]
    matches = match_structures((s for s in structures if match_name(s.name, protocol) not in skipped), protocol)
    own = {}
    notes = list(matches.notes)
    for name, roi in matches.chosen.items():
        mask = roi.shape.on(grid)
        if mask.empty:
            notes.append(f"The ROI {roi.name!r} covers no voxel of the scan, so it counts as not contoured.")
        else:
            own[name] = mask
    masks = with_unions(own, protocol, absent)
    for name, ratio in oversized_unions(own, protocol, absent).items():
        notes.append(
            f"The ROI {matches.chosen[name].name!r} is {ratio:.1f} times as large as "
            f"{' and '.join(protocol[name].union_of)} together. Check that it means {name} as the protocol defines it."
        )
    unknown = tuple(name for name in protocol.names if name not in masks and name not in absent)
    return ProtocolMasks(matches.chosen, matches.unmatched, tuple(notes), masks, unknown, own)


def whole_structures(drawn: Collection[str], protocol: Protocol, absent: Collection[str] = ()) -> list[str]:
    """The structures that are `drawn`, and the unions whose parts all are, or are `absent`; in the protocol's order."""
    whole = set(drawn)
    for spec in protocol.parts_first:
        present = [part for part in spec.union_of if part not in absent]
        if present and whole.issuperset(present):
            whole.add(spec.name)
    return [spec.name for spec in protocol.structures if spec.name in whole]


def with_unions(own: Mapping[str, Mask], protocol: Protocol, absent: Collection[str] = ()) -> dict[str, Mask]:
    """The mask of each of the `whole_structures`: its own contour together with those of its parts."""
    masks = {}
    for name in whole_structures(own, protocol, absent):
        pieces = [own[piece] for piece in (name, *protocol.parts(name)) if piece in own]
        masks[name] = Mask.union(pieces) if len(pieces) > 1 else pieces[0]
    return masks


def oversized_unions(own: Mapping[str, Mask], protocol: Protocol, absent: Collection[str] = ()) -> dict[str, float]:
    """The unions whose own contour is far larger than all their parts together, each with that ratio."""
    ratios = {}
    for union in (name for name in own if protocol[name].union_of):
        parts = {name: own[name] for name in protocol.parts(union) if name in own}
        built = with_unions(parts, protocol, absent).get(union)
        if built:
            ratios[union] = Mask.union([own[union], built]).volume_cc / built.volume_cc
    return {name: ratio for name, ratio in ratios.items() if ratio > LARGER_THAN_PARTS}
