"""The report's charts, each as the address of an image that holds its own data."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.patheffects import AbstractPathEffect, withStroke
from matplotlib.style import context

from nnunet_pelvic.evaluation.metrics import TG132_DSC, TG132_MDA_MM
from nnunet_pelvic.evaluation.pages import BRIGHTNESS, USABLE_BRIGHTNESS
from nnunet_pelvic.evaluation.results import HEADINGS, Evaluation, Score

WIDTH, TALLEST = 7.2, 8.4  # inches: the text area of A4 and of Letter, less a heading
MODEL_COLORS = ("#1f5fa8", "#d9730d", "#6f42a8", "#0e8a7d", "#8a6d3b", "#666666")
PASS, FAIL, INK = "#23854a", "#c2255c", "#1d2733"
STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Segoe UI", "Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8793a1",
    "axes.axisbelow": True,
    "grid.color": "#e4e8ed",
    "legend.frameon": False,
    "text.color": INK,
    "text.parse_math": False,  # ROI names are text
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
}


@contextmanager
def report_style() -> Iterator[None]:
    with context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser sets the text, in its own fonts
        yield


def new_figure(height: float) -> Figure:
    return Figure((WIDTH, min(height, TALLEST)), layout="constrained")


def address(figure: Figure) -> str:
    buffer, frame = io.BytesIO(), figure.bbox_inches.padded(0.02, 0.08)
    figure.savefig(buffer, format="svg", dpi=150, bbox_inches=frame, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def legend(figure: Figure, entries: Sequence[tuple[str, Line2D]], columns: int = 5) -> None:
    figure.legend([e[1] for e in entries], [e[0] for e in entries], loc="outside lower center", ncols=columns)


def line(color: str, style: Literal["-", "--"] = "-") -> Line2D:
    return Line2D([], [], color=color, linestyle=style, linewidth=1.6, path_effects=_on_paper(color, 1.6))


def _on_paper(color: str, width: float) -> list[AbstractPathEffect]:
    """A dark edge for a line whose colour was chosen for a CT, and is too pale for paper."""
    pale = 255 * np.dot(to_rgb(color), BRIGHTNESS) > USABLE_BRIGHTNESS[1]
    return [withStroke(linewidth=width + 0.7, foreground=INK)] if pale else []


def _shortened(text: str) -> str:
    """Without its middle, since models' names often differ only at the end."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= 24 else f"{text[:14]}…{text[-9:]}"


def _marker(color: str, marker: str) -> Line2D:
    return Line2D([], [], color=color, marker=marker, linestyle="", markersize=5)


