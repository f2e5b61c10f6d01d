"""``quality.json``: how far to trust one patient's contours, and what drew them. It names no patient."""

from typing import Any, Literal

from pydantic import Field

from nnunet_pelvic.inference.open_ends import Cut
from nnunet_pelvic.model.trained import Identity
from nnunet_pelvic.schema import Table

ConfidenceSource = Literal["held-out patients", "fold disagreement", "logits"]


class Flag(Table):
    """Something that needs a look."""

    code: str
    message: str


class DoubtfulSlice(Table):
    """`number` counts from 1 at the lowest slice; `doubt_mm2` is the area that is expected to be wrong."""

    number: int
    z_mm: float
    doubt_mm2: float


class StructureQuality(Table):
    """Attributes:
    confidence: The DSC to expect. Without an `interval` it is not calibrated: it ranks, and is too high.
    interval: Where the DSC of four in five such contours lay, in patients that the model had not trained on.
    model: The digest of the model that drew it.
    sources: The models' structures that a template has renamed to it, or derived it from.
    derived: Whether a template has shaped it, or left it empty. Its confidence is then that of its weakest source.
    notes: What else to know of such a structure.
    """

    confidence: float
    interval: tuple[float, float] | None = None
    volume_cc: float
    check_first: tuple[DoubtfulSlice, ...]
    flags: tuple[Flag, ...]
    cuts: tuple[Cut, ...] = ()
    model: str = ""
    sources: tuple[str, ...] = ()
    derived: bool = False
    notes: tuple[str, ...] = ()


class Quality(Table):
    """Attributes:
    notes: What is true of the models for every patient, such as a missing fold.
    scan: The digest of the CT.
    traits: What the CT is like, for `monitor`.
    protocol_definition: The whole protocol, for `evaluate`. Another project's model has none.
    trained_on: The digests of the scans that the models trained on.
    """

    format_version: Literal[1] = 1
    protocol: str
    template: str | None = None
    folds: tuple[str, ...]
    confidence_from: ConfidenceSource
    seconds: float = 0.0
    flags: tuple[Flag, ...]
    structures: dict[str, StructureQuality]
    models: tuple[Identity, ...] = ()
    notes: tuple[str, ...] = ()
    scan: str = ""
    traits: dict[str, float] = Field(default_factory=dict)
    protocol_definition: dict[str, Any] | None = Field(None, repr=False)
    trained_on: tuple[str, ...] = Field((), repr=False)

    def __repr__(self) -> str:
        return f"Quality({self.protocol}: {len(self.structures)} structures, {len(self.messages)} flags)"

    @property
    def messages(self) -> list[str]:
        own = [flag for structure in self.structures.values() for flag in structure.flags]
        return [flag.message for flag in (*self.flags, *own)]

    @property
    def remarks(self) -> list[str]:
        """The messages, and what there is to know of derived structures."""
        noted = {name: structure.notes for name, structure in self.structures.items() if structure.notes}
        return [*self.messages, *(f"{name} ({' '.join(notes)})" for name, notes in noted.items())]
