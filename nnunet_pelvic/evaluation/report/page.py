"""``report.html``: one printable file that needs nothing else and names no patient."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation import results
from nnunet_pelvic.evaluation.alignment import Aligner
from nnunet_pelvic.evaluation.naming import meaning
from nnunet_pelvic.evaluation.pages import Redactor, structure_colors, write_page
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.report.charts import Charts, report_style
from nnunet_pelvic.evaluation.report.paired_tests import PairedTest
from nnunet_pelvic.evaluation.report.published import published_values
from nnunet_pelvic.evaluation.report.times import Times
from nnunet_pelvic.evaluation.report.views import case_views
from nnunet_pelvic.evaluation.results import Evaluation, Score
from nnunet_pelvic.evaluation.review.ratings import REFERENCE, SCALE, STAGES, Rating, shares, summarise_ratings

log = logging.getLogger(__name__)

CAVEATS = {
    results.NO_PREDICTION: "Cases without a prediction, whose structures count as missed",
    results.BAD_PREDICTION: "Predictions that could not be used, whose structures count as missed",
    results.BAD_REFERENCE: "Reference cases that could not be used, and are not scored",
    results.SKIPPED: "Reference cases that were left out on request, as they have no prediction",
    results.NO_REFERENCE: "Predictions that belong to no reference case",
    results.NO_DOSE: "Doses that could not be used",
    results.LEFT_OUT: "Files or scans that were left out",
    results.IDENTICAL: "Predictions that are identical to the reference, and may be copies of it",
    results.DOUBT: "Doubts about which ROI or scan was meant",
}


@dataclass(frozen=True)
class Example:
    """A model's best or worst case by mean DSC."""

    title: str
    case: str
    model: str
    dsc: float
    scores: list[Score]


def _examples(evaluation: Evaluation) -> list[Example]:
    examples = []
    for model, label in evaluation.model_labels.items():
        means = evaluation.mean_dsc(model)
        ranked = sorted(means, key=means.__getitem__)
        chosen = {"Best case": ranked[-1], "Worst case": ranked[0]} if len(ranked) > 1 else {"The case": ranked[0]}
        for title, case in chosen.items():
            scores = [score for score in evaluation.scores if (score.case, score.model) == (case, model)]
            title = f"{label}, {title.lower()}" if len(evaluation.model_labels) > 1 else title
            examples.append(Example(title, case, model, means[case], scores))
    return examples


def _views(example: Example, pair: Pair, aligner: Aligner, titles: Mapping[str, str], charts: Charts) -> str:
    aligned = aligner(pair)
    predicted = aligned.predicted[example.model]
    layers = {
        titles[key]: (roi.mask, predicted[key].mask if key in predicted else None)
        for key, roi in aligned.reference.items()
    }
    # The body outline would shade everything else.
    organs = [s for s in example.scores if meaning(s.structure) != meaning("External")] or example.scores
    weakest = min(organs, key=lambda score: score.metrics.dsc).structure
    ct = None
    try:
        ct = next((source.ct() for source in (pair.reference, *pair.predictions.values()) if source.has_ct), None)
    except InputError as error:
        log.warning("%s is shown without its CT. %s", example.case, error)
    colors = structure_colors(charts.evaluation.structures)
    return case_views(ct, {score.structure: layers[score.structure] for score in organs}, weakest, colors, charts.name)


def _set_labels(evaluation: Evaluation, models: Iterable[str]) -> dict[str, str]:
    """What to call the contour sets that ratings and times speak of; their own names may be folders' names."""
    known = evaluation.model_labels | {label: label for label in evaluation.model_labels.values()}
    known |= {"": "", REFERENCE: "Reference"}
    others = [model for model in dict.fromkeys(models) if model not in known]
    return known | {model: f"Contour set {number}" for number, model in enumerate(others, 1)}


def _rating_tables(ratings: Sequence[Rating], labels: Mapping[str, str]) -> list[dict[str, object]]:
    sets = defaultdict(list)
    for rating in sorted(ratings, key=lambda rating: (rating.stage, labels[rating.model])):
        sets[rating.stage, labels[rating.model]].append(rating)
    tables: list[dict[str, object]] = []
    for (stage, label), rated in sets.items():
        by_structure = defaultdict(list)
        for rating in rated:
            by_structure[meaning(rating.structure)].append(rating)
        rows = [(group[0].structure, summarise_ratings(group)) for group in by_structure.values()]
        tables.append(
            {
                "title": f"Stage {stage}, {STAGES[stage]} contours" + (f": {label}" if label else ""),
                "observers": {rating.observer.casefold(): rating.observer for rating in rated},
                "rows": sorted(rows, key=lambda row: row[0].casefold()),
                "all": summarise_ratings(rated),
            }
        )
    return tables


def write_report(
    path: Path,
    evaluation: Evaluation,
    pairs: Sequence[Pair],
    aligner: Aligner,
    titles: Mapping[str, str],
    tests: Sequence[PairedTest],
    ratings: Sequence[Rating],
    times: Mapping[str, Times],
) -> None:
    """Write the report. `aligner` reads the best and worst cases again, and `titles` names its structures."""
    by_name = {pair.reference.name: pair for pair in pairs}
    redact = Redactor(by_name[case].reference for case in evaluation.case_labels)
    charts, examples = Charts(evaluation, redact), _examples(evaluation)
    with report_style():
        pictures = {
            "boxes": charts.box_plots(),
            "scatter": charts.tg132_scatter(),
            "views": [_views(example, by_name[example.case], aligner, titles, charts) for example in examples],
            "dvhs": charts.dvh_overlays({f"{e.title} ({evaluation.case_labels[e.case]})": e.scores for e in examples}),
            "times": {model: charts.correction_times(t.by_structure) for model, t in times.items() if t.by_structure},
        }
    dose_tables = defaultdict(list)
    for test in tests:
        if not test.first and (test.first_mean or test.second_mean):
            dose_tables[test.structure, test.second].append(test)
    doses = [d.row for score in evaluation.scores for d in (score.reference_dose, score.prediction_dose) if d]
    kinds = Counter(note.kind for note in evaluation.notes)
    labels = _set_labels(evaluation, [*(rating.model for rating in ratings), *times])
    write_page(
        "report.html",
        path,
        evaluation=evaluation,
        today=date.today().isoformat(),
        redact=redact,
        pictures=pictures,
        examples=examples,
        caveats={text: kinds[kind] for kind, text in CAVEATS.items() if kinds[kind]},
        unused={
            kind: sorted({redact(note.detail) for note in evaluation.notes if note.kind == kind})
            for kind in (results.NOT_COMPARED, results.NOT_IN_REFERENCE)
        },
        published=published_values(evaluation.structures),
        model_tests=[test for test in tests if test.first],
        dosed=len({score.case for score in evaluation.scores if score.reference_dose}),
        dose_tables=dose_tables,
        partly_covered=sum((row["coverage_pct"] or 0) < 99.95 for row in doses),
        cross_checks=Counter(row.get("tps_agrees") for row in doses),
        scale=SCALE,
        rating_tables=_rating_tables(ratings, labels),
        estimates=[(g, shares([score.metrics.estimated_rating for score in g.scores])) for g in evaluation.groups],
        times=times,
        set_labels=labels,
    )
