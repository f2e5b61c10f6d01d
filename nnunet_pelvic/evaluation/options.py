"""What a user can ask of `evaluate` and `review`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.results import TITLE
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.structures.template import Template

MAX_TOLERANCE_MM = 100


@dataclass(frozen=True, kw_only=True)
class PairingOptions:
    """Which contours stand against which.

    Attributes:
        protocol: Decides what is compared, under which names, and where it is clipped: a name, a TOML file, or a model
            folder or package. By default it is that of the model that made the predictions.
        template: What the clinic receives: a name or a TOML file. It is applied to both sides, which are then compared
            entry by entry.
        names: What to call the models. Otherwise the CSV files use their folders' names, and the pages letters.
        suffixes: Endings that mark predicted ROIs, for contour sets inside one RTSTRUCT; each is a model.
        aliases: For an ROI name of either side, the name to treat it as.
        pseudonyms: The key that `convert` wrote, to pair label files with the original cases.
        cohort: A table that says which organs each patient lacks, and which doubted references to keep.
        structure_set: Which of the reference's structure sets to use, and likewise `plan` for its doses.
    """

    protocol: Protocol | Path | str | None = field(default=None, repr=False)
    template: Template | Path | str | None = None
    names: Sequence[str] = ()
    suffixes: Sequence[str] = ()
    aliases: Mapping[str, str] | None = None
    pseudonyms: Path | str | None = None
    cohort: Path | str | None = None
    structure_set: str | None = None
    plan: str | None = None

    @property
    def files(self) -> list[Path | str | None]:
        """What these options read."""
        named = [given for given in (self.protocol, self.template) if isinstance(given, Path | str)]
        return [self.pseudonyms, self.cohort, *named]


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(PairingOptions):
    """Attributes:
    skip_unpredicted: Leave out reference cases that no model predicted, instead of counting them as missed.
    tolerance_mm: For surface DSC and added path length.
    criteria: The clinic's TOML file of tolerances and planning constraints.
    indices: DVH indices besides the usual ones, such as ``D0.1cc`` or ``V45Gy``.
    tps_dvh: The planning system's DVHs as a cross-check: a file, or a folder of them named after the cases.
    ratings: Files saved by the review page; `keys` are the pages' key files.
    times: A table of correction times; `manual_minutes` is the time to draw one case from scratch.
    title: The report's heading.
    metrics_only: Write no report, and read no dose.
    """

    skip_unpredicted: bool = False
    tolerance_mm: float = 2.0
    criteria: Path | str | None = None
    indices: Sequence[str] = ()
    tps_dvh: Path | str | None = None
    ratings: Sequence[Path | str] = ()
    keys: Sequence[Path | str] = ()
    times: Path | str | None = None
    manual_minutes: float | None = None
    title: str = TITLE
    metrics_only: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance_mm <= MAX_TOLERANCE_MM:
            raise InputError(f"The tolerance is {self.tolerance_mm:g} mm. Give one from 0 to {MAX_TOLERANCE_MM} mm.")
        if self.manual_minutes is not None and not (self.times and 0 < self.manual_minutes < math.inf):
            raise InputError("--manual-minutes takes a positive number, and needs the correction times (--times).")
        if self.metrics_only and (self.indices or self.tps_dvh or self.ratings or self.times):
            raise InputError("--metrics-only writes no dose, ratings or times. Leave out either it or those options.")

    @property
    def files(self) -> list[Path | str | None]:
        return [*super().files, self.criteria, self.tps_dvh, self.times, *self.ratings, *self.keys]


@dataclass(frozen=True, kw_only=True)
class ReviewOptions(PairingOptions):
    """Attributes:
    cases: The names of the cases to show; by default all that have a prediction.
    stage: 1 for uncorrected contours, 2 for corrected ones.
    blind: Rate the reference too, with the sets of each case under shuffled letters.
    """

    cases: Sequence[str] = ()
    stage: int = 1
    blind: bool = False
