"""Results by sex, position, metal and size, where there are enough cases."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import pi, sqrt
from statistics import median

import numpy as np
from scipy import stats

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.results import Evaluation, ScoreGroup
from nnunet_pelvic.evaluation.scoring import Scoring
from nnunet_pelvic.evaluation.statistics import ALPHA, holm
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.grid import box_between
from nnunet_pelvic.geometry.metal import METAL_CC, largest_metal
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.work import each

TRAITS = SEX, POSITION, METAL, SIZE = "Sex", "Position", "Metal", "Size"
LEAST_CASES = 5  # on each side of a split
SLAB_MM = 15  # on each side of the structures' middle, for the body's size


@dataclass(frozen=True)
class Subgrouping:
    """The cases by one trait.

    Attributes:
        levels: The cases of each level that has enough.
        differing: The groups whose DSC differs between the levels: Kruskal-Wallis, with Holm over the groups.
    """

    trait: str
    levels: dict[str, list[str]]
    differing: list[ScoreGroup]

    def part(self, group: ScoreGroup, level: str) -> ScoreGroup:
        scores = [score for score in group.scores if score.case in self.levels[level]]
        return ScoreGroup(group.model, group.structure, scores)


def split_cases(scoring: Scoring) -> list[Subgrouping]:
    """A split for each trait of which at least two levels have enough of the cases that count."""
    counted = {score.case for score in scoring.evaluation.counted}
    pairs = [pair for pair in scoring.comparison.pairs if pair.reference.name in counted]
    if len(pairs) < 2 * LEAST_CASES:
        return []
    traits: dict[str, dict[str, str | None]] = {trait: {} for trait in TRAITS}
    widths = {}
    for pair, measured in each(lambda pair: _measure(pair, scoring), pairs, "Measuring patients", in_python=True):
        case = pair.reference.name
        traits[SEX][case] = pair.stated.sex or pair.reference.sex
        traits[POSITION][case] = pair.reference.position
        if measured and not isinstance(measured, InputError):
            has_metal, widths[case] = measured
            traits[METAL][case] = "with" if has_metal else "without"
    if widths:
        middle = round(median(widths.values()))
        traits[SIZE] = {case: f"{'<' if width < middle else '≥'} {middle} mm" for case, width in widths.items()}
    splits = [_split(trait, levels, scoring.evaluation) for trait, levels in traits.items()]
    return [split for split in splits if split]


def _measure(pair: Pair, scoring: Scoring) -> tuple[bool, float] | None:
    """Whether the patient holds metal, and their effective diameter in mm. None without a CT."""
    ct = pair.ct()
    if ct is None:
        return None
    return largest_metal(ct, METAL_CC) is not None, _diameter(ct, scoring.middles[pair.reference.name])


def _diameter(ct: Volume, middle: np.ndarray) -> float:
    """That of a circle with the area of the body's cross-section at this point."""
    slices, rows, columns = ct.grid.shape
    level = int(np.clip(ct.grid.to_index(middle)[0].round(), 0, slices - 1))
    reach = round(SLAB_MM / ct.grid.spacing[0])
    slab = ct.crop(box_between((max(level - reach, 0), 0, 0), (min(level + reach + 1, slices), rows, columns)))
    area = 1000 * body_mask(slab).volume_cc / slab.grid.thicknesses.sum()
    return 2 * sqrt(area / pi)


def _split(trait: str, level_of: Mapping[str, str | None], evaluation: Evaluation) -> Subgrouping | None:
    cases = defaultdict(list)
    for case, level in level_of.items():
        if level:
            cases[level].append(case)
    levels = {level: cases[level] for level in sorted(cases) if len(cases[level]) >= LEAST_CASES}
    if len(levels) < 2:
        return None
    split = Subgrouping(trait, levels, [])
    p_values = {}
    for group in evaluation.groups:
        samples = [split.part(group, level).values("dsc") for level in levels]
        varies = len({value for sample in samples for value in sample}) > 1
        if varies and all(samples):
            p_values[group] = stats.kruskal(*samples).pvalue
    corrected = holm(list(p_values.values())) if p_values else []
    return Subgrouping(trait, levels, [group for group, p in zip(p_values, corrected, strict=True) if p < ALPHA])
