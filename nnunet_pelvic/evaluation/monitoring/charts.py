"""Which series are watched, and the drifts that they show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.evaluation.monitoring import control
from nnunet_pelvic.evaluation.monitoring.control import PROMPT_LIMIT, STRICT_LIMIT, Stretch
from nnunet_pelvic.evaluation.monitoring.records import Record

ALL_STRUCTURES, SCANS = "All structures", "Scans"


@dataclass(frozen=True)
class Measure:
    """Attributes:
    name: As in the tables; `words` is as in a sentence.
    form: How a value is written.
    rise_limit: The CUSUM's limit for a rise. A fall always has the strict one.
    """

    name: str
    words: str
    form: str = "{:.0f} mm"
    rise_limit: float = STRICT_LIMIT

    @property
    def title(self) -> str:
        return self.words[0].upper() + self.words[1:]


ADDED_PATH = Measure("apl_mm", "added path length", rise_limit=PROMPT_LIMIT)
SURFACE_DSC = Measure("surface_dsc", "surface DSC", "{:.3f}")
DELETED = Measure("deleted", "share deleted", "{:.0%}", PROMPT_LIMIT)
CONFIDENCE = Measure("confidence", "confidence", "{:.3f}")
TRAITS = (
    Measure("slice_mm", "slice spacing", "{:.3g} mm"),
    Measure("pixel_mm", "pixel size", "{:.2f} mm"),
    Measure("length_mm", "scanned length"),
    Measure("diameter_mm", "body diameter"),
    Measure("noise_hu", "noise", "{:.1f} HU"),
    Measure("fat_hu", "fat", "{:.0f} HU"),
    Measure("soft_tissue_hu", "soft tissue", "{:.0f} HU"),
)


@dataclass(frozen=True, eq=False)
class Point:
    """`number` is the patient's place in the order of delivery, from 1."""

    number: int
    record: Record
    value: float

    def __str__(self) -> str:
        return f"patient {self.number}" + (f" ({self.record.time:%Y-%m-%d})" if self.record.time else "")


@dataclass(frozen=True, eq=False, repr=False)
class Chart:
    """One measure of one structure, or of the scans, for one version of a model.

    Attributes:
        inherited: The values of the version that this one `replaced`, which its first patients are held against.
    """

    subject: str
    model: str
    measure: Measure
    points: Sequence[Point]
    replaced: str = ""
    inherited: Sequence[float] = ()

    def __repr__(self) -> str:
        return f"<Chart of {self.subject}, {self.measure.words}: {len(self.points)} patients>"

    @cached_property
    def values(self) -> NDArray[np.float64]:
        """The inherited ones, and then its own."""
        return np.array([*self.inherited, *(point.value for point in self.points)])

    def reference(self, index: int) -> NDArray[np.float64]:
        """What the point at `index` is held against."""
        return control.reference(self.values, len(self.inherited) + index)

    def typical(self, values: Sequence[float] | NDArray[np.float64]) -> float:
        return float(np.mean(values) if self.measure is DELETED else np.median(values))

    @cached_property
    def cusums(self) -> list[tuple[list[float], list[Stretch]]]:
        """For a rise, and for a fall."""
        scores = control.normal_scores(self.values)[len(self.inherited) :]
        rise = control.cusum(scores, self.measure.rise_limit, rising=True)
        return [rise, control.cusum(scores, STRICT_LIMIT, rising=False)]

    @property
    def latest_level(self) -> list[float]:
        """The values since the last drift that lasts began, or else all."""
        starts = [len(self.inherited) + drift.run.began for drift in self.drifts if drift.is_current]
        return self.values[max(starts, default=0) :].tolist()

    @property
    def is_learning(self) -> bool:
        return len(self.values) <= control.LEARNING

    @cached_property
    def drifts(self) -> list["Drift"]:
        runs = sorted((run for _, runs in self.cusums for run in runs), key=lambda run: run.signals[0])
        return [Drift(self, run) for run in runs]


@dataclass(frozen=True, eq=False)
class Drift:
    """A change that a chart has signalled. ``str(drift)`` says it in a sentence that names no patient."""

    chart: Chart
    run: Stretch

    def __repr__(self) -> str:
        return f"<Drift: {self}>"

    @property
    def began(self) -> Point:
        return self.chart.points[self.run.began]

    @property
    def found(self) -> Point:
        return self.chart.points[self.run.signals[0]]

    @property
    def before(self) -> float:
        return self.chart.typical(self.chart.reference(self.run.began))

    @property
    def span(self) -> slice:
        """Its points: up to the latest if it lasts, and otherwise up to its last signal."""
        return slice(self.run.began, None if self.is_current else self.run.signals[-1] + 1)

    @property
    def after(self) -> float:
        return self.chart.typical([point.value for point in self.chart.points[self.span]])

    @cached_property
    def is_current(self) -> bool:
        since = [point.value for point in self.chart.points[self.run.signals[-1] + 1 :]]
        return control.lasts(since, self.chart.reference(self.run.began), rose=self.run.rose)

    @property
    def change(self) -> str:
        form = self.chart.measure.form.format
        verb = "rose" if self.run.rose else "fell"
        levels = f" from {form(self.before)} to {form(self.after)}" if form(self.before) != form(self.after) else ""
        return f"{self.chart.measure.words} {verb}{levels}"

    def __str__(self) -> str:
        return f"{self.chart.subject}: {self.change}, from about {self.began} on; found at {self.found}."


def _readings(record: Record) -> Iterator[tuple[str, str, Measure, float | None]]:
    """The subject, model, measure and value of all that a record can add to a chart."""
    if len(record.contours) > 1 and record.edits:
        yield ALL_STRUCTURES, record.drawn_by, ADDED_PATH, record.apl_mm
    for name, contour in record.contours.items():
        edit = record.edits.get(name)
        if edit:
            yield name, contour.model, ADDED_PATH, edit.apl_mm
            yield name, contour.model, SURFACE_DSC, edit.surface_dsc
            yield name, contour.model, DELETED, float(edit.outcome == "deleted")
        yield name, contour.model, CONFIDENCE, contour.confidence
    for trait in TRAITS:
        yield SCANS, record.drawn_by, trait, record.traits.get(trait.name)


def control_charts(records: Sequence[Record]) -> list[Chart]:
    """Every chart that has a point, for records in the order of delivery."""
    series: defaultdict[tuple[str, str, Measure], list[Point]] = defaultdict(list)
    for number, record in enumerate(records, 1):
        for subject, model, measure, value in _readings(record):
            if value is not None:
                series[subject, model, measure].append(Point(number, record, value))
    charts: list[Chart] = []
    for (subject, model, measure), points in series.items():
        # A new version that doubles the edits is found as any other change is. Its confidence may differ freely.
        alike = [chart for chart in charts if chart.subject == subject and chart.measure is measure]
        earlier = None if measure is CONFIDENCE else _forerunner(alike, points[0])
        heritage = (earlier.model, earlier.latest_level) if earlier else ("", [])
        charts.append(Chart(subject, model, measure, points, *heritage))
    return charts


def _forerunner(alike: Sequence[Chart], first: Point) -> Chart | None:
    """The chart of the last version that drew the same structures, and has not been used since `first`."""
    ended = [chart for chart in alike if chart.points[-1].number < first.number]
    same_site = [chart for chart in ended if chart.points[-1].record.contours.keys() == first.record.contours.keys()]
    return max(same_site, key=lambda chart: chart.points[-1].number, default=None)
