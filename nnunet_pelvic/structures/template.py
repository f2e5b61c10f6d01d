"""The template: the single owner of what a clinic receives."""

import unicodedata
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.names import Side, plain
from nnunet_pelvic.structures.protocol import MAX_STRUCTURES, Names, RoiColor, RoiKind, not_newer, writable_name

FORMAT_VERSION = 1
KEPT_CHARACTERS = 16  # of a name, by Eclipse; of a set's label, by DICOM
MAX_MARGIN_MM = 100
MAX_CUT_MM = 1000


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number of millimetres")
    return value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_typed(name: str) -> str:
    """Word processors put in spaces that do not break, and some systems store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")


def _source(name: str) -> str:
    if not plain(name.rpartition(":")[2] or name):
        raise ValueError(f"{name!r} names no structure")
    return _as_typed(name)


def _sources(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_source, names)))


Margin = Annotated[float, BeforeValidator(_number), Field(ge=-MAX_MARGIN_MM, le=MAX_MARGIN_MM)]
Length = Annotated[float, BeforeValidator(_number), Field(gt=0, le=MAX_MARGIN_MM)]
Text = Annotated[str, AfterValidator(_as_typed), AfterValidator(writable_name)]
SourceNames = Annotated[Names, AfterValidator(_sources)]


class Margins(Table):
    """How far the surface moves outwards on each side of the patient, in mm. One number stands for all six."""

    left: Margin = 0
    right: Margin = 0
    anterior: Margin = 0
    posterior: Margin = 0
    superior: Margin = 0
    inferior: Margin = 0

    @model_validator(mode="before")
    @classmethod
    def _all_round(cls, data: Any) -> Any:
        if isinstance(data, dict | cls):
            return data
        is_number = isinstance(data, int | float) and not isinstance(data, bool)
        if not (is_number and abs(data) <= MAX_MARGIN_MM):
            raise ValueError(
                f"{data!r:.80} must be a number from -{MAX_MARGIN_MM} to {MAX_MARGIN_MM} without quotes or a unit, "
                "or a table such as { left = 7, right = 7, posterior = 4 }"
            )
        return dict.fromkeys(cls.model_fields, data)

    def __bool__(self) -> bool:
        return any(self.model_dump().values())

    def __str__(self) -> str:
        sides = self.model_dump()
        if len(set(sides.values())) == 1:
            return f"{self.left:g} mm"
        return ", ".join(f"{side} {mm:g}" for side, mm in sides.items() if mm) + " mm"

    @property
    def along_axes(self) -> list[tuple[float, float]]:
        """Towards the lower and the higher values of DICOM's x, y and z."""
        return [(self.right, self.left), (self.anterior, self.posterior), (self.inferior, self.superior)]


class CutLevel(Table):
    """A level `mm` past the last slice of the structure `of`. A name alone stands for 0 mm.

    Attributes:
        end: The end to measure from; by default the top for a cut above, and the bottom for a cut below.
    """

    of: Annotated[str, AfterValidator(_source)]
    mm: Annotated[float, BeforeValidator(_number), Field(ge=-MAX_CUT_MM, le=MAX_CUT_MM)] = 0
    end: Annotated[Literal["top", "bottom"] | None, BeforeValidator(_lower)] = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"of": data} if isinstance(data, str) else data


class Entry(Table):
    """One ``[[structures]]`` table. Its steps are applied in the order of the attributes.

    Attributes:
        color, kind, fma: By default its source's, if it is only selected or renamed.
        sources: The key ``from``: structures to unite. By default the one of its own name; none gives an empty ROI.
        envelope: Whether to take the convex hull of each slice.
        envelope_mm: To take a closer envelope instead: the radius of a disc that is rolled around each slice.
        half: The side to keep of a sagittal plane through the centre of `midline`, or else through its own centre.
        wall_mm: The thickness of the inner rim to keep.
        within: Only what lies inside every one of these is kept.
        deliver: False for a step that only later entries need.
        optional: Whether it is left out, without a flag, where a source is lacking.
    """

    name: Annotated[Text, Field(min_length=1, max_length=64)]
    color: RoiColor | None = None
    kind: RoiKind | None = None
    fma: PositiveInt | None = None
    sources: SourceNames | None = Field(None, alias="from")
    envelope: bool = False
    envelope_mm: Length | None = None
    half: Annotated[Side | None, BeforeValidator(_lower)] = None
    midline: Annotated[str, AfterValidator(_source)] | None = None
    margin_mm: Margins = Margins()
    wall_mm: Length | None = None
    within: SourceNames = ()
    minus: SourceNames = ()
    cut_above: CutLevel | None = None
    cut_below: CutLevel | None = None
    deliver: bool = True
    optional: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.midline and not self.half:
            raise ValueError('midline needs half = "left" or "right"')
        if self.is_blank and self.is_derived:
            raise ValueError("from is empty, so there is nothing to derive it from; name a source")
        return self

    @property
    def parts(self) -> tuple[str, ...]:
        """What it is made of."""
        return (self.name,) if self.sources is None else self.sources

    @property
    def guides(self) -> tuple[str, ...]:
        """The other structures that shape it."""
        levels = [cut.of for cut in (self.cut_above, self.cut_below) if cut]
        return tuple(filter(None, [self.midline, *self.within, *self.minus, *levels]))

    @property
    def is_blank(self) -> bool:
        """Whether it is an ROI for the clinic to draw."""
        return self.sources == ()

    @property
    def is_made_of_namesake(self) -> bool:
        """Whether it starts from the model's or the patient's structure of its own name."""
        return self.is_blank or any(_entry_named(part.rpartition(":")[2], [self]) for part in self.parts)

    @property
    def is_derived(self) -> bool:
        """Whether it does more than select or rename one structure."""
        is_union = len(self.parts) > 1 or any("*" in part for part in self.parts)
        return any([is_union, self.envelope, self.envelope_mm, self.half, self.margin_mm, self.wall_mm, self.guides])


