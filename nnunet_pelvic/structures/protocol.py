"""The protocol: the single owner of what labels mean."""

from typing import Literal

from pydantic import Field

from nnunet_pelvic.case import Color, Structure
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.recipe import Recipe, Refinement, Table

End = Literal["superior", "inferior"]


class StructureSpec(Table):
    """One ``[[structures]]`` table.

    Attributes:
        name: The ROI name that is written.
        aliases: Other ROI names that mean this structure.
        union_of: Structures that this one is made of. It always contains them.
        overlaps: Structures that it may overlap even if no training case shows it.
        open_ends: Ends where contouring stops although the organ goes on.
        extend: Whether to apply pseudo scan extension where it touches the end of a scan.
        outline: Whether it is the body outline, which is computed from the CT and not learnt.
    """

    name: str = Field(min_length=1, max_length=16)
    aliases: tuple[str, ...] = ()
    color: Color | None = None
    kind: str = "ORGAN"
    fma: int | None = None
    union_of: tuple[str, ...] = ()
    overlaps: tuple[str, ...] = ()
    open_ends: tuple[End, ...] = ()
    extend: bool = False
    outline: bool = False

    @property
    def side(self) -> Literal["left", "right"] | None:
        """The patient's side, for one of a pair of organs."""
        return "left" if self.name.endswith("_L") else "right" if self.name.endswith("_R") else None

    def with_shape(self, shape: Contours | Mask) -> Structure:
        return Structure(self.name, shape, self.color, self.kind, self.fma)


class Protocol(Table):
    format_version: Literal[1] = 1
    name: str
    description: str = ""
    structures: tuple[StructureSpec, ...] = Field(min_length=1)
    recipe: Recipe = Recipe()
    refine: Refinement | None = None

    @property
    def learnt(self) -> tuple[StructureSpec, ...]:
        """The structures that the network has an output for, in the order of those outputs."""
        return tuple(spec for spec in self.structures if not spec.outline)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of `learnt`."""
        return tuple(spec.name for spec in self.learnt)

    @property
    def has_sides(self) -> bool:
        return any(spec.side for spec in self.structures)

    def __getitem__(self, name: str) -> StructureSpec:
        return {spec.name: spec for spec in self.structures}[name]

    def parts(self, name: str) -> tuple[str, ...]:
        """Every structure that `name` must contain, through unions of unions too."""
        return tuple(dict.fromkeys(n for part in self[name].union_of for n in (part, *self.parts(part))))
