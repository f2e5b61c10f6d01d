"""The tables that `evaluate` writes. Unlike the report, they carry the cases' own names."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from nnunet_pelvic.evaluation.results import HEADINGS, Evaluation

if TYPE_CHECKING:
    from nnunet_pelvic.evaluation.report.paired_tests import PairedTest

Rows = Iterator[dict[str, object]]
FORMAT_VERSION = 1


def _model(evaluation: Evaluation, model: str) -> dict[str, object]:
    return {"model": model} if len(evaluation.model_labels) > 1 else {}


def metric_rows(evaluation: Evaluation) -> Rows:
    for score in evaluation.scores:
        metrics = score.metrics
        yield {
            "case": score.case,
            "structure": score.structure,
            **_model(evaluation, score.model),
            **asdict(metrics),
            "volume_diff_cc": metrics.volume_diff_cc,
            "volume_diff_pct": metrics.volume_diff_pct,
            "tg132": "pass" if metrics.meets_tg132 else "fail",
            "estimated_rating": metrics.estimated_rating,
            "status": "missed" if metrics.missed else "scored",
            "reference_roi": score.reference_roi,
            "prediction_roi": score.prediction_roi,
            "tolerance_mm": evaluation.tolerance_mm,
            "case_label": evaluation.case_labels[score.case],
            "model_label": evaluation.model_labels[score.model],
        }


def dvh_rows(evaluation: Evaluation) -> Rows:
    first = next(iter(evaluation.model_labels))
    for score in evaluation.scores:
        if score.reference_dose is None:
            continue
        place = {"case": score.case, "structure": score.structure}
        if score.model == first:
            yield {**place, "contours": "reference", **_model(evaluation, ""), **score.reference_dose.row, **place}
        values = score.prediction_dose.row if score.prediction_dose else {"note": "missed"}
        yield {**place, "contours": "prediction", **_model(evaluation, score.model), **values, **place}


def summary_rows(evaluation: Evaluation) -> Rows:
    for group in evaluation.groups:
        for metric in HEADINGS:
            place = {"structure": group.structure, **_model(evaluation, group.model), "metric": metric}
            yield {**place, **asdict(group.summary(metric)), "missed": group.missed}


def paired_rows(tests: "Sequence[PairedTest]") -> Rows:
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
        }


def note_rows(evaluation: Evaluation) -> Rows:
    return (asdict(note) for note in evaluation.notes)
