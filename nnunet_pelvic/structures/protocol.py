"""The protocol: the single owner of what labels mean."""

import re
from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, field_validator, model_validator

from nnunet_pelvic.case import Color, Sex, Structure
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.names import (
    Organ,
    Side,
    find_pairs,
    organ_named,
    plain,
    side_of,
    speaks_of_serial_organ,
    spellings,
)
from nnunet_pelvic.structures.recipe import Recipe, Refinement

FORMAT_VERSION = 1
MAX_STRUCTURES = 200
MAX_NAMES = 200  # in one list
RESERVED_NAMES = ("background", "ignore")
# DICOM's defined terms for RT ROI Interpreted Type that stand for a volume.
KINDS = (
    "ORGAN", "EXTERNAL", "AVOIDANCE", "GTV", "CTV", "PTV", "TREATED_VOLUME", "IRRAD_VOLUME", "BOLUS", "CAVITY",
    "CONTRAST_AGENT", "MARKER", "REGISTRATION", "SUPPORT", "FIXATION", "DOSE_REGION", "CONTROL",
)  # fmt: skip

End = Literal["superior", "inferior"]
_Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Names = Annotated[tuple[str, ...], Field(max_length=MAX_NAMES), _Listed]


def not_newer(data: Any, known: int) -> Any:
    """This comes first, because a newer format's keys would otherwise be reported as misspelt."""
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > known:
        raise ValueError(f"format_version is {version}, but this release reads {known}; upgrade nnunet-pelvic")
    return data


def writable_name(name: str) -> str:
    if "\\" in name or not name.isprintable() or not plain(name):
        raise ValueError(f"{name!r} needs a letter or digit, and DICOM allows no backslash or control character")
    return name


def _read_hex(color: Any) -> Any:
    if not isinstance(color, str):
        return color
    if not re.fullmatch("#[0-9a-fA-F]{6}", color.strip()):
        raise ValueError(f'{color!r} must be "#rrggbb" or [red, green, blue]')
    return tuple(bytes.fromhex(color.strip()[1:]))


def _check_color(color: Color) -> Color:
    if not all(0 <= value <= 255 for value in color):
        raise ValueError(f"{list(color)} must be three values from 0 to 255")
    return color


def _check_kind(kind: str) -> str:
    if kind.upper() not in KINDS:
        raise ValueError(f"{kind!r} must be one of {', '.join(KINDS)}")
    return kind.upper()


RoiColor = Annotated[Color, BeforeValidator(_read_hex), AfterValidator(_check_color)]
RoiKind = Annotated[str, AfterValidator(_check_kind)]


class StructureSpec(Table):
    """One ``[[structures]]`` table.

    Attributes:
        name: The ROI name that is written.
        aliases: Other ROI names that mean this structure.
        kind: DICOM's RT ROI Interpreted Type.
        union_of: Structures that this one is made of. It always contains them, and shares their open ends.
        overlaps: Structures that it may overlap even if no training case shows it.
        open_ends: Ends where contouring stops although the organ goes on.
        extend: Whether to apply pseudo scan extension where it touches the end of a scan.
        outline: Whether it is the body outline, which is computed from the CT and not learnt.
        sex: The one sex that has it, or "any". By default its name decides; see `only_in`.
        serial: Whether it is a serial organ. By default its name decides; see `is_serial`.
    """

    name: str = Field(min_length=1, max_length=16)
    aliases: Names = ()
    color: RoiColor | None = None
    kind: RoiKind = "ORGAN"
    fma: PositiveInt | None = None
    union_of: Names = ()
    overlaps: Names = ()
    open_ends: Annotated[tuple[End, ...], _Listed] = ()
    extend: bool = False
    outline: bool = False
    sex: Literal["male", "female", "any"] | None = None
    serial: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _outline_is_external(cls, data: Any) -> Any:
        return {"kind": "EXTERNAL", **data} if isinstance(data, dict) and data.get("outline") is True else data

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name.casefold() in RESERVED_NAMES:
            raise ValueError(f"nnU-Net reserves the name {name!r}; choose another")
        return writable_name(name)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for alias in self.aliases:
            if not plain(alias):
                raise ValueError(f"aliases has {alias!r}, which needs a letter or digit")
        sides = {side: name for name in (*self.aliases, self.name) if (side := side_of(name))}
        if len(sides) > 1:
            raise ValueError(
                f"aliases mixes the sides: {sides['left']!r} is left and {sides['right']!r} is right; make a "
                "structure of each, and join them with union_of if need be"
            )
        if self.outline and (self.union_of or self.overlaps or self.open_ends or self.extend):
            raise ValueError("an outline is not learnt, so it takes no union_of, overlaps, open_ends or extend")
        return self

    @property
    def side(self) -> Side | None:
        """The patient's side, for one of a pair of organs, in whichever way its name or an alias spells it."""
        if organ := organ_named(self.name):
            return organ.side
        return next(filter(None, map(side_of, (self.name, *self.aliases))), None)

    @property
    def organ(self) -> Organ | None:
        """The organ of the vocabulary that its name means, or else one of its aliases."""
        return next(filter(None, map(organ_named, (self.name, *self.aliases))), None)

    @property
    def only_in(self) -> Sex | None:
        """The one sex that has this structure, if only one does."""
        if self.sex:
            return None if self.sex == "any" else self.sex
        return self.organ.sex if self.organ else None

    @property
    def is_serial(self) -> bool:
        """Whether an overdose to any short stretch makes it fail, so that too long a contour is the safer error."""
        if self.serial is not None:
            return self.serial
        return any(map(speaks_of_serial_organ, (self.name, *self.aliases)))

    def with_shape(self, shape: Contours | Mask) -> Structure:
        return Structure(self.name, shape, self.color, self.kind, self.fma)


