"""Everything besides geometry that goes into the report: dose, constraints, tests, subgroups, ratings and times."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_pelvic.evaluation.comparison import Comparison, as_paths
from nnunet_pelvic.evaluation.criteria import Criteria
from nnunet_pelvic.evaluation.dose_scores import DoseScorer
from nnunet_pelvic.evaluation.options import EvaluationOptions
from nnunet_pelvic.evaluation.redaction import Redactor
from nnunet_pelvic.evaluation.report.constraints import Constraint, ConstraintCheck, check_constraints
from nnunet_pelvic.evaluation.report.observations import Scope
from nnunet_pelvic.evaluation.report.paired_tests import PairedTest, dose_tests, model_tests
from nnunet_pelvic.evaluation.report.subgroups import Subgrouping, split_cases
from nnunet_pelvic.evaluation.report.times import Times, read_times
from nnunet_pelvic.evaluation.review.ratings import Rating, read_ratings
from nnunet_pelvic.evaluation.scoring import Scoring, score_cases


@dataclass(frozen=True, repr=False)
class Study:
    """Attributes:
    redact: Makes an ROI name fit to show.
    times: By model.
    """

    scoring: Scoring
    redact: Redactor
    dose_tests: list[PairedTest]
    model_tests: list[PairedTest]
    checks: list[ConstraintCheck]
    splits: list[Subgrouping]
    ratings: list[Rating]
    times: dict[str, Times]


def run_study(comparison: Comparison, options: EvaluationOptions, criteria: Criteria) -> Study:
    """Read the user's tables, which fails soonest, and then score every case with its dose."""
    ratings = read_ratings(as_paths(options.ratings), as_paths(options.keys))
    timings = read_times(Path(options.times)) if options.times else []
    constraints = [Constraint.parse(text, options.criteria) for text in criteria.constraints]
    indices = [*options.indices, *(constraint.index.column for constraint in constraints)]
    references = [pair.reference for pair in comparison.pairs]
    dose = DoseScorer.from_options(indices, Path(options.tps_dvh) if options.tps_dvh else None, references)

    scoring = score_cases(comparison, options, criteria, dose)
    evaluation = scoring.evaluation
    redact = Redactor(comparison.pairs, scoring.aligner.protocol)
    scope = Scope(scoring, redact)
    checks, unchecked = check_constraints(constraints, scoring)
    study = Study(
        scoring=scoring,
        redact=redact,
        dose_tests=dose_tests(evaluation, dose.tested),
        model_tests=model_tests(evaluation),
        checks=checks,
        splits=split_cases(scoring),
        ratings=scope.ratings(ratings),
        times=scope.times(timings, options.manual_minutes),
    )
    evaluation.notes += [*unchecked, *scope.notes]
    return study
