"""Geometry and dose of every case."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.alignment import Aligner
from nnunet_pelvic.evaluation.metrics import Boundary, compare
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.results import BAD_REFERENCE, IDENTICAL, NO_DOSE, NOT_COMPARED, Note, Score
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.names import could_be_organ
from nnunet_pelvic.work import each

if TYPE_CHECKING:
    from nnunet_pelvic.evaluation.dose_scores import DoseScorer


@dataclass(eq=False)
class _CaseResult:
    scores: list[Score]
    offered: set[str]
    unused: dict[str, str]
    notes: list[Note]


@dataclass(frozen=True)
class Scorer:
    """Scores one case. Without `dose`, no dose is read."""

    aligner: Aligner
    tolerance_mm: float
    dose: "DoseScorer | None" = None

    def __call__(self, pair: Pair) -> _CaseResult:
        aligned = self.aligner(pair)
        nothing = Mask.from_array(np.zeros((1, 1, 1), bool), aligned.grid)
        scores = []
        for key, roi in aligned.reference.items():
            boundary = Boundary(roi.mask)
            for model, rois in aligned.predicted.items():
                other = rois.get(key)
                metrics = compare(boundary, other.mask if other else nothing, tolerance_mm=self.tolerance_mm)
                scores.append(Score(pair.reference.name, model, key, metrics, roi.name, other.name if other else ""))
        if self.dose and scores:
            try:
                scores = self.dose(pair.reference, aligned, scores)
            except InputError as error:
                aligned.notes.append(Note(NO_DOSE, str(error), pair.reference.name))
        return _CaseResult(scores, aligned.offered, aligned.unused, aligned.notes)


def score_cases(pairs: Sequence[Pair], scorer: Scorer) -> tuple[list[Score], list[Note], Aligner]:
    """Every case's scores, what was left out, and the aligner that gives the structures that were scored."""
    results = dict(each(scorer, pairs, "Scoring"))
    # What the models were meant to contour is known only now. Cases in which it was missed are scored again.
    scored = [result for result in results.values() if isinstance(result, _CaseResult)]
    meant = {key for result in scored for key in result.offered}
    if scorer.aligner.protocol is None and any(result.scores for result in scored):
        # An organ that every prediction has lost must not leave the means either.
        meant |= {key for result in scored for name, key in result.unused.items() if could_be_organ(name)}
    scorer = replace(scorer, aligner=replace(scorer.aligner, wanted=meant))
    again = [
        pair
        for pair, result in results.items()
        if isinstance(result, _CaseResult) and not (meant - result.offered).isdisjoint(result.unused.values())
    ]
    results.update(each(scorer, again, "Scoring misses"))

    scores, notes = [], []
    for pair, result in results.items():
        case = pair.reference.name
        if isinstance(result, InputError):
            notes.append(Note(BAD_REFERENCE, str(result), case))
        else:
            scores += result.scores
            notes += [*result.notes, *(Note(NOT_COMPARED, name, case) for name in result.unused)]
            notes += [
                Note(IDENTICAL, s.reference_roi or s.structure, case, s.model)
                for s in result.scores
                if s.metrics.dsc == 1
            ]
    return scores, notes, scorer.aligner


def titles(scores: Sequence[Score]) -> dict[str, str]:
    """Without a protocol, a structure goes by the reference's most usual spelling of it."""
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for score in scores:
        spellings[score.structure][score.reference_roi] += 1
    return {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
