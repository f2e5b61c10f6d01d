"""``report.html``: one printable file that needs nothing else and names no patient."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from itertools import groupby
from pathlib import Path

import numpy as np

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.naming import meaning
from nnunet_pelvic.evaluation.notes import CAVEATS, NOT_COMPARED, NOT_IN_REFERENCE
from nnunet_pelvic.evaluation.pages import structure_colors, write_page
from nnunet_pelvic.evaluation.report.charts import Charts, report_style
from nnunet_pelvic.evaluation.report.paired_tests import leads
from nnunet_pelvic.evaluation.report.published import published_values
from nnunet_pelvic.evaluation.report.study import Study
from nnunet_pelvic.evaluation.report.subgroups import LEAST_CASES, TRAITS
from nnunet_pelvic.evaluation.report.views import case_views
from nnunet_pelvic.evaluation.results import WORST_NAMED, Evaluation, PatientScores
from nnunet_pelvic.evaluation.review.key import REFERENCE
from nnunet_pelvic.evaluation.review.ratings import SCALE, STAGES, Rating, shares, summarise_ratings
from nnunet_pelvic.evaluation.scoring import Scoring
from nnunet_pelvic.geometry.volume import Mask

log = logging.getLogger(__name__)

WHOLLY_COVERED_PCT = 99.95
CASES_FOR_EACH_VIEW = 4  # so that a small cohort shows its worst case, and a large one its three worst


def write_report(path: Path, study: Study) -> None:
    evaluation = study.scoring.evaluation
    labels = _set_labels(study)
    write_page(
        "report.html",
        path,
        evaluation=evaluation,
        study=study,
        today=date.today().isoformat(),
        redact=study.redact,
        pictures=_pictures(study),
        batches=[list(groups) for _, groups in groupby(evaluation.groups, key=lambda group: group.structure)],
        worst={model: evaluation.ranked(model)[:WORST_NAMED] for model in evaluation.model_labels},
        leads=leads(study.model_tests),
        identities=_identities(study.scoring),
        published=published_values(list(dict.fromkeys(group.structure for group in evaluation.groups))),
        traits=TRAITS,
        least_cases=LEAST_CASES,
        scale=SCALE,
        rating_tables=_rating_tables(study.ratings, labels),
        estimates={g: shares([score.metrics.estimated_rating for score in g.scores]) for g in evaluation.groups},
        set_labels=labels,
        **_caveats(study),
        **_dose(study),
    )


def _caveats(study: Study) -> dict[str, object]:
    notes = study.scoring.evaluation.notes
    counts = Counter(note.kind for note in notes)
    unused = {}
    for kind in (NOT_COMPARED, NOT_IN_REFERENCE):
        rois = {note.detail for note in notes if note.kind == kind}
        named = sorted(filter(study.redact.is_impersonal, rois))
        unused[kind] = named, len(rois) - len(named)
    return {"caveats": {text: counts[kind] for kind, text in CAVEATS.items() if counts[kind]}, "unused": unused}


def _dose(study: Study) -> dict[str, object]:
    scores = study.scoring.evaluation.counted
    tables = defaultdict(list)
    for test in study.dose_tests:
        if test.first_mean or test.second_mean:
            tables[test.structure, test.second].append(test)
    rows = [dose.row for score in scores for dose in (score.reference_dose, score.prediction_dose) if dose]
    return {
        "dosed": len({score.case for score in scores if score.reference_dose}),
        "dose_tables": tables,
        "partly_covered": sum((row["coverage_pct"] or 0) < WHOLLY_COVERED_PCT for row in rows),
        "cross_checks": Counter(row.get("tps_agrees") for row in rows),
    }


def _identities(scoring: Scoring) -> dict[str, Counter[tuple[str, ...]]]:
    """For each model, the weights and precisions that drew its contours, each with its number of cases."""
    found: dict[str, Counter[tuple[str, ...]]] = {model: Counter() for model in scoring.evaluation.model_labels}
    for pair in scoring.comparison.pairs:
        for model, origin in pair.origins.items():
            for identity in origin.identities:
                found[model][
                    tuple(str(identity.get(key) or "") for key in ("name", "date", "digest", "precision"))
                ] += 1
    return found


def _pictures(study: Study) -> dict[str, object]:
    evaluation = study.scoring.evaluation
    colors = structure_colors(evaluation.structures, study.scoring.aligner.protocol)
    charts = Charts(evaluation, study.redact, colors)
    examples = _examples(evaluation)
    extremes = {
        f"{charts.label(patient.model) + ', ' if len(evaluation.model_labels) > 1 else ''}{title}": patient.scores
        for patient, title in examples.items()
        if title
    }
    with report_style():
        return {
            "boxes": charts.box_plots(),
            "scatter": charts.tg132_scatter(),
            "examples": examples,
            "views": {patient: _views(patient, study.scoring, charts) for patient in examples},
            "dvhs": charts.dvh_overlays(extremes),
            "times": {m: charts.correction_times(t.by_structure) for m, t in study.times.items() if t.by_structure},
        }


def _examples(evaluation: Evaluation) -> dict[PatientScores, str]:
    """Each model's worst cases and its best one. The very worst and the best have a title."""
    examples: dict[PatientScores, str] = {}
    for model in evaluation.model_labels:
        ranked = evaluation.ranked(model)
        examples |= dict.fromkeys(ranked[: min(len(ranked) // CASES_FOR_EACH_VIEW, WORST_NAMED)], "")
        for patients, word in ((ranked[:1], " (worst)"), (ranked[1:][-1:], " (best)")):
            examples |= {p: evaluation.case_labels[p.case] + (word if len(ranked) > 1 else "") for p in patients}
    return examples


def _views(patient: PatientScores, scoring: Scoring, charts: Charts) -> str:
    pair = next(pair for pair in scoring.comparison.pairs if pair.reference.name == patient.case)
    aligned = scoring.aligner(pair)
    nothing = Mask.from_array(np.zeros((1, 1, 1), bool), aligned.grid)
    reference, predicted = (
        {scoring.titles[key]: roi.whole for key, roi in rois.items()}
        for rois in (aligned.reference, aligned.predicted[patient.model])
    )
    hiding = _hiding_others([score.structure for score in patient.scores], scoring)
    organs = [score for score in patient.scores if score.structure not in hiding] or patient.scores
    weakest = min(organs, key=lambda score: score.metrics.dsc).structure
    layers = {s.structure: (reference.get(s.structure, nothing), predicted.get(s.structure, nothing)) for s in organs}
    try:
        ct = pair.ct()
    except InputError as error:
        ct = None
        log.warning("%s is shown without its CT. %s", patient.case, error)
    return case_views(ct, layers, weakest, charts.colors, charts.name)


def _hiding_others(structures: Sequence[str], scoring: Scoring) -> set[str]:
    """The body outline, and the unions whose parts are all there."""
    protocol = scoring.aligner.protocol
    specs = protocol.structures if protocol else ()
    unions = {spec.name for spec in specs if spec.union_of and set(spec.union_of) <= set(structures)}
    return unions | {name for name in structures if meaning(name) == meaning("External")}


def _set_labels(study: Study) -> dict[str, str]:
    """What to call the contour sets that ratings and times speak of."""
    models = [*(rating.model for rating in study.ratings), *study.times]
    others = {model: f"{study.redact(model)} (not scored here)" for model in models}
    return others | study.scoring.evaluation.model_labels | {"": "", REFERENCE: "Reference"}


def _rating_tables(ratings: Iterable[Rating], labels: Mapping[str, str]) -> list[dict[str, object]]:
    sets = defaultdict(list)
    for rating in ratings:
        if rating.rating:
            sets[rating.stage, rating.model].append(rating)
    tables: list[dict[str, object]] = []
    for stage, model in sorted(sets, key=lambda place: (place[0], labels[place[1]])):
        rated = sets[stage, model]
        structures = sorted({rating.structure for rating in rated}, key=str.casefold)
        tables.append(
            {
                "title": f"Stage {stage}, {STAGES[stage]} contours" + (f": {labels[model]}" if model else ""),
                "observers": {rating.observer.casefold(): rating.observer for rating in rated},
                "rows": [(name, summarise_ratings([r for r in rated if r.structure == name])) for name in structures],
                "all": summarise_ratings(rated),
                "unseen": sum(not rating.shown for rating in rated),
            }
        )
    return tables
