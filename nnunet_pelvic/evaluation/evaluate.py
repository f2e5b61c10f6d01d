"""Commissioning in one call: geometry, dose, observers and time."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.comparison import Comparison, Paths, as_paths, find_comparison
from nnunet_pelvic.evaluation.criteria import Criteria, read_criteria
from nnunet_pelvic.evaluation.notes import warn
from nnunet_pelvic.evaluation.options import EvaluationOptions
from nnunet_pelvic.evaluation.report import CONTENTS
from nnunet_pelvic.evaluation.report.csv_files import write_metrics, write_study
from nnunet_pelvic.evaluation.results import Evaluation
from nnunet_pelvic.evaluation.scoring import score_cases
from nnunet_pelvic.files import output_folder

__all__ = ["EvaluationOptions", "evaluate"]


def evaluate(
    reference: Path | str,
    predictions: Paths,
    output: Path | str,
    options: EvaluationOptions | None = None,
    *,
    overwrite: bool = False,
    **changes: Any,
) -> Evaluation:
    """Score predictions against a reference, write the tables and ``report.html`` into `output`, and return the scores.

    Each side is one patient or a cohort of RTSTRUCTs, mask folders or nnU-Net label files. A case that cannot be read
    does not stop the others: it is in the result's `notes`, and if it is a prediction, its structures count as missed.

    Args:
        changes: Any of the `options` by itself, such as ``protocol="pelvis"``.
    """
    options = replace(options or EvaluationOptions(), **changes)
    paths = as_paths(predictions)
    if not paths:
        raise InputError("There is nothing to evaluate. Give at least one prediction.")
    inputs = [reference, *paths, *options.files]
    with output_folder(output, CONTENTS, inputs=inputs, overwrite=overwrite, shared=True) as folder:
        criteria = read_criteria(options.criteria)
        comparison = find_comparison(Path(reference), paths, options)
        if options.metrics_only:
            evaluation = score_cases(comparison, options, criteria).evaluation
        else:
            evaluation = _with_report(folder, comparison, options, criteria)
        write_metrics(folder, evaluation)
    warn(evaluation.notes)
    return evaluation


def _with_report(folder: Path, comparison: Comparison, options: EvaluationOptions, criteria: Criteria) -> Evaluation:
    # Importing these takes longer than scoring a patient does.
    from nnunet_pelvic.evaluation.report.page import write_report
    from nnunet_pelvic.evaluation.report.study import run_study

    study = run_study(comparison, options, criteria)
    write_study(folder, study)
    write_report(folder / "report.html", study)
    return study.scoring.evaluation
