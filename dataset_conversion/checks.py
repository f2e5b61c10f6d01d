"""Faults that one patient's contours and scan show by themselves. Each is described in a sentence."""

import re
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.metal import largest_metal
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.matching import oversized_unions
from nnunet_pelvic.structures.names import organ_named
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec

PROSTHESIS_CC = 10.0  # in one piece: markers, seeds and most fillings are smaller, and a hip prosthesis is far larger

WRONG_SIDE_MM = 15.0  # how far beyond the body's middle an organ must lie to count as misnamed
SIDE_OF_AN_ORGAN = re.compile("atri|ventri|coronar|heart|liver|hepat|colon", re.IGNORECASE)  # and not of the body

SHORT_GAP_MM = 7.0
LONG_GAP_MM = 20.0  # an organ that winds may well leave these slices and come back
TAPERED = 0.25  # of the median section: a piece that ends this small has ended by itself
SECTION_OF_BONE_HU = 130  # a section's mean, with its marrow
JOINT_SHARE = 0.6

COLLAPSE = 0.4  # of the section on the slice before
COLLAPSE_FROM_CM2 = 7.0
COLLAPSE_GOES_ON_MM = 15.0  # any organ falls off quickly at its end

FAT_HU = (-190, -30)
FAT_SAMPLING_MM = 3.0
BAG_FAT_SHARE = 0.1  # real loops measured up to 0.07, for their faeces, and envelopes around them 0.12 to 0.30
FILLS_ENVELOPE = 0.9  # DSC


def sections_cm2(mask: Mask) -> NDArray[np.float64]:
    """The area on each slice of the mask's box."""
    return np.count_nonzero(mask.voxels, axis=(1, 2)) * (mask.grid.spacing[1] * mask.grid.spacing[2] / 100)


def level_mm(mask: Mask, index: int) -> float:
    """The z of one of the grid's slices, at the mask."""
    return float(mask.grid.to_patient((index, *mask.start[1:]))[2])


def wrong_sides(masks: Mapping[str, Mask], protocol: Protocol, ct: Volume) -> dict[tuple[str, ...], str]:
    """The pairs and the single organs that lie on the other side than their names say."""
    found: dict[tuple[str, ...], str] = {}
    settled = set()
    for left, right in protocol.pairs:
        if left not in masks or right not in masks:
            continue
        apart = masks[left].centre[0] - masks[right].centre[0]
        if abs(apart) > WRONG_SIDE_MM:  # or else both may be drawn on one organ
            settled |= {left, right}
        if apart < -WRONG_SIDE_MM:
            found[left, right] = f"{left} lies to the patient's right of {right}: left and right are swapped."
    for name, mask in masks.items():
        side = protocol[name].side
        if side is None or name in settled or SIDE_OF_AN_ORGAN.search(name):
            continue
        leftwards = _left_of_middle_mm(mask, ct)
        if (leftwards if side == "right" else -leftwards) > WRONG_SIDE_MM:
            found[(name,)] = f"{name} does not lie on the patient's {side}: left and right may be swapped."
    return found


def _left_of_middle_mm(mask: Mask, ct: Volume) -> float:
    """How far the mask lies to the left of the middle of the body on its own slices."""
    from nnunet_pelvic.geometry.body import body_mask

    body = body_mask(ct.crop((mask.box[0], slice(None), slice(None))))
    return 0.0 if body.empty else float(mask.centre[0] - body.centre[0])


def skipped_slices(mask: Mask, spec: StructureSpec, ct: Volume) -> tuple[int, ...]:
    """The empty slices between two contoured ones, unless they part two pieces."""
    sections = sections_cm2(mask)
    used = np.flatnonzero(sections)
    winds = spec.organ is not None and spec.organ.irregular
    skipped: list[int] = []
    for gap in np.flatnonzero(np.diff(used) > 1):
        below, above = used[gap : gap + 2]
        empty = range(below + 1, above)
        length_mm = len(empty) * mask.grid.spacing[0]
        short = len(empty) == 1 or length_mm <= SHORT_GAP_MM
        tapered = max(sections[below], sections[above]) < TAPERED * np.median(sections[used])
        overlap = _dsc(mask.voxels[below], mask.voxels[above])
        if not winds:
            goes_on = short or overlap > 0
        elif short:
            goes_on = overlap > 0
        else:
            goes_on = overlap > 0.5 and length_mm <= LONG_GAP_MM
        if goes_on and not tapered and not _is_joint(mask, ct, below, above):
            skipped += empty
    return tuple(index + mask.start[0] for index in skipped)


