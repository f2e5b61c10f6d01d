"""A cumulative dose-volume histogram, and the indices read from it."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError

LEAST_COVERAGE_PCT = 95
DEFAULT_INDICES = (
    "Dmean", "D95", "D5", *(f"V{gray}Gy{unit}" for unit in ("", "_cc") for gray in (10, 20, 30, 40, 50)),
    "Dmin", "Dmax", "D98", "D50", "D2", "D2cc",
)  # fmt: skip

_AMOUNT = r"(\d+(?:[.,]\d+)?)"
_STATISTIC = re.compile(r"d?(mean|min|max|median)(?:_gy|\[gy\])?")
_DOSE_TO = re.compile(rf"d{_AMOUNT}(%|pct|cc|cm3|cm³|ml)?(?:_gy|\[gy\])?")
_VOLUME_AT = re.compile(rf"v{_AMOUNT}(gy|cgy)?(?:[_\[(](%|pct|cc|cm3|cm³|ml)[\])]?)?")


@dataclass(frozen=True)
class Index:
    """One number read from a DVH.

    Attributes:
        kind: ``mean``, ``min``, ``max``, ``D`` (the least dose in the hottest `amount` of the structure) or ``V`` (the
            part that receives at least `amount` Gy).
        in_cc: Whether that part of the structure is in cc rather than in per cent.
    """

    kind: str
    amount: float = 0
    in_cc: bool = False

    @classmethod
    def parse(cls, name: str) -> Self:
        """From a name such as ``Dmean``, ``D95``, ``D2cc``, ``V20Gy`` or ``V20Gy_cc``, or from a CSV column."""
        text = re.sub(r"\s", "", name).lower()
        if match := _STATISTIC.fullmatch(text):
            return cls("D", 50) if match[1] == "median" else cls(match[1])
        if match := _DOSE_TO.fullmatch(text):
            index = cls("D", float(match[1].replace(",", ".")), match[2] not in (None, "%", "pct"))
            if index.in_cc or index.amount <= 100:
                return index
        if match := _VOLUME_AT.fullmatch(text):
            gray = float(match[1].replace(",", ".")) / (100 if match[2] == "cgy" else 1)
            if match[2] or gray < 90:
                return cls("V", gray, match[3] not in (None, "%", "pct"))
        if re.match(rf"v{_AMOUNT}", text):
            raise InputError(
                f"{name!r} does not give its dose in gray. Write it like V20Gy or V20Gy_cc, not in per cent."
            )
        raise InputError(f"{name!r} is not a DVH index. Write one like Dmean, Dmax, D95, D2cc, V20Gy or V20Gy_cc.")

    @property
    def label(self) -> str:
        """How it is printed, without its unit: ``D95%``, ``D2cc``, ``V20Gy``."""
        suffix = {"D": "cc" if self.in_cc else "%", "V": "Gy"}.get(self.kind)
        return f"{self.kind}{self.amount:g}{suffix}" if suffix else f"D{self.kind}"

    @property
    def unit(self) -> str:
        return "Gy" if self.kind != "V" else "cc" if self.in_cc else "%"

    @property
    def column(self) -> str:
        """Its CSV heading: ``d95_gy``, ``d2cc_gy``, ``v20gy_pct``."""
        return f"{self.label.rstrip('%')}_{self.unit.replace('%', 'pct')}".lower()


def parse_indices(extra: Iterable[str] = ()) -> tuple[Index, ...]:
    """The default indices and then `extra`, each of which may list several names."""
    names = [name for names in extra for name in re.split(r"(?i)[,;\s]+(?=[dv])", names.strip(" ,;"))]
    return tuple(dict.fromkeys(map(Index.parse, (*DEFAULT_INDICES, *names))))


@dataclass(frozen=True, eq=False)
class Dvh:
    """The dose in one structure. ``dvh["D95"]`` is an index's value, or None if it cannot be known.

    Attributes:
        dose_gy: Increasing doses.
        cumulative_cc: The volume inside the dose grid that receives at least each of them.
        volume_cc: The whole structure's volume, inside the dose grid or not. If it is None, the curve is in per cent.
        coverage_pct: How much of that is inside.
        mean_gy: The mean dose of the part inside, and likewise `min_gy` and `max_gy`; None if there is no such part.
        remark: An assumption that had to be made, or why there are no values.
    """

    dose_gy: NDArray[np.float64]
    cumulative_cc: NDArray[np.float64]
    volume_cc: float | None
    coverage_pct: float | None = None
    mean_gy: float | None = None
    min_gy: float | None = None
    max_gy: float | None = None
    remark: str = ""

    @classmethod
    def without_dose(cls, volume_cc: float | None, coverage_pct: float | None, remark: str) -> Self:
        return cls(np.empty(0), np.empty(0), volume_cc, coverage_pct, remark=remark)

    def assuming(self, assumption: str) -> Self:
        return replace(self, remark=". ".join(filter(None, (self.remark, assumption))))

    @property
    def empty(self) -> bool:
        """Whether there is no curve."""
        return not len(self.dose_gy)

    @property
    def covered(self) -> bool:
        """Whether enough lies inside the dose grid for that part to stand for the whole."""
        return not self.empty and (self.coverage_pct or 0) >= LEAST_COVERAGE_PCT

    @property
    def cumulative_pct(self) -> NDArray[np.float64]:
        """`cumulative_cc` in per cent of the part inside the dose grid."""
        return self.cumulative_cc if self.empty else 100 * self.cumulative_cc / self.cumulative_cc[0]

    @property
    def note(self) -> str:
        """What a reader of the values must know; empty if nothing."""
        notes = [self.remark] if self.remark else []
        if not self.empty and self.coverage_pct is not None and self.coverage_pct < 99.95:
            rest = "values are of that part" if self.covered else "only lower bounds from that part are given"
            notes.append(f"{math.floor(self.coverage_pct * 10) / 10:g}% lies inside the dose grid: {rest}")
        return ". ".join(notes)

    def __getitem__(self, index: Index | str) -> float | None:
        index = Index.parse(index) if isinstance(index, str) else index
        if self.empty or not (self.covered or index.in_cc or index.kind == "max"):
            return None
        if index.in_cc and self.volume_cc is None:
            return None
        if index.kind not in ("D", "V"):
            return {"mean": self.mean_gy, "min": self.min_gy, "max": self.max_gy}[index.kind]
        curve = self.cumulative_cc if index.in_cc else self.cumulative_pct
        if index.kind == "V":
            return float(np.interp(index.amount, self.dose_gy, curve, right=0))
        if not index.amount:
            return self.max_gy
        reached = np.count_nonzero(curve >= index.amount * (1 - 1e-12))
        if not reached:
            return None
        pair = slice(reached - 1, reached + 1)
        gray = np.interp(-index.amount, -curve[pair], self.dose_gy[pair])
        return float(np.clip(gray, self.min_gy or 0, np.inf if self.max_gy is None else self.max_gy))

    def values(self, indices: Iterable[Index] | None = None) -> dict[str, float | None]:
        """The volume and the indices, by default those of ``parse_indices()``, under their CSV headings."""
        indices = parse_indices() if indices is None else indices
        values = {"volume_cc": self.volume_cc} | {index.column: self[index] for index in indices}
        return {column: None if value is None else round(value, 5) for column, value in values.items()}


def dvh_row(structure: str, dvh: Dvh, indices: Iterable[Index] | None = None) -> dict[str, str | float | None]:
    """One row of the DVH table."""
    return {"structure": structure, **dvh.values(indices), "coverage_pct": dvh.coverage_pct, "note": dvh.note}
