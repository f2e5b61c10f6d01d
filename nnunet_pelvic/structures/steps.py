"""One entry's steps, from its sources' shapes to its own, and the same in words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import numpy as np

from nnunet_pelvic.geometry.grid import SAME_SLICE
from nnunet_pelvic.geometry.margins import with_margin
from nnunet_pelvic.geometry.solid import Solid
from nnunet_pelvic.structures.template import CutLevel, Entry

Shapes = Mapping[str, Sequence[Solid]]  # by source; a pattern has several


@dataclass(frozen=True)
class Shaped:
    """Attributes:
    limits: Where the scan has made it smaller than its steps ask, as words that follow its name.
    notes: What was assumed.
    """

    solid: Solid
    limits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def take_steps(entry: Entry, shapes: Shapes) -> Shaped:
    """The structures that give a level or a midline must not be empty."""

    def united(source: str) -> Solid:
        return reduce(or_, shapes[source])

    parts = [solid for source in entry.parts for solid in shapes[source]]
    if entry.envelope or entry.envelope_mm:
        parts = [reduce(or_, parts).envelope(entry.envelope_mm)]
    if entry.half:
        whole = reduce(or_, parts)
        middle = united(entry.midline) if entry.midline else whole
        parts = [whole if whole.empty else whole.half(middle.centre, left=entry.half == "left")]
    solid = with_margin(parts, entry.margin_mm.along_axes, entry.wall_mm)
    for source in entry.within:
        solid &= united(source)
    for source in entry.minus:
        solid -= united(source)
    lowest = _level(entry.cut_below, -1, united)
    highest = _level(entry.cut_above, 1, united)
    solid = solid.between(lowest, highest)

    shaped = Shaped(solid.in_image())
    if shaped.solid is not solid:
        shaped.limits.append("reaches past the edge of the image, and stops there")
    _note_ends_of_scan(shaped, entry, np.concatenate([part.slices for part in parts]))
    return shaped


def _level(cut: CutLevel | None, outwards: int, united: Callable[[str], Solid]) -> float:
    """In mm from the first slice. A slice at the level itself is kept."""
    if cut is None:
        return outwards * np.inf
    guide = united(cut.of)
    from_top = cut.end == "top" if cut.end else outwards > 0
    last = guide.slices[-1 if from_top else 0]
    return float(guide.grid.planes[last] + outwards * (cut.mm + SAME_SLICE * guide.grid.thicknesses.min()))


def _note_ends_of_scan(shaped: Shaped, entry: Entry, source_slices: np.ndarray) -> None:
    planes = shaped.solid.grid.planes
    ends = {"bottom": (0, entry.margin_mm.inferior), "top": (len(planes) - 1, entry.margin_mm.superior)}
    for end, (last, margin) in ends.items():
        if last not in shaped.solid.slices:
            continue
        room = np.abs(planes[source_slices] - planes[last]).min()
        if last in source_slices and (margin or entry.wall_mm):
            shaped.notes.append(f"Its source reaches the {end} of the scan, and is taken to go on there.")
        elif margin > room:
            shaped.limits.append(f"has only {room:.3g} of its {margin:g} mm of margin at the {end} of the scan")


def in_words(entry: Entry, names: Mapping[str, Sequence[str]]) -> str:
    """The steps, with the `names` of the structures that each source turned out to be."""

    def listed(*sources: str) -> str:
        return " + ".join(name for source in sources for name in names[source])

    def cut(level: CutLevel, side: str) -> str:
        return f"cut {level.mm:g} mm {side} {f'the {level.end} of ' if level.end else ''}{listed(level.of)}"

    words = [
        listed(*entry.parts),
        f"envelope {entry.envelope_mm:g} mm" if entry.envelope_mm else entry.envelope and "envelope",
        entry.half and f"{entry.half} half" + (f" by {listed(entry.midline)}" if entry.midline else ""),
        entry.margin_mm and f"margin {entry.margin_mm}",
        entry.wall_mm and f"wall {entry.wall_mm:g} mm",
        *(f"within {listed(source)}" for source in entry.within),
        entry.minus and f"minus {listed(*entry.minus)}",
        entry.cut_above and cut(entry.cut_above, "above"),
        entry.cut_below and cut(entry.cut_below, "below"),
    ]
    return "; ".join(step for step in words if isinstance(step, str))
