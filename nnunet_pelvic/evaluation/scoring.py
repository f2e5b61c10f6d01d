"""Geometry and dose of every case."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.evaluation import notes as kinds
from nnunet_pelvic.evaluation.alignment import Aligned, Aligner
from nnunet_pelvic.evaluation.comparison import Comparison
from nnunet_pelvic.evaluation.criteria import TG132, Criteria, Tolerance
from nnunet_pelvic.evaluation.metrics import Boundary, compare, invented
from nnunet_pelvic.evaluation.naming import case_labels, meaning
from nnunet_pelvic.evaluation.notes import Note
from nnunet_pelvic.evaluation.options import EvaluationOptions
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.results import Evaluation, Score
from nnunet_pelvic.geometry.volume import Mask, dice
from nnunet_pelvic.structures.names import could_be_organ
from nnunet_pelvic.work import each

if TYPE_CHECKING:
    from nnunet_pelvic.evaluation.dose_scores import DoseScorer


@dataclass(frozen=True, repr=False)
class Scoring:
    """An evaluation, with what it takes to read its cases again.

    Attributes:
        aligner: Gives the structures that were scored.
        titles: For each of its keys, the structure's name in the evaluation.
        middles: For each case, a point amid its structures.
    """

    evaluation: Evaluation
    comparison: Comparison
    aligner: Aligner
    titles: dict[str, str]
    middles: dict[str, np.ndarray]

    def structure_named(self, name: str) -> str | None:
        """The evaluation's structure that a name in the user's ratings, times or criteria stands for."""
        return _structure_named(name, self.aligner, self.titles)


@dataclass(eq=False)
class _CaseResult:
    """Scores go by their keys, and `spellings` has what the case calls each."""

    scores: list[Score]
    spellings: dict[str, str]
    middle: np.ndarray
    offered: set[str]
    unused: dict[str, str]
    notes: list[Note]


@dataclass(frozen=True)
class _Scorer:
    """Scores one case. Without `dose`, no dose is read."""

    aligner: Aligner
    tolerance_mm: float
    dose: "DoseScorer | None"

    def __call__(self, pair: Pair) -> _CaseResult:
        case = pair.reference.name
        aligned = self.aligner(pair)
        scores = [*self._overlaps(case, aligned), *_false_positives(case, aligned)]
        notes = aligned.notes + _copies(case, scores)
        if self.dose and aligned.reference:
            try:
                scores = self.dose(pair.reference, aligned, scores)
            except InputError as error:
                notes.append(Note(kinds.NO_DOSE, str(error), case))
        sides = (*aligned.predicted.values(), aligned.reference)
        spellings = {key: roi.name for rois in sides for key, roi in rois.items()}
        middles = [roi.mask.start + np.divide(roi.mask.voxels.shape, 2) for roi in aligned.reference.values()]
        middle = aligned.grid.to_patient(np.mean(middles or [np.divide(aligned.grid.shape, 2)], axis=0))
        return _CaseResult(scores, spellings, middle, aligned.offered, aligned.unused, notes)

    def _overlaps(self, case: str, aligned: Aligned) -> Iterable[Score]:
        nothing = Mask.from_array(np.zeros((1, 1, 1), bool), aligned.grid)
        for key, roi in aligned.reference.items():
            boundary = Boundary(roi.mask)
            for model, rois in aligned.predicted.items():
                other = rois.get(key)
                metrics = compare(boundary, other.mask if other else nothing, tolerance_mm=self.tolerance_mm)
                clipped = other is not None and (roi.mask is not roi.whole or other.mask is not other.whole)
                exported = dice(roi.whole, other.whole) if other and clipped else metrics.dsc
                yield Score(case, model, key, metrics, exported, roi.written, other.written if other else "")


def _false_positives(case: str, aligned: Aligned) -> Iterable[Score]:
    for model, rois in aligned.predicted.items():
        for key in sorted(aligned.absent & rois.keys()):
            yield Score(case, model, key, invented(rois[key].mask), 0.0, "", rois[key].written)


def _copies(case: str, scores: Sequence[Score]) -> list[Note]:
    """No model draws every voxel of a patient as the clinic did."""
    notes = []
    for model in dict.fromkeys(score.model for score in scores):
        drawn = [score for score in scores if score.model == model and not score.metrics.missed]
        same = [score for score in drawn if score.dsc_exported == 1]
        notes += [Note(kinds.IDENTICAL, score.reference_roi or score.structure, case, model) for score in same]
        if same and same == drawn:
            notes.append(Note(kinds.COPY, f"Every contour of {model} equals the reference's.", case, model))
    return notes


def score_cases(
    comparison: Comparison, options: EvaluationOptions, criteria: Criteria, dose: "DoseScorer | None" = None
) -> Scoring:
    """Score every case. Raises `InputError` if nothing could be compared."""
    pairs, notes = comparison.pairs, list(comparison.notes)
    if options.skip_unpredicted:
        skipped = {pair.reference.name for pair in pairs if not pair.predictions}
        pairs = [pair for pair in pairs if pair.predictions]
        notes = [note for note in notes if note.case not in skipped]
        notes += [Note(kinds.SKIPPED, "It has no prediction.", case) for case in sorted(skipped)]
    scorer = _Scorer(comparison.aligner, options.tolerance_mm, dose)
    outcomes, aligner = _outcomes(pairs, scorer, comparison.all_protocols_known)

    results = {}
    for pair, outcome in outcomes.items():
        case = pair.reference.name
        if isinstance(outcome, InputError):
            notes.append(Note(kinds.BAD_REFERENCE, str(outcome), case))
        else:
            results[case] = outcome
            notes += [*outcome.notes, *(Note(kinds.NOT_COMPARED, name, case) for name in outcome.unused)]
    scores = [score for result in results.values() for score in result.scores]
    _require_scores(scores, notes, pairs, comparison)

    titles = _titles(results.values(), aligner)
    order = list(titles)
    scores.sort(key=lambda score: (score.case, order.index(score.structure)))
    tolerances, strangers = _tolerances(criteria, aligner, titles)
    specs = aligner.protocol.structures if aligner.protocol else ()
    evaluation = Evaluation(
        scores=[
            replace(s, structure=titles[s.structure], tolerance=tolerances.get(titles[s.structure], TG132))
            for s in scores
        ],
        structures=list(dict.fromkeys(titles.values())),
        case_labels=case_labels(list(dict.fromkeys(score.case for score in scores))),
        model_labels=comparison.model_labels,
        tolerance_mm=options.tolerance_mm,
        title=options.title,
        protocol=aligner.protocol.name if aligner.protocol else None,
        clipped=tuple(spec.name for spec in specs if spec.open_ends and spec.name in titles),
        notes=list(dict.fromkeys([*notes, *_other_scans_of_training_patients(pairs, notes), *strangers])),
        tolerances=tolerances,
    )
    return Scoring(evaluation, comparison, aligner, titles, {case: result.middle for case, result in results.items()})


def _outcomes(
    pairs: Sequence[Pair], scorer: _Scorer, protocols_known: bool
) -> tuple[dict[Pair, _CaseResult | InputError], Aligner]:
    outcomes = dict(each(scorer, pairs, "Scoring", in_python=True))
    # What the models were meant to contour is known only now. Cases in which it was missed are scored again.
    results = {pair: result for pair, result in outcomes.items() if isinstance(result, _CaseResult)}
    meant = {key for result in results.values() for key in result.offered}
    if not protocols_known and any(result.scores for result in results.values()):
        # An organ that every prediction has lost must not leave the means either.
        meant |= {key for result in results.values() for name, key in result.unused.items() if could_be_organ(name)}
    scorer = replace(scorer, aligner=replace(scorer.aligner, wanted=meant))
    again = [pair for pair, result in results.items() if (meant - result.offered) & {*result.unused.values()}]
    outcomes.update(each(scorer, again, "Scoring misses", in_python=True))
    return outcomes, scorer.aligner


def _require_scores(scores: list[Score], notes: list[Note], pairs: Sequence[Pair], comparison: Comparison) -> None:
    """Refuse a run in which nothing was really compared."""
    failures = [note for note in notes if note.kind in (kinds.BAD_REFERENCE, kinds.BAD_PREDICTION)]
    failed = {(note.case, note.model) for note in failures}
    sides = [(pair.reference.name, model) for pair in pairs for model in pair.predictions]
    if all(failed & {(case, model), (case, "")} for case, model in sides):
        raise InputError(f"No case could be scored. {failures[0].detail}")
    if not scores:
        rois = name_some(dict.fromkeys(note.detail for note in notes if note.kind == kinds.NOT_COMPARED), 12)
        raise InputError(
            f"No ROI of {comparison.reference} ({rois}) matches one of the protocol or the predictions. "
            "Say which mean the same with --alias or a protocol (-p), and mark sets inside one RTSTRUCT with --suffix."
        )


def _other_scans_of_training_patients(pairs: Sequence[Pair], notes: Sequence[Note]) -> list[Note]:
    trained = {note.case for note in notes if note.kind == kinds.TRAINING_PATIENT}
    patients = {pair.reference.patient_key for pair in pairs if pair.reference.name in trained}
    return [
        Note(kinds.TRAINING_PATIENT, "A model was trained on another scan of this patient.", pair.reference.name)
        for pair in pairs
        if pair.reference.patient_key in patients and pair.reference.name not in trained
    ]


def _titles(results: Iterable[_CaseResult], aligner: Aligner) -> dict[str, str]:
    """The scored keys in order: the protocol's under its names, then the rest under their most usual spelling."""
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        for score in result.scores:
            spellings[score.structure][result.spellings[score.structure]] += 1
    specs = aligner.protocol.structures if aligner.protocol else ()
    titles = {spec.name: spec.name for spec in specs if spec.name in spellings}
    rest = {key: counts.most_common(1)[0][0] for key, counts in spellings.items() if key not in titles}
    return titles | dict(sorted(rest.items(), key=lambda item: item[1].casefold()))


def _structure_named(name: str, aligner: Aligner, titles: Mapping[str, str]) -> str | None:
    if name in titles.values():
        return name
    name = aligner.naming.treated_as(name)
    return titles.get(aligner.key(name)) or titles.get(meaning(name))


def _tolerances(
    criteria: Criteria, aligner: Aligner, titles: Mapping[str, str]
) -> tuple[dict[str, Tolerance], list[Note]]:
    tolerances = {}
    strangers = []
    for tolerance in criteria.structures:
        structure = _structure_named(tolerance.name, aligner, titles)
        if structure in tolerances:
            raise InputError(f"The criteria give two tolerances for {structure}. Keep one of them.")
        if structure:
            tolerances[structure] = tolerance
        else:
            strangers.append(Note(kinds.STRANGER, f"the tolerance of {tolerance.name}"))
    return tolerances, strangers
