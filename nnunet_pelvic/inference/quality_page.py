"""The quality flags as a one-page picture. It names no patient."""

import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.delineate import Delineation
from nnunet_pelvic.inference.quality import Slice

PANELS, ROWS, LINES = 6, 20, 16
WINDOW_HU = (-160, 240)
CONTEXT_MM = 40.0
INK, WARNING, OUTLINE = "#1f2937", "#b42318", "#ffd60a"


def draw_quality_page(ct: Volume, delineation: Delineation, path: Path) -> None:
    quality = delineation.quality
    ranked = sorted(quality.structures.items(), key=lambda item: item[1].confidence)
    figure = Figure(figsize=(8.27, 11.69), dpi=100)

    def write(x: float, y: float, text: str, color: str = INK, size: float = 9, weight: str = "normal") -> None:
        figure.text(x, y, text, color=color, size=size, weight=weight, va="top", parse_math=False)

    write(0.06, 0.97, f"What to check first: {quality.protocol}", size=15, weight="bold")
    write(0.06, 0.945, f"A clinician must review every contour. Confidence comes from {quality.confidence_from}.")
    shown, step = ranked[:ROWS], min(0.022, 0.23 / len(ranked[:ROWS]))
    columns = (0.06, 0.3, 0.44, 0.58)
    for x, heading in zip(columns, ("Structure", "Confidence", "Volume (cc)", "Slices at z (mm)"), strict=True):
        write(x, 0.915, heading, weight="bold")
    for row, (name, structure) in enumerate(shown):
        slices = ", ".join(f"{part.z_mm:g}" for part in structure.check_first)
        for x, cell in zip(
            columns, (name[:26], f"{structure.confidence:.2f}", f"{structure.volume_cc:.1f}", slices), strict=True
        ):
            write(x, 0.895 - row * step, cell, WARNING if structure.flags else INK, size=min(9, step * 680))

    lines = [line for text in quality.messages for line in textwrap.wrap(text, 115, subsequent_indent="    ")]
    if len(lines) > LINES or len(ranked) > ROWS:
        lines = [*lines[: LINES - 1], "quality.json has the rest."]
    top = 0.88 - len(shown) * step
    write(0.06, top, "Warnings" if lines else "No warnings", weight="bold")
    write(0.06, top - 0.018, "\n".join(lines), WARNING, size=8)

    doubts = [(rank, name, part) for name, structure in ranked for rank, part in enumerate(structure.check_first)]
    for panel, (_, name, part) in enumerate(sorted(doubts, key=lambda doubt: doubt[0])[:PANELS]):
        axes = figure.add_axes((0.06 + panel % 3 * 0.3, 0.235 - panel // 3 * 0.215, 0.28, 0.19))
        _draw_slice(axes, ct, delineation.masks[name], name, part)
    figure.savefig(path, pil_kwargs={"compress_level": 1})


def _draw_slice(axes: Axes, ct: Volume, mask: Mask, name: str, part: Slice) -> None:
    _, rows, columns = mask.padded_box(CONTEXT_MM)
    _, dy, dx = ct.grid.spacing
    low, high = WINDOW_HU
    axes.imshow(ct.array[part.number - 1, rows, columns], cmap="gray", vmin=low, vmax=high, aspect=dy / dx)
    inside = mask.within((slice(part.number - 1, part.number), rows, columns))[0]
    if inside.any() and min(inside.shape) > 1:
        axes.contour(inside, [0.5], colors=OUTLINE, linewidths=1)
    axes.set_title(f"{name[:26]}, z = {part.z_mm:g} mm", size=9, color=INK, pad=3, parse_math=False)
    axes.set_axis_off()
