"""What an evaluation found."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from statistics import fmean
from typing import Any

from numpy.typing import NDArray

from nnunet_pelvic.evaluation.metrics import Metrics, meets_tg132
from nnunet_pelvic.evaluation.statistics import MetricSummary, summarise

TITLE = "Auto-contouring commissioning report"
HEADINGS = {
    "dsc": "DSC",
    "hd95_mm": "HD95 (mm)",
    "msd_mm": "MSD (mm)",
    "mda_mm": "MDA (mm)",
    "surface_dsc": "Surface DSC",
    "apl_mm": "Added path (mm)",
    "volume_diff_pct": "Volume difference (%)",
}


@dataclass(frozen=True, eq=False)
class Dose:
    """Attributes:
    row: The indices, under their CSV headings.
    curve: ``(2, n)`` Gy and per cent, fine enough to draw; None if too little lies inside the dose grid.
    """

    row: dict[str, Any]
    curve: NDArray | None


@dataclass(frozen=True, eq=False)
class Score:
    """One structure of one case, by one model.

    Attributes:
        reference_roi: The ROI's own name; empty for a union built from its parts, and likewise `prediction_roi`.
        reference_dose: None without a dose. `prediction_dose` is None for a missed structure too.
    """

    case: str
    model: str
    structure: str
    metrics: Metrics
    reference_roi: str = ""
    prediction_roi: str = ""
    reference_dose: Dose | None = None
    prediction_dose: Dose | None = None

    def __getitem__(self, metric: str) -> float:
        """A metric as the statistics use it: a miss must not cancel the volume that other cases have too much."""
        return -inf if metric == "volume_diff_pct" and self.metrics.missed else getattr(self.metrics, metric)


@dataclass(frozen=True, eq=False)
class ScoreGroup:
    """One structure by one model, over all cases whose reference has it."""

    model: str
    structure: str
    scores: list[Score]

    def values(self, metric: str) -> list[float]:
        return [score[metric] for score in self.scores]

    def summary(self, metric: str) -> MetricSummary:
        return summarise(self.values(metric))

    @property
    def missed(self) -> int:
        return sum(score.metrics.missed for score in self.scores)

    @property
    def passed(self) -> int:
        """The cases that meet TG-132."""
        return sum(score.metrics.meets_tg132 for score in self.scores)

    @property
    def meets_tg132(self) -> bool:
        """Whether the means do."""
        return meets_tg132(fmean(self.values("dsc")), fmean(self.values("mda_mm")))


@dataclass(frozen=True)
class Note:
    """Something that was left out or is in doubt. `detail` may name the patient, so it stays out of the report."""

    kind: str
    detail: str
    case: str = ""
    model: str = ""

    def __str__(self) -> str:
        return f"{self.case or self.model}: {self.kind}. {self.detail}" if self.case or self.model else self.detail


NOT_COMPARED = "reference ROI not compared"
NOT_IN_REFERENCE = "predicted ROI not compared"
NO_PREDICTION = "no prediction"
BAD_PREDICTION = "unusable prediction"
BAD_REFERENCE = "unusable reference"
NO_REFERENCE = "no reference"
LEFT_OUT = "left out"
NO_DOSE = "unusable dose"
SKIPPED = "skipped"
IDENTICAL = "identical to the reference"
DOUBT = "doubt"


@dataclass(eq=False)
class Evaluation:
    """The result of `evaluate`. ``print(evaluation)`` gives a table of the means.

    Attributes:
        case_labels: For each case's name, what the report calls it; likewise `model_labels`.
        protocol: The name of the protocol that was applied, if any.
        clipped: The structures that were clipped at an open end.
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

    @cached_property
    def groups(self) -> list[ScoreGroup]:
        """By structure, and within it by model."""
        found = defaultdict(list)
        for score in self.scores:
            found[score.structure, score.model].append(score)
        return [ScoreGroup(model, name, found[name, model]) for name in self.structures for model in self.model_labels]

    @property
    def failed(self) -> list[str]:
        """The cases whose reference or prediction could not be used."""
        return list(dict.fromkeys(note.case for note in self.notes if note.kind in (BAD_REFERENCE, BAD_PREDICTION)))

    def mean_dsc(self, model: str) -> dict[str, float]:
        """Each case's mean over its structures."""
        found = defaultdict(list)
        for score in self.scores:
            if score.model == model:
                found[score.case].append(score.metrics.dsc)
        return {case: fmean(values) for case, values in found.items()}

    def __str__(self) -> str:
        lines = [["Structure", "Model", "Cases", "Missed", "DSC", "HD95 mm", "MSD mm", "TG-132"]]
        for group in self.groups:
            dsc, hd95, msd = (fmean(group.values(metric)) for metric in ("dsc", "hd95_mm", "msd_mm"))
            n, figures = len(group.scores), [f"{dsc:.3f}", f"{hd95:.2f}", f"{msd:.2f}"]
            lines.append([group.structure, group.model, str(n), str(group.missed), *figures, f"{group.passed}/{n}"])
        shown = [i for i in range(len(lines[0])) if i != 1 or len(self.model_labels) > 1]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(f"{line[i]:{'<' if i < 2 else '>'}{widths[i]}}" for i in shown) for line in lines)
