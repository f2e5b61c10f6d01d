"""What monitoring found."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from nnunet_pelvic.evaluation.monitoring.charts import ALL_STRUCTURES, SCANS, Chart, Drift, control_charts
from nnunet_pelvic.evaluation.monitoring.control import LEARNING
from nnunet_pelvic.evaluation.monitoring.records import Record, Standing

NAMED = 5
STALE = 10  # deliveries since the last set that counts, from which a calm chart may just be an old one
NOT_COUNTED: dict[Standing, str] = {
    "not returned": "not back",
    "untouched": "back unapproved and unchanged",
    "rejected": "rejected",
}


@dataclass(frozen=True, eq=False, repr=False)
class Subject:
    """The charts of one structure, or of the scans, for one version of a model."""

    name: str
    model: str
    charts: dict[str, Chart]

    @property
    def drifts(self) -> list[Drift]:
        return [drift for chart in self.charts.values() for drift in chart.drifts]

    @property
    def state(self) -> str:
        if any(drift.is_current for drift in self.drifts):
            return "drifted"
        edits = self.charts.get("apl_mm")
        if self.name != SCANS and edits is None:
            return "no edits known"
        return "learning" if (edits or next(iter(self.charts.values()))).is_learning else "steady"

    def count(self, measure: str) -> int:
        return len(self.charts[measure].points) if measure in self.charts else 0

    def typical(self, measure: str) -> str:
        """The median over its own patients, as it is written."""
        chart = self.charts.get(measure)
        return chart.measure.form.format(chart.typical([point.value for point in chart.points])) if chart else "-"


def _in_order(record: Record) -> tuple[datetime, list[str]]:
    """By time, and then by name with numbers in their order."""
    return record.time or datetime.min, [part.zfill(20) for part in re.split(r"(\d+)", record.case)]


class Monitoring:
    """The result of `monitor`. ``print(monitoring)`` gives a table, the drifts and the most-edited patients.

    Attributes:
        records: In the order of delivery. The page and the drifts call each by its place here, from 1.
        failed: The cases whose contours could not be used.
        patient_ids: For a node's series, the patient's ID, if it is in the list that the user gave.
    """

    def __init__(
        self, records: Iterable[Record], failed: Sequence[str] = (), patient_ids: Mapping[str, str] | None = None
    ) -> None:
        self.patient_ids = dict(patient_ids or {})
        self.records = sorted(records, key=_in_order)
        self.failed = list(failed)

    @cached_property
    def subjects(self) -> list[Subject]:
        """All structures together, then each, then the scans; a structure's model versions stand side by side."""
        found: defaultdict[tuple[str, str], dict[str, Chart]] = defaultdict(dict)
        for chart in control_charts(self.records):
            found[chart.subject, chart.model][chart.measure.name] = chart
        order = list(dict.fromkeys([ALL_STRUCTURES, *(name for name, _ in found if name != SCANS), SCANS]))
        subjects = [Subject(name, model, charts) for (name, model), charts in found.items()]
        return sorted(subjects, key=lambda subject: order.index(subject.name))

    @cached_property
    def models(self) -> dict[str, int]:
        """A number for each model version, in the order of first use."""
        names = (name for r in self.records for name in (*(c.model for c in r.contours.values()), r.drawn_by))
        return {name: number for number, name in enumerate(dict.fromkeys(names), 1)}

    @cached_property
    def drifts(self) -> list[Drift]:
        """All that were ever signalled, the latest first."""
        drifts = [drift for subject in self.subjects for drift in subject.drifts]
        return sorted(drifts, key=lambda drift: -drift.found.number)

    @cached_property
    def current_drifts(self) -> list[Drift]:
        """Those that last, of the model versions that no other has replaced."""
        replaced = {chart.replaced for subject in self.subjects for chart in subject.charts.values()}
        return [drift for drift in self.drifts if drift.is_current and drift.chart.model not in replaced]

    @cached_property
    def most_edited(self) -> list[tuple[int, Record]]:
        """The patients who were edited, each with their number; those with the most added path first."""
        edited = [(number, record) for number, record in enumerate(self.records, 1) if record.is_edited]
        return sorted(edited, key=lambda entry: -entry[1].apl_mm)

    @property
    def tally(self) -> str:
        """How many sets were delivered, and how many of them count."""
        reviews = Counter(record.review for record in self.records)
        counted = f"{reviews['approved']} came back approved"
        if reviews["unapproved"]:
            counted += f", and {reviews['unapproved']} edited but not marked as approved"
        others = ", ".join(f"{reviews[review]} {words}" for review, words in NOT_COUNTED.items() if reviews[review])
        sentences = [f"Of {len(self.records)} delivered, {counted}.", others and f"Not counted: {others}."]
        latest = max((number for number, record in enumerate(self.records, 1) if record.edits), default=0)
        if 0 < latest <= len(self.records) - STALE:
            sentences.append(f"Nothing is known of the edits of the latest {len(self.records) - latest}.")
        return " ".join(filter(None, sentences))

    @property
    def verdict(self) -> str:
        """What to say when no drift lasts."""
        states = {subject.state for subject in self.subjects if subject.name != SCANS}
        if states <= {"learning", "no edits known"}:
            return f"It is too early to judge the edits: a chart needs more than {LEARNING} patients."
        return "No drift lasts." if self.drifts else "Nothing has drifted."

    def __repr__(self) -> str:
        return f"<Monitoring of {len(self.records)} patients: {len(self.current_drifts)} drifts>"

    def __str__(self) -> str:
        lines = [*self._table(), *(f"Model {number}: {name}" for name, number in self.models.items()), self.tally]
        lines += [f"DRIFT, model {self.models[d.chart.model]}. {d}" for d in self.current_drifts] or [self.verdict]
        records = [record for _, record in self.most_edited[:NAMED]]
        worst = ", ".join(f"{self.patient_ids.get(r.case, r.case)} ({r.apl_mm:.0f} mm)" for r in records)
        return "\n".join([*lines, f"Most edited, and so the next to train on: {worst}."] if worst else lines)

    def _table(self) -> list[str]:
        rows = [["Structure", "Model", "Patients", "Added path", "Surface DSC", "Deleted", "Confidence", "State"]]
        for subject in (subject for subject in self.subjects if subject.name != SCANS):
            medians = map(subject.typical, ("apl_mm", "surface_dsc", "deleted", "confidence"))
            model = str(self.models[subject.model])
            rows.append([subject.name, model, str(subject.count("apl_mm")), *medians, subject.state])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = "<>>>>>><"
        return ["  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows]
