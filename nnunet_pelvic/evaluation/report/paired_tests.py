"""Paired tests: DVH indices of prediction against reference, and one model against another."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import nan
from statistics import fmean

from nnunet_pelvic.evaluation.dvh.curve import Index
from nnunet_pelvic.evaluation.results import HEADINGS, Evaluation, ScoreGroup
from nnunet_pelvic.evaluation.statistics import (
    ALPHA,
    MetricSummary,
    differences,
    holm,
    signed_rank_sum,
    summarise,
    wilcoxon,
)

PERFECT = {"dsc": 1.0, "hd95_mm": 0.0, "mda_mm": 0.0}  # the metrics by which models are compared


@dataclass(frozen=True)
class PairedTest:
    """`second` against `first` on the same cases.

    Attributes:
        first: A model, or empty for the reference.
        quantity: Its CSV column.
        difference: Of ``second - first``.
        ahead: Of two models, the one that the signed ranks favour, however slightly; empty if neither.
        left_out: Cases with a dose that have no pair of values: the structure was missed, or is off the dose grid.
    """

    structure: str
    first: str
    second: str
    quantity: str
    heading: str
    first_mean: float
    second_mean: float
    difference: MetricSummary
    p: float
    p_holm: float = nan
    left_out: int = 0
    ahead: str = ""

    @property
    def significant(self) -> bool:
        return self.p_holm < ALPHA


def _test(place: tuple[str, str, str], quantity: str, heading: str, pairs: Sequence[tuple[float, float]]) -> PairedTest:
    """`place` is the structure, the first side and the second."""
    first, second = zip(*pairs, strict=True)
    change = differences(first, second)
    return PairedTest(*place, quantity, heading, fmean(first), fmean(second), summarise(change), wilcoxon(change))


def _corrected(family: list[PairedTest]) -> list[PairedTest]:
    """A quantity that never differs (V50 of an organ far from the target) tests nothing, and does not count."""
    real = [i for i, test in enumerate(family) if test.difference.mean or test.difference.sd > 0]
    corrected = dict(zip(real, holm([family[i].p for i in real]), strict=True)) if real else {}
    return [replace(test, p_holm=corrected.get(i, 1.0)) for i, test in enumerate(family)]


def dose_tests(evaluation: Evaluation, indices: Sequence[Index]) -> list[PairedTest]:
    """Volume and these indices, for each structure and model. The indices of one structure are a Holm family."""
    tests = []
    headings = {"volume_cc": "Volume (cc)"} | {index.column: f"{index.label} ({index.unit})" for index in indices}
    for group in evaluation.groups:
        dosed = [(s.reference_dose, s.prediction_dose) for s in group.scores if s.reference_dose]
        family = []
        for quantity, heading in headings.items():
            values = [(a.row[quantity], b.row[quantity]) for a, b in dosed if b]
            pairs = [pair for pair in values if None not in pair]
            if pairs:
                test = _test((group.structure, "", group.model), quantity, heading, pairs)
                family.append(replace(test, left_out=len(dosed) - len(pairs)))
        tests += _corrected(family)
    return tests


def model_tests(evaluation: Evaluation) -> list[PairedTest]:
    """Every two models, misses included. The structures of one metric are a Holm family."""
    tests = []
    groups = {(group.structure, group.model): group for group in evaluation.groups}
    for first, second in combinations(evaluation.model_labels, 2):
        for metric, perfect in PERFECT.items():
            family = []
            for structure in evaluation.structures:
                ours, theirs = (_by_case(groups.get((structure, model)), metric) for model in (first, second))
                # Where only one model drew an absent organ, the other got it right.
                pairs = [(ours.get(case, perfect), theirs.get(case, perfect)) for case in ours | theirs]
                if pairs:
                    test = _test((structure, first, second), metric, HEADINGS[metric], pairs)
                    lead = signed_rank_sum(differences(*zip(*pairs, strict=True))) * (1 if perfect else -1)
                    family.append(replace(test, ahead=second if lead > 0 else first if lead < 0 else ""))
            tests += _corrected(family)
    return tests


def _by_case(group: ScoreGroup | None, metric: str) -> dict[str, float]:
    return {score.case: score[metric] for score in group.scores} if group else {}


@dataclass(frozen=True)
class Lead:
    """Which of two models is better at one structure: `clear` if a test says so and none says the opposite."""

    structure: str
    model: str
    clear: bool


def leads(tests: Sequence[PairedTest]) -> dict[tuple[str, str], list[Lead]]:
    """For every two models. Where no test is significant, a model leads if DSC and MDA both favour it."""
    by_place = defaultdict(list)
    for test in tests:
        by_place[test.first, test.second, test.structure].append(test)
    found = defaultdict(list)
    for (first, second, structure), own in by_place.items():
        winners = {test.ahead for test in own if test.significant}
        favoured = winners or {test.ahead for test in own if test.quantity != "hd95_mm"}
        model = next(iter(favoured)) if len(favoured) == 1 else ""
        found[first, second].append(Lead(structure, model, clear=bool(model and winners)))
    return dict(found)
