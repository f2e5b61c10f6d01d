"""Paired tests: DVH indices of prediction against reference, and one model against another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import nan
from statistics import fmean

from nnunet_pelvic.evaluation.dvh.curve import Index
from nnunet_pelvic.evaluation.results import HEADINGS, Evaluation, ScoreGroup
from nnunet_pelvic.evaluation.statistics import ALPHA, MetricSummary, differences, holm, summarise, wilcoxon

COMPARED = ("dsc", "hd95_mm", "mda_mm")


@dataclass(frozen=True)
class PairedTest:
    """`second` against `first` on the same cases.

    Attributes:
        first: A model, or empty for the reference.
        quantity: Its CSV column.
        difference: Of ``second - first``.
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

    @property
    def significant(self) -> bool:
        return self.p_holm < ALPHA


def _test(
    group: ScoreGroup,
    first: str,
    quantity: str,
    heading: str,
    a: Sequence[float],
    b: Sequence[float],
    left_out: int = 0,
) -> PairedTest:
    change = differences(a, b)
    figures = fmean(a), fmean(b), summarise(change), wilcoxon(change)
    return PairedTest(group.structure, first, group.model, quantity, heading, *figures, left_out=left_out)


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
            if pairs := [pair for pair in values if None not in pair]:
                ours, theirs = zip(*pairs, strict=True)
                family.append(_test(group, "", quantity, heading, ours, theirs, len(dosed) - len(pairs)))
        tests += _corrected(family)
    return tests


def model_tests(evaluation: Evaluation) -> list[PairedTest]:
    """Every two models, misses included. The structures of one metric are a Holm family."""
    tests = []
    by_model = {model: [g for g in evaluation.groups if g.model == model] for model in evaluation.model_labels}
    for first, second in combinations(by_model, 2):
        for metric in COMPARED:
            pairs = zip(by_model[first], by_model[second], strict=True)
            heading = HEADINGS[metric]
            tests += _corrected(
                [_test(b, first, metric, heading, a.values(metric), b.values(metric)) for a, b in pairs]
            )
    return tests
