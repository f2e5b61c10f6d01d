"""The clinic's criteria: how close each structure must be, and the planning constraints that matter."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.metrics import TG132_DSC, TG132_MDA_MM
from nnunet_pelvic.schema import Table, read_toml, validated

Share = Annotated[float, Field(ge=0, lt=1)]
Distance = Annotated[float, Field(gt=0)]
FLOORS = {"dsc": "DSC", "surface_dsc": "surface DSC"}
CEILINGS = {"mda_mm": "MDA", "msd_mm": "MSD", "hd95_mm": "HD95"}


class Tolerance(Table):
    """One ``[[structures]]`` table. Overlaps must be above their limits, and distances below theirs."""

    name: str = Field(min_length=1)
    dsc: Share = TG132_DSC
    surface_dsc: Share | None = None
    mda_mm: Distance = TG132_MDA_MM
    msd_mm: Distance | None = None
    hd95_mm: Distance | None = None

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(exclude={"name"}, exclude_none=True)

    def met_by(self, value: Callable[[str], float]) -> bool:
        """Whether the `value` of each metric is within its limit."""
        limits = self.limits.items()
        return all(value(metric) > limit if metric in FLOORS else value(metric) < limit for metric, limit in limits)

    def __str__(self) -> str:
        return ", ".join(
            f"{FLOORS[metric]} > {limit:g}" if metric in FLOORS else f"{CEILINGS[metric]} < {limit:g} mm"
            for metric, limit in self.limits.items()
        )


TG132 = Tolerance(name="TG-132")


class Criteria(Table):
    """Attributes:
    constraints: Each like ``SpinalCord D0.03cc < 45 Gy``.
    structures: Tolerances in the place of TG-132's.
    """

    format_version: Literal[1] = 1
    constraints: tuple[str, ...] = ()
    structures: tuple[Tolerance, ...] = ()


def read_criteria(path: Path | str | None) -> Criteria:
    """The criteria in a TOML file; without one, TG-132 and no constraints."""
    if path is None:
        return Criteria()
    criteria = validated(Criteria, read_toml(Path(path)), Path(path), "criteria file")
    if not criteria.constraints and not criteria.structures:
        raise InputError(f"{path} holds no criteria. Give it constraints, or a [[structures]] table with a tolerance.")
    return criteria
