"""The vocabulary in which a site's anatomy is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nnunet_pelvic.geometry.grid import Triple
from nnunet_pelvic.phantoms.shapes import Ball, Coil, Primitive, Rod, Stack


@dataclass(frozen=True)
class Tissue:
    """How something looks on CT.

    Attributes:
        wall: The HU and thickness (mm) of an outer layer.
        mottle: The spread, in HU, of a coarse texture.
        gas: The share of the inside that is gas, on average.
    """

    hu: float
    wall: tuple[float, float] | None = None
    mottle: float = 0
    gas: float = 0


AIR = Tissue(-1000)
FAT = Tissue(-110)
MESENTERY = Tissue(-65, mottle=6)
MUSCLE = Tissue(52, mottle=4)
BLOOD = Tissue(150)
BONE = Tissue(230, wall=(560, 2), mottle=20)
DENSE_BONE = Tissue(700, wall=(1200, 2))
SMALL_BOWEL = Tissue(150, wall=(95, 2), mottle=12, gas=0.02)  # with oral contrast
LARGE_BOWEL = Tissue(-5, wall=(45, 3.5), mottle=30, gas=0.14)


@dataclass(frozen=True)
class Part:
    """Solids of one tissue. A part covers those listed before it.

    Attributes:
        name: The structure that it belongs to, if any. With `paired`, ``{}`` stands for L or R.
        paired: Whether the solids, given for the left side, have a mirror image.
        moves: How far it may lie from its usual place, in mm along each axis.
        swells: How much thicker or thinner it may be, in mm.
        inside: A part listed earlier that it cannot leave.
    """

    name: str
    tissue: Tissue
    solids: tuple[Primitive | Coil, ...]
    paired: bool = False
    moves: float = 0
    swells: float = 0
    inside: str = "Body"


@dataclass(frozen=True)
class Site:
    """A region of the body as it is scanned and contoured.

    Attributes:
        parts: The first is the body.
        field_mm: The scan's length and width; `centre` is the anatomical point in its middle.
        size: The average patient's size, relative to the numbers in `parts`.
        back: Where the couch touches the body, along the posterior axis.
        target: The PTV, which gets `dose_gy`.
        unions: Structures made of others.
        open_top: Structures that are contoured only to 2 cm above the PTV.
    """

    parts: tuple[Part, ...]
    field_mm: tuple[float, float]
    centre: Triple
    size: float
    back: float
    target: tuple[Primitive, ...]
    dose_gy: float
    unions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    open_top: tuple[str, ...] = ()


def vertebrae(*centres: tuple[float, float], radius: float, height: float) -> tuple[Primitive, ...]:
    """A body, an arch and processes at each (posterior, superior) position. The canal is 1.4 radii behind."""
    solids: list[Primitive] = []
    for y, z in centres:
        ends = ((0, y, z + side * height / 2, radius, 0.75 * radius) for side in (-1, 1))
        solids += [
            Stack(tuple(ends), 2.4),
            Ball((0, y + 1.4 * radius, z), (0.5 * radius + 7, 0.45 * radius + 7, 0.4 * height)),
            Rod((0, y + 2 * radius, z, 5), (0, y + 2.9 * radius, z - 6, 4)),
            Rod((-1.7 * radius, y + 1.3 * radius, z, 3.5), (1.7 * radius, y + 1.3 * radius, z, 3.5)),
        ]
    return tuple(solids)
