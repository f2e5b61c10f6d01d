"""The tables that `evaluate` writes. Unlike the report, they carry the cases' own names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_pelvic.evaluation.results import HEADINGS, Evaluation, Score
from nnunet_pelvic.tables import write_table

if TYPE_CHECKING:
    from nnunet_pelvic.evaluation.report.paired_tests import PairedTest
    from nnunet_pelvic.evaluation.report.study import Study

Rows = Iterator[dict[str, object]]
FORMAT_VERSION = 1


def write_metrics(folder: Path, evaluation: Evaluation) -> None:
    _write(folder / "metrics.csv", _metric_rows(evaluation))
    _write(folder / "notes.csv", map(asdict, evaluation.notes))


def write_study(folder: Path, study: "Study") -> None:
    evaluation = study.scoring.evaluation
    _write(folder / "cases.csv", _case_rows(evaluation))
    _write(folder / "dvh.csv", _dvh_rows(evaluation))
    _write(folder / "constraints.csv", _constraint_rows(study))
    _write(folder / "summary.csv", _summary_rows(evaluation))
    _write(folder / "subgroups.csv", _subgroup_rows(study))
    _write(folder / "tests.csv", _paired_rows([*study.dose_tests, *study.model_tests]))
    _write(folder / "observers.csv", map(asdict, study.ratings))


def _write(path: Path, rows: Iterable[dict[str, object]]) -> None:
    """A table without rows is not written."""
    versioned = [{**row, "format_version": FORMAT_VERSION} for row in rows]
    if versioned:
        write_table(path, versioned)


def _model(evaluation: Evaluation, model: str) -> dict[str, object]:
    return {"model": model} if len(evaluation.model_labels) > 1 else {}


def _verdict(evaluation: Evaluation, score: Score, passed: bool) -> str:
    return "not counted" if score.case in evaluation.excluded else "pass" if passed else "fail"


def _metric_rows(evaluation: Evaluation) -> Rows:
    for score in evaluation.scores:
        metrics = score.metrics
        own_tolerance = _verdict(evaluation, score, score.passed)
        yield {
            "case": score.case,
            "structure": score.structure,
            **_model(evaluation, score.model),
            "dsc": metrics.dsc,
            "hd95_mm": metrics.hd95_mm,
            "msd_mm": metrics.msd_mm,
            "dsc_exported": score.dsc_exported,
            **asdict(metrics),
            "volume_diff_cc": metrics.volume_diff_cc,
            "volume_diff_pct": metrics.volume_diff_pct,
            "tg132": _verdict(evaluation, score, metrics.meets_tg132),
            **({"clinic_tolerance": own_tolerance} if evaluation.tolerances else {}),
            "estimated_rating": metrics.estimated_rating,
            "status": metrics.status,
            "excluded": evaluation.excluded.get(score.case),
            "reference_roi": score.reference_roi,
            "prediction_roi": score.prediction_roi,
            "tolerance_mm": evaluation.tolerance_mm,
            "case_label": evaluation.case_labels[score.case],
            "model_label": evaluation.model_labels[score.model],
        }


def _case_rows(evaluation: Evaluation) -> Rows:
    for patient in evaluation.by_patient:
        yield {
            "case": patient.case,
            "case_label": evaluation.case_labels[patient.case],
            **_model(evaluation, patient.model),
            "mean_dsc": patient.mean_dsc,
            "structures": len(patient.scores),
            "failing": "; ".join(score.structure for score in patient.scores if not score.passed),
            "weakest": patient.weakest.structure,
            "weakest_dsc": patient.weakest.metrics.dsc,
            "excluded": evaluation.excluded.get(patient.case),
        }


def _dvh_rows(evaluation: Evaluation) -> Rows:
    first = next(iter(evaluation.model_labels))
    for score in evaluation.scores:
        place = {"case": score.case, "structure": score.structure}
        if score.reference_dose and score.model == first:
            yield {**place, "contours": "reference", **_model(evaluation, ""), **score.reference_dose.row, **place}
        if score.reference_dose or score.prediction_dose:
            values = score.prediction_dose.row if score.prediction_dose else {"note": "missed"}
            yield {**place, "contours": "prediction", **_model(evaluation, score.model), **values, **place}


def _constraint_rows(study: "Study") -> Rows:
    evaluation = study.scoring.evaluation
    for check in study.checks:
        constraint = check.constraint
        for score in check.scores:
            yield {
                "case": score.case,
                "structure": score.structure,
                **_model(evaluation, score.model),
                "constraint": constraint.rule,
                "reference": constraint.value(score.reference_dose),
                "prediction": constraint.value(score.prediction_dose),
                "reference_verdict": constraint.verdict(score.reference_dose),
                "prediction_verdict": constraint.verdict(score.prediction_dose),
                "differs": "yes" if check.differs(score) else "no",
                "case_label": evaluation.case_labels[score.case],
            }


def _summary_rows(evaluation: Evaluation) -> Rows:
    excluded = None if evaluation.has_verdict else "; ".join(dict.fromkeys(evaluation.excluded.values()))
    for group in evaluation.groups:
        counts = {"missed": group.missed, "false_positives": group.false_positives, "excluded": excluded}
        for metric in HEADINGS:
            place = {"structure": group.structure, **_model(evaluation, group.model), "metric": metric}
            yield {**place, **asdict(group.summary(metric)), **counts}


def _subgroup_rows(study: "Study") -> Rows:
    evaluation = study.scoring.evaluation
    for split in study.splits:
        parts = ((level, split.part(group, level)) for level in split.levels for group in evaluation.groups)
        for level, part in parts:
            if part.scores:
                place = {"trait": split.trait, "level": level, "structure": part.structure}
                means = {metric: part.mean(metric) for metric in ("dsc", "hd95_mm", "mda_mm")}
                yield {**place, **_model(evaluation, part.model), "n": len(part.scores), "passed": part.passed, **means}


def _paired_rows(tests: "Sequence[PairedTest]") -> Rows:
    for test in tests:
        yield {
            "structure": test.structure,
            "quantity": test.quantity,
            "first": test.first or "reference",
            "second": test.second,
            "first_mean": test.first_mean,
            "second_mean": test.second_mean,
            **{f"difference_{name}": value for name, value in asdict(test.difference).items()},
            "p": test.p,
            "p_holm": test.p_holm,
            "left_out": test.left_out,
            "better": test.ahead if test.significant else None,
        }
