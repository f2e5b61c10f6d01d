"""What a model's training patients were like: the site, the open ends, and the yardstick for quality flags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import cc3d
import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from nnunet_pelvic.geometry.grid import Triple, triple
from nnunet_pelvic.geometry.tissues import Tissues
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.model.levels import SITE, Landmarks, Level, ends_at_scan_edge, landmarks_of
from nnunet_pelvic.model.site import LearntSite, learn_site
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.protocol import End, Protocol, StructureSpec

FORMAT_VERSION = 2
PROFILE_FILE = "profile.json"
ONE_PIECE_SHARE = 0.97  # of a structure's voxels in its largest piece
ONE_PIECE_CASES = 0.85  # of the training cases
# These wind in and out of a scan, or are several bones, however the training cases happen to look.
NEVER_ONE_PIECE = re.compile("bowel|colon|sigmoid|intestin|duoden|jejun|ileum|darm|tarm|marrow", re.IGNORECASE)
PARTS_SHARE = 0.97  # of a union that its parts fill, in the median case, if it is nothing but them
USUAL_SHARE = 0.2  # of the training cases: what so many of them show is normal
DEFAULT_LANDMARKS = 3


class Measurement(Table):
    """One structure of one patient. Positions are patient coordinates in mm.

    Attributes:
        parts_share: For a union whose parts are all known, the share of it that they fill.
    """

    slices: tuple[int, int]
    volume_cc: float
    centre: Triple
    low: Triple
    high: Triple
    largest_piece: float
    leaves_scan: tuple[End, ...]
    landmarks: Landmarks
    parts_share: float | None


@dataclass(frozen=True)
class TrainingPatient:
    """`measurements` are those of the structures that were contoured whole."""

    measurements: Mapping[str, Measurement]
    absent: Sequence[str]
    spacing: Triple
    position: str | None
    metal_cc: float
    tissues: Tissues


class StructureProfile(Table):
    """Attributes:
    to_region: For a landmark, the mean step from its centre to that of the refined structures.
    levels: Where each open end lay.
    leaves_scan: The ends at which it is normal for it to reach the end of the scan.
    is_its_parts: Whether it is a union that held nothing else.
    may_be_absent: Whether any training patient lacked it.
    """

    volume_cc: tuple[float, float]
    longest_mm: float
    one_piece: bool
    to_region: Triple | None = None
    levels: dict[End, Level] = {}  # noqa: RUF012 (pydantic copies it)
    leaves_scan: tuple[End, ...] = ()
    is_its_parts: bool = False
    may_be_absent: bool = False


class Profile(Table):
    """It holds extremes and means only.

    Attributes:
        region_mm: The size (x, y, z) of a box that held the refined structures wherever a landmark put it.
        site: None in a model of format 1.
        usual_metal_cc: The largest piece of metal that is normal for the cohort.
    """

    format_version: Literal[2] = 2
    cases: int
    positions: tuple[str, ...]
    spacing_mm: tuple[Triple, Triple]
    structures: dict[str, StructureProfile]
    region_mm: Triple | None = None
    site: LearntSite | None = None
    usual_metal_cc: float = 0.0

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, data: Any) -> Any:
        """Format 1 held the size of the body at each structure, which says too little about a scan's site."""
        if not isinstance(data, dict) or data.get("format_version") != 1:
            return data
        structures = {
            name: {key: value for key, value in seen.items() if key != "section"}
            for name, seen in data["structures"].items()
        }
        return data | {"format_version": FORMAT_VERSION, "structures": structures}


def measure(spec: StructureSpec, known: Mapping[str, Mask], body: Mask) -> Measurement:
    """`known` holds the masks of all structures that are contoured or absent. This one's must not be empty."""
    mask = known[spec.name]
    corners = mask.grid.to_patient([np.subtract(mask.start, 0.5), np.add(mask.start, mask.voxels.shape) - 0.5])
    pieces = np.bincount(cc3d.connected_components(mask.voxels)[mask.voxels])
    parts_share = None
    if spec.union_of and all(part in known for part in spec.union_of):
        parts_share = Mask.union([known[part] for part in spec.union_of]).volume_cc / mask.volume_cc
    return Measurement(
        slices=(mask.box[0].start, mask.box[0].stop - 1),
        volume_cc=mask.volume_cc,
        centre=triple(mask.centre),
        low=triple(corners.min(axis=0)),
        high=triple(corners.max(axis=0)),
        largest_piece=pieces.max() / pieces.sum(),
        leaves_scan=ends_at_scan_edge(mask, body),
        landmarks=landmarks_of(spec, mask),
        parts_share=parts_share,
    )


def summarise(protocol: Protocol, patients: Sequence[TrainingPatient]) -> Profile:
    """At least one patient must have a contour."""
    contoured = [patient for patient in patients if patient.measurements]
    cases = [patient.measurements for patient in contoured]
    places = [{name: np.array([m.centre, m.low, m.high]) for name, m in case.items()} for case in cases]
    site, centres = learn_site(protocol, [patient.tissues for patient in contoured], places)
    landmarks = [_landmarks(case, centre) for case, centre in zip(cases, centres, strict=True)]
    steps, region = _locate_region(protocol, cases)
    structures = {}
    for spec in protocol.learnt:
        having = [index for index, case in enumerate(cases) if spec.name in case]
        if having:
            seen = _structure_profile(spec, [cases[i][spec.name] for i in having], [landmarks[i] for i in having])
            absent = any(spec.name in patient.absent for patient in patients)
            structures[spec.name] = seen.model_copy(update={"to_region": steps.get(spec.name), "may_be_absent": absent})
    metal = np.array([patient.metal_cc for patient in patients])
    is_usual = np.mean(metal > 0) >= USUAL_SHARE
    return Profile(
        cases=len(patients),
        positions=tuple(sorted({patient.position for patient in patients if patient.position})),
        spacing_mm=_extremes([patient.spacing for patient in patients]),
        structures=structures,
        region_mm=region,
        site=site,
        usual_metal_cc=float(np.quantile(metal, 0.95, method="lower")) if is_usual else 0.0,
    )


def _landmarks(case: Mapping[str, Measurement], site_centre: NDArray) -> Landmarks:
    own = {name: height for measurement in case.values() for name, height in measurement.landmarks.items()}
    return own | {SITE: float(site_centre[2])}


def _structure_profile(
    spec: StructureSpec, seen: Sequence[Measurement], landmarks: Sequence[Landmarks]
) -> StructureProfile:
    whole = np.mean([m.largest_piece >= ONE_PIECE_SHARE for m in seen]) >= ONE_PIECE_CASES
    several = spec.union_of or spec.extend or NEVER_ONE_PIECE.search(" ".join([spec.name, *spec.aliases]))
    heights: dict[End, list[float]] = {"superior": [m.high[2] for m in seen], "inferior": [m.low[2] for m in seen]}
    shares = [m.parts_share for m in seen if m.parts_share is not None]
    return StructureProfile(
        volume_cc=(min(m.volume_cc for m in seen), max(m.volume_cc for m in seen)),
        longest_mm=max(m.high[2] - m.low[2] for m in seen),
        one_piece=bool(whole and not several),
        levels={end: Level.learn(end, heights[end], landmarks) for end in spec.open_ends},
        leaves_scan=tuple(end for end in heights if np.mean([end in m.leaves_scan for m in seen]) >= USUAL_SHARE),
        is_its_parts=bool(shares and np.median(shares) >= PARTS_SHARE),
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