@dataclass(frozen=True)
class Charts:
    """Attributes:
    redact: Makes an ROI name fit to show.
    colors: By structure.
    """

    evaluation: Evaluation
    redact: Callable[[str], str]
    colors: Mapping[str, str]

    def name(self, structure: str) -> str:
        return _shortened(self.redact(structure))

    def label(self, model: str) -> str:
        return _shortened(self.evaluation.model_labels[model])

    @property
    def model_colors(self) -> dict[str, str]:
        return {model: MODEL_COLORS[i % len(MODEL_COLORS)] for i, model in enumerate(self.evaluation.model_labels)}

    def box_plots(self) -> str:
        structures = self.evaluation.structures
        colors = self.model_colors
        figure = new_figure(0.9 + len(structures) * (0.12 + 0.15 * len(colors)))
        panels = figure.subplots(1, 3, sharey=True)
        step = 0.8 / len(colors)
        for panel, metric in zip(panels, ("dsc", "hd95_mm", "msd_mm"), strict=True):
            finite = [score[metric] for score in self.evaluation.counted if np.isfinite(score[metric])]
            edge = 1.15 * max(finite, default=1) or 1
            for group in self.evaluation.groups:
                y = structures.index(group.structure) - 0.4 + step * (list(colors).index(group.model) + 0.5)
                _box(panel, np.array(group.values(metric)), y, step * 0.7, colors[group.model], edge)
            panel.set_title(HEADINGS[metric])
            panel.grid(axis="x")
            panel.tick_params(axis="y", length=0)
        panels[0].axvline(TG132_DSC, color=INK, linestyle=":", linewidth=0.8)
        panels[0].set_xlim(right=1.01)
        panels[0].set_yticks(range(len(structures)), map(self.name, structures))
        panels[0].set_ylim(len(structures) - 0.5, -0.5)
        entries = [(self.label(m), _marker(color, "s")) for m, color in colors.items()]
        entries = entries if len(entries) > 1 else []
        if any(group.missed or group.false_positives for group in self.evaluation.groups):
            entries.append(("Infinite: missed or false", _marker(FAIL, "x")))
        if entries:
            legend(figure, entries, 4)
        return address(figure)

    def tg132_scatter(self) -> str:
        labels = self.evaluation.model_labels
        figure, panels = _panels(len(labels), 2.7)
        for panel, model in zip(panels, labels, strict=False):
            found = [score.metrics for score in self.evaluation.counted if score.model == model]
            for passed, color, marker in ((True, PASS, "o"), (False, FAIL, "s")):
                points = [(m.dsc, m.mda_mm) for m in found if np.isfinite(m.mda_mm) and m.meets_tg132 == passed]
                panel.plot(*np.reshape(points, (-1, 2)).T, marker, color=color, markersize=3.5, alpha=0.65, mew=0)
            panel.add_patch(Rectangle((TG132_DSC, 0), 1 - TG132_DSC, TG132_MDA_MM, color=PASS, alpha=0.08, linewidth=0))
            panel.axvline(TG132_DSC, color=INK, linestyle="--", linewidth=0.7)
            panel.axhline(TG132_MDA_MM, color=INK, linestyle="--", linewidth=0.7)
            missed = sum(m.missed for m in found)
            title = f"{self.label(model)}\n{sum(m.meets_tg132 for m in found)} of {len(found)} pass"
            panel.set(title=title + (f", {missed} missed" if missed else ""), xlabel="DSC", ylabel="MDA (mm)")
            panel.margins(0.06)
        panels[0].set_xlim(right=1.005)
        panels[0].set_ylim(bottom=0)
        legend(figure, [("Meets TG-132", _marker(PASS, "o")), ("Does not", _marker(FAIL, "s"))])
        return address(figure)

    def dvh_overlays(self, cases: Mapping[str, Sequence[Score]]) -> str | None:
        """One panel for each title."""
        cases = {title: scores for title, scores in cases.items() if any(s.reference_dose for s in scores)}
        if not cases:
            return None
        figure, panels = _panels(len(cases), 2.5)
        for panel, (title, scores) in zip(panels, cases.items(), strict=False):
            for score in scores:
                for dose, style in ((score.reference_dose, "-"), (score.prediction_dose, "--")):
                    if dose and dose.curve is not None:
                        color = self.colors[score.structure]
                        panel.plot(*dose.curve, style, color=color, linewidth=1.1, path_effects=_on_paper(color, 1.1))
            panel.set(title=title, xlabel="Dose (Gy)", ylabel="Volume (%)")
            panel.grid()
        panels[0].set(xlim=(0, None), ylim=(0, 102))
        shown = {score.structure for scores in cases.values() for score in scores}
        entries = [(self.name(name), line(color)) for name, color in self.colors.items() if name in shown]
        legend(figure, [*entries, ("Reference", line(INK)), ("Prediction", line(INK, "--"))])
        return address(figure)

    def correction_times(self, minutes: Mapping[str, Sequence[float]]) -> str:
        figure = new_figure(0.6 + 0.26 * len(minutes))
        panel = figure.subplots()
        for y, values in enumerate(minutes.values()):
            _box(panel, np.array(values), y, 0.55, MODEL_COLORS[0])
        panel.set_yticks(range(len(minutes)), map(self.name, minutes))
        panel.set(ylim=(len(minutes) - 0.5, -0.5), xlabel="Correction time (minutes)")
        panel.grid(axis="x")
        return address(figure)


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    across = min(2, count)
    down = -(-count // across)
    figure = new_figure(0.5 + height * down)
    panels = list(figure.subplots(down, across, squeeze=False, sharex=True, sharey=True).flat)
    for spare in panels[count:]:
        spare.set_visible(False)
    return figure, panels


def _box(panel: Axes, values: np.ndarray, y: float, height: float, color: str, edge: float = np.inf) -> None:
    """Quartiles and every value. Infinite ones count towards the quartiles, and stand at the `edge` with their number.

    A median that is infinite has no bar.
    """
    finite = values[np.isfinite(values)]
    infinite = len(values) - len(finite)
    if infinite:
        panel.plot(edge, y, "x", color=FAIL, markersize=5)
        panel.annotate(str(infinite), (edge, y), (4, 0), textcoords="offset points", va="center", color=FAIL, size=7)
    if not len(finite):
        return
    low, middle, high = np.quantile(np.nan_to_num(values, posinf=1e300), [0.25, 0.5, 0.75]).clip(max=edge)
    panel.plot([finite.min(), edge if infinite else finite.max()], [y, y], color=color, linewidth=0.6)
    if low < edge:
        panel.add_patch(Rectangle((low, y - height / 2), high - low, height, fc=f"{color}33", ec=color, linewidth=0.7))
    if middle < edge:
        bar = [middle, middle], [y - height / 2, y + height / 2]
        panel.plot(*bar, color=color, linewidth=1.6, solid_capstyle="butt", gid="median")
    panel.plot(finite, np.full(len(finite), y), "o", color=color, markersize=3, alpha=0.6, mew=0)
