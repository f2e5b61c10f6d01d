"""Commissioning in one call: geometry, dose, observers and time."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.evaluation.alignment import Aligner
from nnunet_pelvic.evaluation.naming import Naming, case_labels, model_labels
from nnunet_pelvic.evaluation.pairing import Pair, pair_cases
from nnunet_pelvic.evaluation.report import csv_files
from nnunet_pelvic.evaluation.report.times import read_times
from nnunet_pelvic.evaluation.results import (
    BAD_PREDICTION,
    BAD_REFERENCE,
    IDENTICAL,
    NOT_COMPARED,
    NOT_IN_REFERENCE,
    SKIPPED,
    TITLE,
    Evaluation,
    Note,
    Score,
)
from nnunet_pelvic.evaluation.review.ratings import read_ratings
from nnunet_pelvic.evaluation.scoring import Scorer, score_cases, titles
from nnunet_pelvic.evaluation.sources import stored_protocol
from nnunet_pelvic.files import new_folder, require_free
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.tables import write_table

log = logging.getLogger(__name__)

OUTPUTS = ("metrics.csv", "notes.csv", "dvh.csv", "summary.csv", "tests.csv", "observers.csv", "report.html")
MAX_TOLERANCE_MM = 100
ROI_WARNINGS = {
    NOT_COMPARED: "these reference ROIs were not compared",
    NOT_IN_REFERENCE: "these predicted ROIs have no reference",
    IDENTICAL: "these predictions are identical to the reference (if they are copies of it, see --suffix)",
}


def evaluate(
    reference: Path | str,
    predictions: Path | str | Sequence[Path | str],
    output: Path | str,
    *,
    protocol: Protocol | Path | str | None = None,
    names: Sequence[str] = (),
    suffixes: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
    pseudonyms: Path | None = None,
    structure_set: str | None = None,
    plan: str | None = None,
    skip_unpredicted: bool = False,
    tolerance_mm: float = 2.0,
    indices: Sequence[str] = (),
    tps_dvh: Path | None = None,
    ratings: Sequence[Path] = (),
    keys: Sequence[Path] = (),
    times: Path | None = None,
    manual_minutes: float | None = None,
    title: str = TITLE,
    metrics_only: bool = False,
    overwrite: bool = False,
) -> Evaluation:
    """Score predictions against a reference, write the tables and ``report.html`` into `output`, and return the scores.

    Each side is one patient or a cohort of RTSTRUCTs, mask folders or nnU-Net label files. A case that cannot be read
    does not stop the others: it is in the result's `notes`, and if it is a prediction, its structures count as missed.

    Args:
        protocol: Decides what is scored, under which names, and where it is clipped. Label files bring their own.
        names: What to call the models. Otherwise the CSV files use their folders' names, and the report letters.
        suffixes: Endings that mark predicted ROIs, for contour sets inside one RTSTRUCT; each is a model.
        title: The report's heading.
        aliases: For an ROI name of either side, the name to treat it as.
        pseudonyms: The key that `convert` wrote, to pair label files with the original cases.
        structure_set: Which of the reference's structure sets to use, and likewise `plan` for its doses.
        skip_unpredicted: Leave out reference cases that no model predicted, instead of counting them as missed.
        tolerance_mm: For surface DSC and added path length.
        indices: DVH indices besides the usual ones, such as ``D0.1cc`` or ``V45Gy``.
        tps_dvh: The planning system's DVHs as a cross-check: a file, or a folder of them named after the cases.
        ratings: Files saved by the review page; `keys` are the pages' key files.
        times: A table of correction times; `manual_minutes` is the time to draw one case from scratch.
        metrics_only: Write ``metrics.csv`` only, reading no CT pixels and no dose.
    """
    output = Path(output)
    paths = [Path(path) for path in ([predictions] if isinstance(predictions, Path | str) else predictions)]
    if not paths:
        raise InputError("There is nothing to evaluate. Give at least one prediction.")
    if not 0 <= tolerance_mm <= MAX_TOLERANCE_MM:
        raise InputError(f"The tolerance is {tolerance_mm:g} mm. Give one from 0 to {MAX_TOLERANCE_MM} mm.")
    if manual_minutes is not None and not (times and 0 < manual_minutes < math.inf):
        raise InputError("--manual-minutes takes a positive number, and needs the correction times (--times).")
    if metrics_only and (indices or tps_dvh or ratings or times):
        raise InputError("--metrics-only writes no dose, ratings or times. Leave out either it or those options.")
    if output.is_file():
        raise InputError(f"{output} is a file. Give the name of a folder to write.")
    for name in OUTPUTS:
        require_free(output / name, overwrite=overwrite)
    rated = read_ratings(ratings, keys)
    timed = read_times(times, manual_minutes=manual_minutes) if times else {}
    rules = None if protocol is None else load_protocol(protocol)

    pairing = pair_cases(
        Path(reference),
        paths,
        names=names,
        suffixes=suffixes,
        pseudonyms=pseudonyms,
        structure_set=structure_set,
        plan=plan,
    )
    pairs, notes = pairing.pairs, pairing.notes
    if skip_unpredicted:
        skipped = {pair.reference.name for pair in pairs if not pair.predictions}
        pairs = [pair for pair in pairs if pair.predictions]
        notes = [note for note in notes if note.case not in skipped]
        notes += [Note(SKIPPED, "It has no prediction.", case) for case in sorted(skipped)]
    if rules is None and (rules := stored_protocol(pairing.cohorts)):
        log.info("Using the protocol %s, which the label files bring with them.", rules.name)
    dose = None
    if not metrics_only:
        from nnunet_pelvic.evaluation.dose_scores import DoseScorer

        dose = DoseScorer.from_options(indices, tps_dvh, [pair.reference for pair in pairs])

    aligner = Aligner(pairing.suffixes, Naming(suffixes, aliases or {}), rules)
    scores, more, aligner = score_cases(pairs, Scorer(aligner, tolerance_mm, dose))
    notes += more
    _require_scores(scores, notes, pairs, reference)
    named = {key: key for key in (spec.name for spec in rules.structures)} if rules else titles(scores)
    order = {
        key: place for place, key in enumerate(named if rules else sorted(named, key=lambda k: named[k].casefold()))
    }
    scores.sort(key=lambda score: (score.case, order[score.structure]))
    scored = {score.structure for score in scores}
    cases = list(dict.fromkeys(score.case for score in scores))
    evaluation = Evaluation(
        scores=[replace(score, structure=named[score.structure]) for score in scores],
        structures=list(dict.fromkeys(named[key] for key in order if key in scored)),
        case_labels=case_labels(cases),
        model_labels=model_labels(list(pairing.suffixes), chosen=bool(names or (suffixes and len(paths) == 1))),
        tolerance_mm=tolerance_mm,
        title=title,
        protocol=rules.name if rules else None,
        clipped=tuple(s.name for s in rules.structures if s.open_ends and s.name in scored) if rules else (),
        notes=notes,
    )
    _warn(notes)

    with new_folder(output, overwrite=True) as folder:
        tables = {"metrics.csv": csv_files.metric_rows(evaluation), "notes.csv": csv_files.note_rows(evaluation)}
        if dose:
            from nnunet_pelvic.evaluation.report.page import write_report
            from nnunet_pelvic.evaluation.report.paired_tests import dose_tests, model_tests

            tests = dose_tests(evaluation, dose.tested) + model_tests(evaluation)
            tables["dvh.csv"] = csv_files.dvh_rows(evaluation)
            tables["summary.csv"] = csv_files.summary_rows(evaluation)
            tables["tests.csv"] = csv_files.paired_rows(tests)
            tables["observers.csv"] = map(asdict, rated)
            write_report(folder / "report.html", evaluation, pairs, aligner, named, tests, rated, timed)
        for name, rows in tables.items():
            if versioned := [{**row, "format_version": csv_files.FORMAT_VERSION} for row in rows]:
                write_table(folder / name, versioned)
        stale = [name for name in OUTPUTS if not (folder / name).exists()]
    for name in stale:  # an earlier run's report must not stand beside these figures
        (output / name).unlink(missing_ok=True)
    return evaluation


def _require_scores(scores: list[Score], notes: list[Note], pairs: list[Pair], reference: Path | str) -> None:
    """Refuse a run in which nothing was really compared."""
    failures = [note for note in notes if note.kind in (BAD_REFERENCE, BAD_PREDICTION)]
    failed = {(note.case, note.model) for note in failures}
    sides = [(pair.reference.name, model) for pair in pairs for model in pair.predictions]
    if all(failed & {(case, model), (case, "")} for case, model in sides):
        raise InputError(f"No case could be scored. {failures[0].detail}")
    if not scores:
        rois = name_some(dict.fromkeys(note.detail for note in notes if note.kind == NOT_COMPARED), 12)
        raise InputError(
            f"No ROI of {reference} ({rois}) matches one of the protocol or the predictions. "
            "Say which mean the same with --alias or a protocol (-p), and mark sets inside one RTSTRUCT with --suffix."
        )


def _warn(notes: list[Note]) -> None:
    for note in notes:
        if note.kind not in (*ROI_WARNINGS, SKIPPED):
            log.warning("%s", note)
    for kind, text in ROI_WARNINGS.items():
        if rois := dict.fromkeys(note.detail for note in notes if note.kind == kind):
            log.warning("In some or all cases, %s: %s.", text, name_some(rois, 20))