class Protocol(Table):
    """The structures of one site, and how their model is trained.

    Attributes:
        empty_masks: What an empty ROI or mask says of its structure; by default that it was not contoured.
    """

    format_version: Literal[1] = 1
    name: str = Field(min_length=1, max_length=64)
    description: str = ""
    empty_masks: Literal["unknown", "absent"] | None = None
    structures: tuple[StructureSpec, ...] = Field(min_length=1, max_length=MAX_STRUCTURES)
    recipe: Recipe = Recipe.model_validate({})
    refine: Refinement | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        return not_newer(data, FORMAT_VERSION)

    @field_validator("structures")
    @classmethod
    def _check_structures(cls, specs: tuple[StructureSpec, ...]) -> tuple[StructureSpec, ...]:
        _require_distinct(specs)
        learnt = [spec.name for spec in specs if not spec.outline]
        if not learnt or len(specs) - len(learnt) > 1:
            raise ValueError("at most one structure can be the outline, and at least one must be something else")
        for spec in specs:
            _require_known(f"union_of of {spec.name}", spec.union_of, learnt)
            _require_known(f"overlaps of {spec.name}", spec.overlaps, learnt)
        ends = {spec.name: spec.open_ends for spec in specs}
        for union in _parts_first(specs):
            ends[union.name] = tuple(dict.fromkeys(end for n in (union.name, *union.union_of) for end in ends[n]))
        return tuple(spec.model_copy(update={"open_ends": ends[spec.name]}) for spec in specs)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.refine:
            _require_known("refine.structures", self.refine.structures, self.names)
            _require_known("refine.landmarks", self.refine.landmarks, self.names)
        mirrored = (*(self.recipe.mirror or ()), *(self.recipe.at("paper").mirror or ()))
        if "left-right" in mirrored and self.has_sides:
            sided = [spec.name for spec in self.structures if spec.side] or self.pairs[0]
            raise ValueError(
                f'recipe.mirror has "left-right", which would confuse the sides of {", ".join(sided)}; remove it'
            )
        return self

    @property
    def learnt(self) -> tuple[StructureSpec, ...]:
        """The structures that the network has an output for, in the order of those outputs."""
        return tuple(spec for spec in self.structures if not spec.outline)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of `learnt`."""
        return tuple(spec.name for spec in self.learnt)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The left and the right name of each paired organ."""
        return find_pairs(self.names)

    @property
    def has_open_ends(self) -> bool:
        return any(spec.open_ends for spec in self.structures)

    @property
    def has_sides(self) -> bool:
        return any(spec.side for spec in self.structures) or bool(self.pairs)

    @property
    def parts_first(self) -> list[StructureSpec]:
        """The structures, each union after its parts."""
        return _parts_first(self.structures)

    def __repr__(self) -> str:
        return f"Protocol({self.name!r}, {len(self.structures)} structures)"

    def __getitem__(self, name: str) -> StructureSpec:
        return {spec.name: spec for spec in self.structures}[name]

    def parts(self, name: str) -> tuple[str, ...]:
        """Every structure that `name` must contain, through unions of unions too."""
        found = list(dict.fromkeys(self[name].union_of))
        for part in found:  # which grows meanwhile
            found.extend(n for n in dict.fromkeys(self[part].union_of) if n not in found)
        return tuple(found)

    def without(self, names: Collection[str]) -> "Protocol":
        """This protocol less some structures, and less every mention of them."""

        def pruned(table: Table, *fields: str) -> dict[str, Any]:
            return table.model_dump() | {f: [n for n in getattr(table, f) if n not in names] for f in fields}

        def kept_parts(name: str) -> list[str]:
            parts = (kept_parts(part) if part in names else [part] for part in self[name].union_of)
            return list(dict.fromkeys(n for group in parts for n in group))

        kept = (spec for spec in self.structures if spec.name not in names)
        structures = [pruned(spec, "overlaps") | {"union_of": kept_parts(spec.name)} for spec in kept]
        refine = pruned(self.refine, "structures", "landmarks") if self.refine else {}
        changes = {"structures": structures, "refine": refine if refine.get("structures") else None}
        return Protocol.model_validate(self.model_dump() | changes)


def _require_distinct(specs: Sequence[StructureSpec]) -> None:
    owners: dict[str, tuple[int, str]] = {}
    for index, spec in enumerate(specs):
        for name in (spec.name, *spec.aliases):
            for spelling in spellings(name):
                owner, other = owners.setdefault(spelling, (index, name))
                if owner != index:
                    field = "name" if name == spec.name else f"aliases of {spec.name}"
                    raise ValueError(
                        f"{name!r} ({field}) and {other!r} (of {specs[owner].name}) are the same name once case, "
                        "punctuation and the spelling of sides are set aside; each can belong to one structure only"
                    )


def _require_known(field: str, names: Sequence[str], learnt: Sequence[str]) -> None:
    for name in names:
        if name not in learnt:
            raise ValueError(f"{field} has {name!r}, which is not one of the learnt structures: {', '.join(learnt)}")
        if names.count(name) > 1:
            raise ValueError(f"{field} has {name!r} twice")


def _parts_first(specs: Sequence[StructureSpec]) -> list[StructureSpec]:
    by_name = {spec.name: spec for spec in specs}
    try:
        return [by_name[name] for name in TopologicalSorter({s.name: s.union_of for s in specs}).static_order()]
    except CycleError as error:
        raise ValueError(f"union_of goes in a circle: {' is part of '.join(error.args[1])}") from error