def _is_joint(mask: Mask, ct: Volume, below: int, above: int) -> bool:
    """Whether soft tissue, such as a disc, parts two bones between these slices of the mask's box."""
    footprint = mask.voxels[below] | mask.voxels[above]
    values = ct.array[mask.box]
    bone = min(values[index][mask.voxels[index]].mean() for index in (below, above))
    between = values[below + 1 : above, footprint].mean()
    return bool(bone > SECTION_OF_BONE_HU and between < JOINT_SHARE * bone)


def _dsc(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> float:
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))


def collapse(mask: Mask, spec: StructureSpec) -> str | None:
    """Where a contour loses most of its area from one slice to the next, although the organ goes on."""
    if spec.organ and spec.organ.irregular:
        return None
    sections = sections_cm2(mask)
    large = np.flatnonzero(sections >= max(COLLAPSE_FROM_CM2, sections.max() / 2))
    for index in large:
        for step, rest in ((1, sections[index + 1 :]), (-1, sections[:index][::-1])):
            if len(rest) * mask.grid.spacing[0] < COLLAPSE_GOES_ON_MM:
                continue
            drops = 0 < rest[0] < COLLAPSE * sections[index]
            recovers = rest.max() > 2 * rest[: rest.argmax() + 1].min()
            if drops and (spec.organ or recovers):  # an organ that we do not know may branch
                return (
                    f"{spec.name} collapses from {sections[index]:.1f} to {rest[0]:.1f} cm2 from one slice to the "
                    f"next, at z = {level_mm(mask, mask.start[0] + int(index) + step):.1f} mm."
                )
    return None


def bags(masks: Mapping[str, Mask], protocol: Protocol, ct: Volume, absent: Collection[str]) -> dict[str, str]:
    """The structures that mean bowel loops, and whose own contours are envelopes around them."""
    envelopes = [name for name in masks if protocol[name].organ in map(organ_named, ("Spc_Bowel", "Bag_Bowel"))]
    oversized = oversized_unions(masks, protocol, absent)
    found = {}
    for name, mask in masks.items():
        if not means_loops(protocol[name]):
            continue
        filled = [other for other in envelopes if _overlap(mask, masks[other]) > FILLS_ENVELOPE]
        fat = _fat_share(mask, ct)
        if name in oversized:
            evidence = f"is {oversized[name]:.1f} times as large as its parts together"
        elif filled:
            evidence = f"fills all of {filled[0]}"
        elif fat > BAG_FAT_SHARE:
            evidence = f"is {fat:.0%} solid fat"
        else:
            continue
        found[name] = f"{name} means bowel loops, but its contour {evidence}, as a bag does."
    return found


def means_loops(spec: StructureSpec) -> bool:
    """Whether a structure is bowel loops. A bare "Bowel" is, if it has parts or an alias that says so."""
    if spec.organ is None or not spec.organ.loops:
        return False
    named = filter(None, map(organ_named, spec.aliases))
    return spec.organ.name != "Bowel" or spec.name != "Bowel" or bool(spec.union_of) or any(o.loops for o in named)


def _overlap(first: Mask, second: Mask) -> float:
    box = Mask.union([first, second]).box
    return _dsc(first.within(box), second.within(box))


def _fat_share(mask: Mask, ct: Volume) -> float:
    """How much of a mask's inside is fat amid fat, which neither its rim nor mottled faeces are."""
    rows, columns = (max(round(FAT_SAMPLING_MM / pixel), 1) for pixel in ct.grid.spacing[1:])
    values = ct.array[mask.box][:, ::rows, ::columns]
    inside = _inner(mask.voxels[:, ::rows, ::columns])
    fat = _inner((values > FAT_HU[0]) & (values < FAT_HU[1]))
    return float(fat[inside].mean()) if inside.any() else 0.0


def _inner(voxels: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The voxels whose four neighbours in the slice are set too, without the array's rim."""
    above_and_below = voxels[:, :-2, 1:-1] & voxels[:, 2:, 1:-1]
    left_and_right = voxels[:, 1:-1, :-2] & voxels[:, 1:-1, 2:]
    return voxels[:, 1:-1, 1:-1] & above_and_below & left_and_right


def implant(ct: Volume) -> str | None:
    """A description of the largest piece of metal in the body, if it has the size of a prosthesis."""
    piece = largest_metal(ct, PROSTHESIS_CC)
    if piece is None:
        return None
    x, _, z = piece.centre
    return (
        f"{piece.volume_cc:.0f} cc of metal in one piece at x = {x:.0f} mm, z = {z:.0f} mm (a prosthesis or the like)"
    )
