"""What is known of one delivered structure set. It holds only figures, and the names that the model gave."""

from datetime import datetime
from typing import Literal, Self

from nnunet_pelvic.model.identity import Identity
from nnunet_pelvic.schema import Table

Standing = Literal["not returned", "untouched", "rejected", "unapproved", "approved"]
"""What came back. An unapproved set counts only if it was edited: otherwise nothing shows that anyone has looked."""

_PRECEDENCE: dict[Standing, int] = {"not returned": 0, "untouched": 1, "rejected": 2, "unapproved": 2, "approved": 3}
COUNTED = ("unapproved", "approved")
UNKNOWN_MODEL = "unknown model"


class Contour(Table):
    """One structure as it was delivered. `model` is the name, date, digest and precision of what drew it."""

    model: str = UNKNOWN_MODEL
    confidence: float | None = None


class Edit(Table):
    """What became of one structure. The figures are those of `evaluate`; a deleted structure has none.

    Attributes:
        outcome: "redrawn" if the model had left it empty, and "renamed" if it was known again only by its shape.
    """

    outcome: Literal["kept", "renamed", "redrawn", "deleted"]
    apl_mm: float | None = None
    surface_dsc: float | None = None
    dsc: float | None = None


class Record(Table):
    """Attributes:
    case: The case's name in its folder, or the node's name for the series.
    time: When the contours were drawn, if that is known.
    traits: What the scan is like, as `scan_traits` gives it.
    edits: Empty unless the `review` is one that counts.
    """

    case: str
    time: datetime | None = None
    models: tuple[Identity, ...] = ()
    contours: dict[str, Contour]
    traits: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)
    review: Standing = "not returned"
    edits: dict[str, Edit] = {}  # noqa: RUF012

    def __repr__(self) -> str:
        return f"<Record of {self.case}: {self.review}>"

    @property
    def drawn_by(self) -> str:
        return " + ".join(dict.fromkeys(contour.model for contour in self.contours.values()))

    @property
    def apl_mm(self) -> float:
        """The added path length of all its structures."""
        return sum(edit.apl_mm or 0 for edit in self.edits.values())

    @property
    def is_edited(self) -> bool:
        return any((edit.surface_dsc or 0) < 1 for edit in self.edits.values())

    @property
    def most_edited(self) -> str:
        """The structure with the most added path, or failing that the least surface left. There must be edits."""
        return max(self.edits, key=lambda name: (self.edits[name].apl_mm or 0, -(self.edits[name].surface_dsc or 0)))

    def after(self, review: Standing, edits: dict[str, Edit]) -> Self:
        """With a set that came back later. It replaces an earlier one, but only an approved set an approved one."""
        if _PRECEDENCE[review] < _PRECEDENCE[self.review]:
            return self
        return self.model_copy(update={"review": review, "edits": edits if review in COUNTED else {}})