class Template(Table):
    """The structures that a clinic receives, in their order.

    Attributes:
        label: The label of a new structure set.
    """

    format_version: Literal[1] = 1
    name: str = Field("template", min_length=1, max_length=64)
    description: str = ""
    label: Annotated[Text, Field(min_length=1, max_length=KEPT_CHARACTERS)] | None = None
    structures: tuple[Entry, ...] = Field(min_length=1, max_length=MAX_STRUCTURES)

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        return not_newer(data, FORMAT_VERSION)

    @model_validator(mode="after")
    def _check(self) -> Self:
        delivered = [entry for entry in self.structures if entry.deliver]
        if not delivered:
            raise ValueError("every structure has deliver = false")
        outlines = [entry.name for entry in delivered if entry.kind == "EXTERNAL"]
        if len(outlines) > 1:
            raise ValueError(f"{' and '.join(outlines)} are each EXTERNAL, and a structure set has only one")
        _require_distinct(self.structures)
        _require_in_order(self.structures)
        return self

    def __repr__(self) -> str:
        return f"Template({self.name!r}, {len(self.structures)} structures)"

    @property
    def reach_mm(self) -> float:
        """No entry lies further than this from all of the sources."""
        reach: dict[Entry | None, float] = {None: 0.0}
        for entry in self.structures:
            inherited = max((reach[self.entry_named(part, before=entry)] for part in entry.parts), default=0)
            reach[entry] = inherited + max(0, *entry.margin_mm.model_dump().values())
        return max(reach.values())

    def entry_named(self, name: str, before: Entry) -> Entry | None:
        """The earlier entry that a source's name means."""
        return _entry_named(name, self.structures[: self.structures.index(before)])

    def renaming(self, source: str) -> list[Entry]:
        """The entries that only select or rename this source."""
        selecting = (entry for entry in self.structures if len(entry.parts) == 1 and not entry.is_derived)
        return [entry for entry in selecting if entry.parts[0].casefold() == source.casefold()]


def _entry_named(name: str, entries: Sequence[Entry]) -> Entry | None:
    return next((entry for entry in entries if entry.name.casefold() == name.casefold()), None)


def _require_distinct(entries: Sequence[Entry]) -> None:
    owners: dict[str, Entry] = {}
    for entry in entries:
        owner = owners.setdefault(entry.name[:KEPT_CHARACTERS].strip().casefold(), entry)
        if owner is not entry:
            raise ValueError(
                f"the names {owner.name!r} and {entry.name!r} clash: a planning system ignores case, and keeps only "
                f"{KEPT_CHARACTERS} characters; rename one"
            )


def _require_in_order(entries: Sequence[Entry]) -> None:
    """A name that a later entry bears means the model's or the patient's structure, if that entry is made of it too."""
    needs: dict[str, list[str]] = {}
    too_early = []
    for index, entry in enumerate(entries):
        named = (_entry_named(name, entries) for name in (*entry.parts, *entry.guides))
        others = [other for other in named if other and other is not entry]
        later = [other for other in others if other in entries[index:] and not other.is_made_of_namesake]
        needs[entry.name] = [other.name for other in others if other in later or other in entries[:index]]
        too_early += [(entry.name, other.name) for other in later]
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        raise ValueError(f"its entries go in a cycle: {' needs '.join(reversed(error.args[1]))}") from error
    for name, other in too_early:
        raise ValueError(
            f"{name} needs {other}, which comes after it; move {other} up, or write model:{other} or patient:{other} "
            "if you mean theirs"
        )
