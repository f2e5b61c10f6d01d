"""Contours whose size is unlike that of the same structure in other patients."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from nnunet_pelvic.dataset_conversion.checks import sections_cm2
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.protocol import StructureSpec

T = TypeVar("T")

OUTLIER_SCORE = 3.5  # robust standard deviations of the logarithm
MIN_PATIENTS = 3
UNUSUAL_FACTOR = 1.7
GROSS_FACTOR = 4.0
GROSS_FACTOR_IF_UNKNOWN = 6.0
GROSS_FACTOR_IF_ELASTIC = 10.0  # a full bladder beside empty ones is sound


@dataclass(frozen=True)
class ContourSize:
    """Attributes:
    volume_cc: With any skipped slices filled in.
    section_cm2: The mean area on its slices.
    cut_off: Whether it reaches the edge of the scan.
    """

    volume_cc: float
    section_cm2: float
    cut_off: bool

    @classmethod
    def of(cls, mask: Mask, skipped: int) -> Self:
        sections = sections_cm2(mask)
        section = float(sections[sections > 0].mean())
        volume = mask.volume_cc + skipped * section * mask.grid.spacing[0] / 10
        cut_off = any(part.start == 0 or part.stop == n for part, n in zip(mask.box, mask.grid.shape, strict=True))
        return cls(volume, section, cut_off)


def gross_outliers(sizes: Mapping[T, ContourSize], spec: StructureSpec) -> dict[T, str]:
    """The cases whose contour cannot well be this structure, each with a sentence."""
    is_target = re.search("[GCIP]TV", f"{spec.kind} {spec.name}", re.IGNORECASE)
    if is_target:
        return {}
    largest = spec.organ.largest_cc if spec.organ else math.inf
    absurd = {
        case: f"{spec.name} is {size.volume_cc:.1f} cc; no such organ reaches {largest:g} cc."
        for case, size in sizes.items()
        if size.volume_cc > largest
    }
    others = {case: size for case, size in sizes.items() if case not in absurd}
    factor = GROSS_FACTOR_IF_UNKNOWN
    if spec.organ:
        factor = GROSS_FACTOR_IF_ELASTIC if spec.organ.elastic else GROSS_FACTOR
    return absurd | outliers(others, spec, factor)


def outliers(sizes: Mapping[T, ContourSize], spec: StructureSpec, factor: float = UNUSUAL_FACTOR) -> dict[T, str]:
    """The cases that lie `factor` from the median, and far outside the cohort's own spread.

    Where contouring or the scan ends a structure, its length says nothing, so its section must be unlike too.
    """
    if len(sizes) < MIN_PATIENTS:
        return {}
    volumes = [size.volume_cc for size in sizes.values()]
    by_volume = _directions(volumes, factor)
    by_section = _directions([size.section_cm2 for size in sizes.values()], factor)
    mostly_cut = 2 * sum(size.cut_off for size in sizes.values()) >= len(sizes)
    found = {}
    for (case, size), volume, section in zip(sizes.items(), by_volume, by_section, strict=True):
        if volume < 0 and size.cut_off:
            continue
        any_length = bool(spec.open_ends) or (mostly_cut and volume > 0)
        if volume and (section == volume or not any_length):
            found[case] = f"{spec.name} is {size.volume_cc:.1f} cc; the median is {np.median(volumes):.1f} cc."
    return found


def _directions(values: Sequence[float], factor: float) -> list[int]:
    """For each value, 1 if it is too large, -1 if it is too small, and otherwise 0."""
    offsets = np.log(values) - np.median(np.log(values))
    spread = 1.4826 * np.median(np.abs(offsets))
    limit = max(OUTLIER_SCORE * spread, math.log(factor))
    return (np.sign(offsets) * (np.abs(offsets) > limit)).astype(int).tolist()
