"""The quality flags as a one-page picture."""

import re
import textwrap
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dicom.elements import code, text
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.delineate import Delineation
from nnunet_pelvic.inference.quality import DoubtfulSlice, Quality, StructureQuality

PANELS, ROWS, LINES = 6, 20, 16
LINE_CHARACTERS, NAME_CHARACTERS = 115, 26
COLUMNS = {"Structure": 0.06, "Confidence": 0.3, "Volume (cc)": 0.47, "Check slices at z (mm)": 0.61}
NAME_LINE = 44
TABLE_END = 0.665
WINDOW_HU = (-160, 240)
CONTEXT_MM = 40.0
INK, WARNING, OUTLINE = "#1f2937", "#b42318", "#ffd60a"
FONT = "DejaVu Sans"


class _Page:
    """An A4 page that draws each character in an installed font that has it, and spells out those that none has."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.figure = Figure(figsize=(8.27, 11.69), dpi=100)
        self.families = [FONT]
        missing = {ord(character) for text in texts for character in text if not character.isascii()}
        if missing:
            missing -= font_manager.get_font(font_manager.findfont(FONT)).get_charmap().keys()
        for font in font_manager.fontManager.ttflist if missing else ():
            has = missing & font_manager.get_font(font.fname).get_charmap().keys()
            if has and not font.name.startswith("Last Resort"):  # which has a box for everything
                self.families.append(font.name)
                missing -= has
        self.spelt = {point: f"<{point:04X}>" for point in missing}

    def write(self, x: float, y: float, text: str, color: str = INK, size: float = 9, bold: bool = False) -> None:
        style = {"color": color, "size": size, "weight": "bold" if bold else "normal", "family": self.families}
        self.figure.text(x, y, text.translate(self.spelt), style, va="top", parse_math=False)


def _about(scan: CaseSource) -> tuple[str, str]:
    """Whose page it is, and of which scan. Of all that `contour` writes, only the RTSTRUCT says this too."""
    contoured = f"Contoured {datetime.now():%Y-%m-%d %H:%M}"
    if scan.series is None:
        return scan.name, contoured
    header = scan.series.header
    name = ", ".join(filter(None, re.split(r"[\^=]", text(header, "PatientName"))))
    patient = " · ".join(filter(None, [name[:NAME_LINE], text(header, "PatientID")])) or scan.name
    day = re.fullmatch(r"(\d{4})\D?(\d\d)\D?(\d\d)", code(header, "SeriesDate") or code(header, "StudyDate"))
    series = f"{code(header, 'SeriesNumber')} {text(header, 'SeriesDescription')}".strip()
    parts = [day and f"CT of {'-'.join(day.groups())}", series and f"Series {series}", contoured]
    return patient, " · ".join(filter(None, parts))


def draw_quality_page(ct: Volume, delineation: Delineation, path: Path, scan: CaseSource) -> None:
    quality = delineation.quality
    ranked = sorted(quality.structures.items(), key=lambda item: item[1].confidence)
    patient, when = _about(scan)
    models = [f"Drawn by {model}" for model in quality.models]
    page = _Page([quality.protocol, patient, when, *models, *quality.structures, *quality.remarks, *quality.notes])
    page.write(0.06, 0.978, f"What to check first: {quality.protocol[:NAME_LINE]}", size=14, bold=True)
    page.write(0.06, 0.956, patient, size=11 if len(patient) < NAME_LINE else 7, bold=True)
    lines = [when, *models, "A clinician must review every contour."]
    if any(structure.interval is None and structure.confidence for structure in quality.structures.values()):
        lines.append("A confidence without a range is not calibrated: it ranks the structures, and is far too high.")
    for row, line in enumerate(lines):
        page.write(0.06, 0.939 - row * 0.0115, line, size=min(8, 900 / len(line)))
    bottom = _draw_table(page, ranked[:ROWS], top=0.931 - len(lines) * 0.0115)
    _draw_messages(page, quality, bottom - 0.015, is_whole=len(ranked) <= ROWS)
    doubts = [(rank, name, part) for name, structure in ranked for rank, part in enumerate(structure.check_first)]
    for panel, (_, name, part) in enumerate(sorted(doubts, key=lambda doubt: doubt[0])[:PANELS]):
        left, low = 0.06 + panel % 3 * 0.3, 0.235 - panel // 3 * 0.215
        _draw_slice(page.figure.add_axes((left, low, 0.28, 0.19)), ct, delineation.masks[name], part)
        page.write(left, low + 0.204, f"{name[:NAME_CHARACTERS]}, z = {part.z_mm:g} mm")
    page.figure.savefig(path, pil_kwargs={"compress_level": 1})


def _draw_table(page: _Page, rows: list[tuple[str, StructureQuality]], top: float) -> float:
    """Returns where the table ends."""
    step = min(0.022, (top - 0.02 - TABLE_END) / max(len(rows), 1))
    for heading, x in COLUMNS.items():
        page.write(x, top, heading, bold=True)
    for row, (name, structure) in enumerate(rows):
        slices = ", ".join(f"{part.z_mm:g}" for part in structure.check_first)
        interval = " ({:.2f}\N{EN DASH}{:.2f})".format(*structure.interval) if structure.interval else ""
        cells = name[:NAME_CHARACTERS], f"{structure.confidence:.2f}{interval}", f"{structure.volume_cc:.1f}", slices
        for x, cell in zip(COLUMNS.values(), cells, strict=True):
            page.write(x, top - 0.02 - row * step, cell, WARNING if structure.flags else INK, size=min(9, step * 680))
    return top - 0.02 - len(rows) * step


def _draw_messages(page: _Page, quality: Quality, top: float, *, is_whole: bool) -> None:
    cut_alike: dict[str, list[str]] = {}
    for name, structure in quality.structures.items():
        for cut in structure.cuts:
            cut_alike.setdefault(str(cut), []).append(name)
    cuts = [f"{', '.join(names)}: {cut}" for cut, names in cut_alike.items()]
    derived = [remark for remark in quality.remarks if remark not in quality.messages]
    notes = _wrapped([*cuts, *derived, *quality.notes])
    warnings = _wrapped(quality.messages)
    room = max(LINES - len(notes), LINES // 2)
    if len(warnings) > room or len(notes) > LINES - len(warnings) or not is_whole:
        warnings = [*warnings[: room - 1], "quality.json has the rest."]
    page.write(0.06, top, "Warnings" if quality.messages else "No warnings", bold=True)
    lines = [(line, WARNING) for line in warnings] + [(line, INK) for line in notes]
    for row, (line, color) in enumerate(lines[:LINES]):
        page.write(0.06, top - 0.018 - row * 0.0115, line, color, size=8)


def _wrapped(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in textwrap.wrap(text, LINE_CHARACTERS, subsequent_indent="    ")]


def _draw_slice(axes: Axes, ct: Volume, mask: Mask, part: DoubtfulSlice) -> None:
    _, rows, columns = mask.padded_box(CONTEXT_MM)
    _, dy, dx = ct.grid.spacing
    low, high = WINDOW_HU
    axes.imshow(ct.array[part.number - 1, rows, columns], cmap="gray", vmin=low, vmax=high, aspect=dy / dx)
    inside = mask.within((slice(part.number - 1, part.number), rows, columns))[0]
    if inside.any() and min(inside.shape) > 1:
        axes.contour(inside, [0.5], colors=OUTLINE, linewidths=1)
    axes.set_anchor("NW")
    axes.set_axis_off()
