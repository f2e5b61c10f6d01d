"""What an evaluation found."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from statistics import fmean
from typing import Any

from numpy.typing import NDArray

from nnunet_pelvic.evaluation.criteria import TG132, Tolerance
from nnunet_pelvic.evaluation.metrics import Metrics
from nnunet_pelvic.evaluation.notes import EXCLUSIONS, FAILURES, Note
from nnunet_pelvic.evaluation.statistics import MetricSummary, summarise

TITLE = "Auto-contouring commissioning report"
HEADINGS = {
    "dsc": "DSC",
    "dsc_exported": "DSC as exported",
    "hd95_mm": "HD95 (mm)",
    "msd_mm": "MSD (mm)",
    "mda_mm": "MDA (mm)",
    "surface_dsc": "Surface DSC",
    "apl_mm": "Added path (mm)",
    "volume_diff_pct": "Volume difference (%)",
}
WORST_NAMED = 3


@dataclass(frozen=True, eq=False)
class Dose:
    """Attributes:
    row: The indices, under their CSV headings.
    curve: ``(2, n)`` Gy and per cent, fine enough to draw; None if too little lies inside the dose grid.
    """

    row: dict[str, Any]
    curve: NDArray | None = field(repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    """One structure of one case, by one model.

    Attributes:
        metrics: Of both contours without what lies past the reference's open ends.
        dsc_exported: The DSC of the whole contours, as they were given.
        reference_roi: The ROI's name in its file; empty for a union built from its parts. Likewise `prediction_roi`.
        reference_dose: None without a dose. `prediction_dose` is None for a missed structure too.
    """

    case: str
    model: str
    structure: str
    metrics: Metrics
    dsc_exported: float
    reference_roi: str = ""
    prediction_roi: str = ""
    reference_dose: Dose | None = None
    prediction_dose: Dose | None = None
    tolerance: Tolerance = TG132

    @property
    def passed(self) -> bool:
        """Whether it is within the clinic's `tolerance` for the structure, or else TG-132's."""
        return self.tolerance.met_by(self.__getitem__)

    def __getitem__(self, metric: str) -> float:
        """A metric as the statistics use it: a miss must not cancel the volume that other cases have too much."""
        if metric == "volume_diff_pct" and self.metrics.missed:
            return -inf
        return self.dsc_exported if metric == "dsc_exported" else getattr(self.metrics, metric)

    def __repr__(self) -> str:
        return f"<Score of {self.structure} in {self.case} by {self.model}: DSC {self.metrics.dsc:.3f}>"


@dataclass(frozen=True, eq=False, repr=False)
class ScoreGroup:
    """One structure by one model, over the cases that count."""

    model: str
    structure: str
    scores: list[Score]
    _summaries: dict[str, MetricSummary] = field(default_factory=dict)

    def values(self, metric: str) -> list[float]:
        return [score[metric] for score in self.scores]

    def mean(self, metric: str) -> float:
        return fmean(self.values(metric))

    def summary(self, metric: str) -> MetricSummary:
        if metric not in self._summaries:
            self._summaries[metric] = summarise(self.values(metric))
        return self._summaries[metric]

    @property
    def missed(self) -> int:
        return sum(score.metrics.missed for score in self.scores)

    @property
    def false_positives(self) -> int:
        """The cases that lack the organ, and in which it was drawn."""
        return sum(score.metrics.false_positive for score in self.scores)

    @property
    def passed(self) -> int:
        """The cases that are within the tolerance."""
        return sum(score.passed for score in self.scores)

    @property
    def meets_tolerance(self) -> bool:
        """Whether the means are."""
        return self.scores[0].tolerance.met_by(self.mean)

    @property
    def meets_tg132(self) -> bool:
        """Whether the means meet TG-132, whatever the clinic's own tolerance."""
        return TG132.met_by(self.mean)

    def __repr__(self) -> str:
        return f"<{len(self.scores)} scores of {self.structure} by {self.model}: mean DSC {self.mean('dsc'):.3f}>"


@dataclass(frozen=True, eq=False)
class PatientScores:
    """All structures of one case, by one model."""

    case: str
    model: str
    scores: list[Score] = field(repr=False)

    @property
    def mean_dsc(self) -> float:
        return fmean(score.metrics.dsc for score in self.scores)

    @property
    def weakest(self) -> Score:
        return min(self.scores, key=lambda score: score.metrics.dsc)


