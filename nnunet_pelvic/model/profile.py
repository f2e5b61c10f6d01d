"""What a model's training patients were like: the yardstick for quality flags, and the guide to the refined region."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

import cc3d
import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Triple, triple
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.protocol import Protocol

FORMAT_VERSION = 1
PROFILE_FILE = "profile.json"
ONE_PIECE_SHARE = 0.97  # of a structure's voxels in its largest piece
ONE_PIECE_CASES = 0.85  # of the training cases
# These wind in and out of a scan, or are several bones, however the training cases happen to look.
NEVER_ONE_PIECE = re.compile("bowel|colon|sigmoid|intestin|duoden|jejun|ileum|darm|tarm|marrow", re.IGNORECASE)
DEFAULT_LANDMARKS = 3


class Measurement(Table):
    """One structure of one patient. Positions are patient coordinates in mm."""

    slices: tuple[int, int]
    volume_cc: float
    centre: Triple
    low: Triple
    high: Triple
    largest_piece: float
    section: Triple


class StructureProfile(Table):
    """Attributes:
    section: The least and greatest size of the body (see `sections`) at the structure's middle slice.
    to_region: For a landmark, the mean step from its centre to that of the refined structures.
    """

    volume_cc: tuple[float, float]
    longest_mm: float
    one_piece: bool
    section: tuple[Triple, Triple]
    to_region: Triple | None = None


class Profile(Table):
    """It holds extremes and means only.

    Attributes:
        region_mm: The size (x, y, z) of a box that held the refined structures wherever a landmark put it.
    """

    format_version: Literal[1] = 1
    cases: int
    positions: tuple[str, ...]
    spacing_mm: tuple[Triple, Triple]
    structures: dict[str, StructureProfile]
    region_mm: Triple | None = None


def sections(body: Mask) -> NDArray[np.float64]:
    """The body's size on every slice, ``(slices, 3)`` in mm: the root of its area, its depth and its width."""
    _, dy, dx = body.grid.spacing
    sizes = np.zeros((body.grid.shape[0], 3))
    sizes[body.box[0], 0] = np.sqrt(np.count_nonzero(body.voxels, axis=(1, 2)) * dy * dx)
    sizes[body.box[0], 1] = body.voxels.any(axis=2).sum(axis=1) * dy
    sizes[body.box[0], 2] = body.voxels.any(axis=1).sum(axis=1) * dx
    return sizes


def measure(mask: Mask, body_sections: NDArray) -> Measurement:
    """The mask must not be empty."""
    first, last = mask.box[0].start, mask.box[0].stop - 1
    corners = mask.grid.to_patient([np.subtract(mask.start, 0.5), np.add(mask.start, mask.voxels.shape) - 0.5])
    pieces = np.bincount(cc3d.connected_components(mask.voxels)[mask.voxels])
    return Measurement(
        slices=(first, last),
        volume_cc=mask.volume_cc,
        centre=triple(mask.centre),
        low=triple(corners.min(axis=0)),
        high=triple(corners.max(axis=0)),
        largest_piece=pieces.max() / pieces.sum(),
        section=triple(body_sections[(first + last) // 2]),
    )


def summarise(
    protocol: Protocol, cases: Sequence[Mapping[str, Measurement]], spacings: Sequence[Triple], positions: set[str]
) -> Profile:
    """`cases` holds the measurements of the structures that were contoured in each."""
    steps, region = _locate_region(protocol, cases)
    structures = {}
    for spec in protocol.learnt:
        if not (seen := [case[spec.name] for case in cases if spec.name in case]):
            continue
        whole = np.mean([m.largest_piece >= ONE_PIECE_SHARE for m in seen]) >= ONE_PIECE_CASES
        several = spec.union_of or spec.extend or NEVER_ONE_PIECE.search(" ".join([spec.name, *spec.aliases]))
        structures[spec.name] = StructureProfile(
            volume_cc=(min(m.volume_cc for m in seen), max(m.volume_cc for m in seen)),
            longest_mm=max(m.high[2] - m.low[2] for m in seen),
            one_piece=bool(whole and not several),
            section=_extremes([m.section for m in seen]),
            to_region=steps.get(spec.name),
        )
    return Profile(
        cases=len(cases),
        positions=tuple(sorted(positions)),
        spacing_mm=_extremes(spacings),
        structures=structures,
        region_mm=region,
    )


def _extremes(values: Sequence[Triple]) -> tuple[Triple, Triple]:
    return triple(np.min(values, axis=0)), triple(np.max(values, axis=0))


def _locate_region(
    protocol: Protocol, cases: Sequence[Mapping[str, Measurement]]
) -> tuple[dict[str, Triple], Triple | None]:
    """Each landmark's step to the region, and the region's size. Without named landmarks, the steadiest serve."""
    if protocol.refine is None:
        return {}, None
    refined = protocol.refine.structures
    others = [spec.name for spec in protocol.learnt if spec.name not in refined and not spec.open_ends]
    steps, sizes = {}, {}
    for landmark in protocol.refine.landmarks or others or refined:
        corners = [
            np.subtract([case[name].low, case[name].high], case[landmark].centre)
            for case in cases
            for name in refined
            if name in case and landmark in case
        ]
        if corners:
            low, high = np.min(corners, axis=(0, 1)), np.max(corners, axis=(0, 1))
            steps[landmark], sizes[landmark] = triple((low + high) / 2), high - low
    chosen = sorted(steps, key=lambda name: sizes[name].prod())[: len(protocol.refine.landmarks) or DEFAULT_LANDMARKS]
    region = triple(np.median([sizes[name] for name in chosen], axis=0)) if chosen else None
    return {name: steps[name] for name in chosen}, region
