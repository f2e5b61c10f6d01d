"""A case that has been found, and not yet read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_pelvic.case import Sex, Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.hounsfield import require_hounsfield
from nnunet_pelvic.geometry.volume import Volume

if TYPE_CHECKING:
    from nnunet_pelvic.dicom.ct import CtSeries


@dataclass(eq=False, kw_only=True, repr=False)
class CaseSource(ABC):
    """One scan of one patient. Each method reads only its own part, anew, and raises `InputError` only for that part.

    Attributes:
        name: Unique in the cohort and safe as a folder name: the patient's folder where there is one.
        path: The case's own folder, or one of its files if it shares a folder with other cases.
        patient_key: Equal for the scans of one patient. It identifies the patient: never log or store it.
        has_ct: Whether there is a CT; an RTSTRUCT or masks may come alone.
        has_structures: Whether there is a structure set of this scan, or any mask.
        position: DICOM's Patient Position, if known.
        sex: The patient's, if known.
        series: The CT, if it is DICOM.
        frame_of_reference: The UID of the CT's frame, or that of an RTSTRUCT without a CT.
        series_uid: The UID of the CT's series, or of the series that an RTSTRUCT without a CT refers to.
        keep: Whatever must live as long as the case, such as the folder that a zip was unpacked to.
    """

    name: str = ""
    path: Path
    patient_key: str = field(repr=False)
    has_ct: bool
    has_structures: bool
    position: str | None = None
    sex: Sex | None = None
    series: "CtSeries | None" = field(default=None, repr=False)
    frame_of_reference: str | None = field(default=None, repr=False)
    series_uid: str | None = field(default=None, repr=False)
    keep: object = field(default=None, repr=False)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} in {self.path}>"

    def ct(self) -> Volume:
        """The CT in HU, in the canonical orientation. An image that is not in HU is refused."""
        ct = self.unchecked_ct()
        require_hounsfield(ct, f"The CT of {self.path}")
        return ct

    @abstractmethod
    def unchecked_ct(self) -> Volume:
        """The image that stands as the CT, whatever its values."""

    @abstractmethod
    def grid(self) -> Grid | None:
        """The CT's grid, else that of the first mask; None for an RTSTRUCT alone. No pixels are read."""

    def scan_grid(self) -> Grid | None:
        """The grid of the whole scan, if that is known. Masks alone may be cropped."""
        return self.grid() if self.has_ct else None

    @abstractmethod
    def structures(self) -> tuple[Structure, ...]:
        """Every ROI or mask under its own name, empty ones included; none if the case has none."""

    def structures_named(self, is_wanted: Callable[[str], object]) -> tuple[Structure, ...]:
        """At least those whose names are wanted. The others may be left out, where that saves reading them."""
        return self.structures()

    @abstractmethod
    def dose(self) -> Volume | None:
        """The dose in Gy on its own grid, or None if there is none."""

    def dose_assumption(self) -> str:
        """What `dose` has to assume; empty if nothing."""
        return ""

    def approval(self) -> str:
        """APPROVED, UNAPPROVED or REJECTED, of the structure set that is read or that the masks came from; or empty."""
        return ""

    def unreadable(self) -> dict[str, str]:
        """The ROIs or masks that `structures` had to leave out, with the cause. Nothing is known of these organs."""
        return {}

    def structure_set_file(self) -> Path | None:
        """The RTSTRUCT that `structures` reads, or None if there is none."""
        return None

    def files(self) -> list[Path]:
        """The files that the CT and the structures are read from."""
        files = [*(self.series.files if self.series else ()), self.structure_set_file()]
        return [file for file in files if file]

    def _no_ct(self) -> InputError:
        return InputError(f"{self.path} has structures, but no CT. Export the CT that they were drawn on with them.")