@dataclass(eq=False, repr=False)
class Evaluation:
    """The result of `evaluate`. ``print(evaluation)`` gives a table of the means.

    Attributes:
        scores: Of all cases, those that are `excluded` too.
        case_labels: For each case's name, what the report calls it; likewise `model_labels`.
        protocol: The name of the protocol that was applied, if any.
        clipped: The structures that were clipped at an open end.
        tolerances: The clinic's own, by structure. The others have TG-132's.
    """

    scores: list[Score]
    structures: list[str]
    case_labels: dict[str, str]
    model_labels: dict[str, str]
    tolerance_mm: float
    title: str = TITLE
    protocol: str | None = None
    clipped: tuple[str, ...] = ()
    notes: list[Note] = field(default_factory=list)
    tolerances: dict[str, Tolerance] = field(default_factory=dict)

    @cached_property
    def excluded(self) -> dict[str, str]:
        """The cases that are kept out of the verdict, each with the first reason, such as "training patient"."""
        reasons: dict[str, str] = {}
        for note in self.notes:
            if note.kind in EXCLUSIONS and note.case in self.case_labels:
                reasons.setdefault(note.case, note.kind)
        return reasons

    @property
    def has_verdict(self) -> bool:
        """Whether any case counts. If none does, the means are of the excluded cases, and prove nothing."""
        return len(self.excluded) < len(self.case_labels)

    @cached_property
    def counted(self) -> list[Score]:
        """The scores that the means and tests rest on."""
        return [score for score in self.scores if score.case not in self.excluded] or self.scores

    @cached_property
    def groups(self) -> list[ScoreGroup]:
        """The `counted` scores by structure, and within it by model."""
        found = defaultdict(list)
        for score in self.counted:
            found[score.structure, score.model].append(score)
        return [
            ScoreGroup(model, name, found[name, model])
            for name in self.structures
            for model in self.model_labels
            if found[name, model]
        ]

    @property
    def failed(self) -> list[str]:
        """The cases whose reference or prediction could not be used, in whole or in part."""
        return list(dict.fromkeys(note.case for note in self.notes if note.kind in FAILURES))

    @cached_property
    def by_patient(self) -> list[PatientScores]:
        """Of all cases: the worst first, and the excluded ones last."""
        found = defaultdict(list)
        for score in self.scores:
            found[score.case, score.model].append(score)
        patients = [PatientScores(case, model, scores) for (case, model), scores in found.items()]
        return sorted(patients, key=lambda patient: (patient.case in self.excluded, patient.mean_dsc))

    def ranked(self, model: str) -> list[PatientScores]:
        """One model's cases that count, the worst first."""
        counted = {score.case for score in self.counted}
        return [patient for patient in self.by_patient if patient.model == model and patient.case in counted]

    def mean_dsc(self, model: str) -> dict[str, float]:
        """Each case's mean over its structures, the excluded ones too."""
        return {patient.case: patient.mean_dsc for patient in self.by_patient if patient.model == model}

    @property
    def exclusions(self) -> list[str]:
        """A sentence for each reason that keeps cases out of the verdict. It names no patient."""
        cases = len(self.case_labels)
        return [
            f"{count} of {cases} cases {'is' if count == 1 else 'are'} kept out of the verdict: {EXCLUSIONS[kind]}."
            for kind, count in Counter(self.excluded.values()).items()
        ]

    def __repr__(self) -> str:
        counts = f"cases={len(self.case_labels)} structures={len(self.structures)} models={len(self.model_labels)}"
        return f"<Evaluation {counts}>"

    def __str__(self) -> str:
        lines = [*self._table(), *self.exclusions]
        false_positives = Counter(score.structure for score in self.counted if score.metrics.false_positive)
        if false_positives:
            drawn = ", ".join(f"{name} ({count})" for name, count in false_positives.items())
            lines.append(f"False positives, drawn where the organ is absent: {drawn}.")
        if not self.has_verdict:
            return "\n".join([*lines, "There is no verdict: these figures are of those cases, and prove nothing."])
        for model in self.model_labels:
            ranked = self.ranked(model)
            if len(ranked) > 1:
                worst = ", ".join(f"{patient.case} ({patient.mean_dsc:.2f})" for patient in ranked[:WORST_NAMED])
                lines.append(f"Lowest mean DSC{f' with {model}' if len(self.model_labels) > 1 else ''}: {worst}.")
        return "\n".join(lines)

    def _table(self) -> list[str]:
        verdict = "Pass" if self.tolerances else "TG-132"
        rows = [["Structure", "Model", "Cases", "Missed", "DSC", "DSC exported", "HD95 mm", "MSD mm", verdict]]
        for group in self.groups:
            cases = len(group.scores)
            overlaps = [f"{group.mean(metric):.3f}" for metric in ("dsc", "dsc_exported")]
            distances = [f"{group.mean(metric):.2f}" for metric in ("hd95_mm", "msd_mm")]
            passed = f"{group.passed}/{cases}" if self.has_verdict else "-"
            rows.append([group.structure, group.model, str(cases), str(group.missed), *overlaps, *distances, passed])
        shown = [i for i in range(len(rows[0])) if i != 1 or len(self.model_labels) > 1]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(f"{row[i]:{'<' if i < 2 else '>'}{widths[i]}}" for i in shown) for row in rows]
