"""Control charts as pictures."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from nnunet_pelvic.evaluation.monitoring.charts import CONFIDENCE, DELETED, SCANS, Chart
from nnunet_pelvic.evaluation.monitoring.control import LEARNING
from nnunet_pelvic.evaluation.monitoring.result import Subject
from nnunet_pelvic.evaluation.report.charts import FAIL, MODEL_COLORS, WIDTH, address, report_style

COLUMNS = 3
LATEST = 300  # patients in a picture
ROW_HEIGHT = 1.95  # inches
USUAL_PERCENT = (10, 50, 90)
DOT, BAND, MIDDLE = MODEL_COLORS[0], "#dde6f1", "#8793a1"


def draw_subject(subject: Subject) -> str:
    """The address of one picture with all its charts. That of deletions is shown only if there are any."""
    charts = [chart for chart in subject.charts.values() if chart.measure is not DELETED or chart.values.any()]
    charts.sort(key=lambda chart: (chart.measure is DELETED, chart.measure is CONFIDENCE))
    columns = 4 if len(charts) > COLUMNS else COLUMNS if len(charts) > 1 else 1
    rows = -(-len(charts) // columns)
    numbers = sorted({point.number for chart in charts for point in chart.points})[-LATEST:]
    with report_style():
        figure = Figure((WIDTH, rows * ROW_HEIGHT))
        for index, chart in enumerate(charts):
            row, column = divmod(index, columns)
            left, width = column / columns + 0.06, 1 / columns - 0.07
            top = 1 - row / rows
            values = figure.add_axes((left, top - 0.59 / rows, width, 0.49 / rows))
            evidence = figure.add_axes((left, top - 0.81 / rows, width, 0.18 / rows))
            shown = np.flatnonzero([point.number >= numbers[0] for point in chart.points])
            _draw_values(values, chart, shown)
            _draw_evidence(evidence, chart, shown)
            margin = max(0.03 * np.ptp(numbers), 0.6)
            for axes in (values, evidence):
                axes.set_xlim(min(numbers) - margin, max(numbers) + margin)
        return address(figure)


def _draw_values(axes: Axes, chart: Chart, shown: NDArray[np.intp]) -> None:
    unit = chart.measure.form.partition(" ")[2]
    title = "Deleted" if chart.measure is DELETED else chart.measure.title + (f" ({unit})" if unit else "")
    axes.set_title(title, loc="left", size=7.5, pad=4)
    numbers = np.array([point.number for point in chart.points])
    values = np.array([point.value for point in chart.points])
    judged = [index for index in shown if len(chart.reference(index)) >= LEARNING]
    if judged and chart.measure is not DELETED:
        low, middle, high = np.transpose([np.percentile(chart.reference(index), USUAL_PERCENT) for index in judged])
        axes.fill_between(numbers[judged], low, high, color=BAND, linewidth=0)
        axes.plot(numbers[judged], middle, color=MIDDLE, linewidth=0.8)
    drifting = np.zeros(len(numbers), bool)
    for drift in chart.drifts:
        drifting[drift.span] = True
    is_edit = chart.subject != SCANS and chart.measure is not CONFIDENCE
    hollow = np.array([is_edit and point.record.review == "unapproved" for point in chart.points])
    size = 3.5 if len(shown) < 60 else 2.2
    for color, is_drifting in ((DOT, False), (FAIL, True)):
        for face, is_hollow in ((color, False), ("white", True)):
            dots = shown[(drifting[shown] == is_drifting) & (hollow[shown] == is_hollow)]
            axes.plot(numbers[dots], values[dots], "o", color=color, mfc=face, ms=size, mew=0.6, clip_on=False)
    axes.set_xticks([])
    axes.tick_params(labelsize=7)
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.ticklabel_format(axis="y", useOffset=False)
    _set_range(axes, chart, values)


def _set_range(axes: Axes, chart: Chart, values: NDArray[np.float64]) -> None:
    low, high = axes.get_ylim()
    if chart.measure is DELETED:
        axes.set_ylim(-0.15, 1.15)
        axes.set_yticks([0, 1], ["no", "yes"])
    elif chart.measure.name == "apl_mm":
        axes.set_ylim(0, max(high, 1))
    elif not chart.measure.form.partition(" ")[2]:
        axes.set_ylim(max(min(low, max(values) - 0.02), 0), min(high, 1))


def _draw_evidence(axes: Axes, chart: Chart, shown: NDArray[np.intp]) -> None:
    numbers = np.array([point.number for point in chart.points])
    for sign, (evidence, runs) in zip((1, -1), chart.cusums, strict=True):
        axes.axhline(sign, color=FAIL, linewidth=0.6, linestyle="--")
        axes.plot(numbers[shown], sign * np.minimum(evidence, 1)[shown], color=DOT, linewidth=0.8)
        signals = [index for run in runs for index in run.signals if index in shown]
        axes.plot(numbers[signals], [sign] * len(signals), "^" if sign > 0 else "v", color=FAIL, ms=4, clip_on=False)
    axes.set_ylim(-1.25, 1.25)
    axes.set_yticks([-1, 1], ["fall", "rise"])
    axes.tick_params(labelsize=7)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set_xlabel("Patient", size=7, labelpad=1)
