"""Faults in one patient's contours and scan."""

from collections.abc import Mapping

import numpy as np

from nnunet_pelvic.geometry.metal import largest_metal
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.protocol import Protocol

METAL_CC = (
    10.0  # in one piece; markers, seeds and most fillings are smaller, and a hip prosthesis is several times larger
)
LONE_SIDE_MM = 15.0  # how far beyond the body's middle an organ without its partner must lie to count as misnamed
MAX_SKIPPED_MM = 10.0  # a longer gap, between slices that do not lie above each other, is taken to part two pieces


def swapped_pairs(masks: Mapping[str, Mask], protocol: Protocol) -> list[str]:
    """A sentence for each pair whose left organ lies to the right of its partner."""
    return [
        f"{left} lies to the patient's right of {right}: left and right are swapped."
        for left, right in protocol.pairs
        if left in masks and right in masks and masks[left].centre[0] < masks[right].centre[0]
    ]


def lone_sides(masks: Mapping[str, Mask], protocol: Protocol, ct: Volume) -> list[str]:
    """A sentence for each organ that has no partner to be compared with, and lies on the wrong side of the body."""
    paired = {name for pair in protocol.pairs if all(name in masks for name in pair) for name in pair}
    lone = {name: side for name in masks if name not in paired and (side := protocol[name].side)}
    if not lone:
        return []
    from nnunet_pelvic.geometry.body import body_mask

    body, found = body_mask(ct), []
    for name, side in lone.items():
        box = (masks[name].box[0], *body.box[1:])
        level = Mask.from_array(body.within(box), ct.grid, [part.start for part in box])
        if not level.empty and (level.centre[0] - masks[name].centre[0]) * (1 if side == "left" else -1) > LONE_SIDE_MM:
            found.append(f"{name} does not lie on the patient's {side}: left and right may be swapped.")
    return found


def skipped_slices(mask: Mask) -> list[float]:
    """The z (mm) of each empty slice between two contoured ones."""
    used = np.flatnonzero(mask.voxels.any(axis=(1, 2)))
    planes = mask.grid.planes[mask.box[0]]
    skipped: list[int] = []
    for gap in np.flatnonzero(np.diff(used) > 1):
        below, above = used[gap], used[gap + 1]
        if planes[above] - planes[below] <= MAX_SKIPPED_MM or (mask.voxels[below] & mask.voxels[above]).any():
            skipped += range(below + 1, above)
    return [float(mask.grid.to_patient(np.add(mask.start, (k, 0, 0)))[2]) for k in skipped]


def implant(ct: Volume) -> str | None:
    """A description of the largest piece of metal in the body, if it has the size of a prosthesis."""
    if (piece := largest_metal(ct, METAL_CC)) is None:
        return None
    x, _, z = piece.centre
    return (
        f"{piece.volume_cc:.0f} cc of metal in one piece at x = {x:.0f} mm, z = {z:.0f} mm (a prosthesis or the like)"
    )


def not_hounsfield(ct: Volume) -> list[str]:
    """A sentence if the image has neither air nor fat, as when stored values were exported instead of HU."""
    lowest = ct.array.min()
    return [f"Its CT has no value below {lowest:g}, so it may not be in Hounsfield units."] if lowest >= 0 else []
