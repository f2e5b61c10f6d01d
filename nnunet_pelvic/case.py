"""One scan of one patient, whatever format it came in."""

from dataclasses import dataclass, field
from typing import Literal

from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.volume import Mask, Volume

Color = tuple[int, int, int]
Sex = Literal["female", "male"]
CHECK = "Check: "  # begins each line of a note that tells of a flag


@dataclass(frozen=True, eq=False)
class Structure:
    """A named region. ``shape.on(grid)`` gives its mask, whichever form it has.

    Attributes:
        kind: DICOM's RT ROI Interpreted Type.
        fma: Its number in the Foundational Model of Anatomy.
        note: What a planner should know about it, such as where it was cut. It is DICOM's ROI Description.
        ours: Whether this program drew it. Only the approval of its set says that someone has reviewed it.
        original_name: The name that it had before this program shortened or numbered it; empty if it is unchanged.
            Where a template renamed it, it is the model's name for it.
        model: The name, date, digest and precision of each model that it comes from.
        recipe: How a template derived it from other structures; empty if none did.
        clinical: Whether it stays the clinic's when this program writes it: a copy, or an empty ROI to draw in.
    """

    name: str
    shape: Contours | Mask
    color: Color | None = None
    kind: str = "ORGAN"
    fma: int | None = None
    note: str = ""
    ours: bool = False
    original_name: str = ""
    model: str = ""
    recipe: str = ""
    clinical: bool = False


@dataclass(frozen=True, eq=False)
class Case:
    """A CT (HU), its structures and its dose (Gy), each on its own canonical grid, in one frame of reference.

    `sex`, `approval` and `position` are as for `CaseSource`.
    """

    name: str
    ct: Volume | None = None
    structures: tuple[Structure, ...] = field(default=(), repr=False)
    dose: Volume | None = None
    sex: Sex | None = None
    approval: str = ""
    position: str | None = None
