"""Planning constraints, and whether the model's contours would have changed their verdict."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.dvh.curve import Index
from nnunet_pelvic.evaluation.notes import STRANGER, Note
from nnunet_pelvic.evaluation.results import Dose, Score
from nnunet_pelvic.evaluation.scoring import Scoring
from nnunet_pelvic.tables import parse_number

RELATIONS = {
    "<": operator.lt, "<=": operator.le, "≤": operator.le, ">": operator.gt, ">=": operator.ge, "≥": operator.ge,
}  # fmt: skip
_FORM = re.compile(
    r"(?P<structure>.+?):?\s+(?P<index>(?:[dv][\d.,]+\s?(?:c?gy|cc|cm3|%)?|d?\s?(?:mean|max|min|median))\S*?)\s*"
    r"(?P<relation>[<>]=?|[≤≥])\s*(?P<limit>[\d.,]+)\s*(?P<unit>c?gy|%|cc|cm3)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Constraint:
    """`limit` is in the unit of the `index`."""

    structure: str
    index: Index
    relation: str
    limit: float

    @classmethod
    def parse(cls, text: str, where: object) -> Self:
        """From a text such as ``SpinalCord D0.03cc < 45 Gy`` or ``Bladder V40Gy <= 50%``."""
        where = f"{where}, constraint {text!r}"
        form = _FORM.fullmatch(text.strip())
        if form is None:
            raise InputError(f"{where} cannot be read. Write it like 'SpinalCord D0.03cc < 45 Gy', with the unit.")
        try:
            index = Index.parse(form["index"])
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        unit = form["unit"].lower()
        if (index.kind == "V") == unit.endswith("gy"):
            raise InputError(f"{where} has the wrong unit. Give a dose in Gy or cGy, and a volume in % or cc.")
        if index.kind == "V":
            index = replace(index, in_cc=unit != "%")
        limit = parse_number(form["limit"], where) / (100 if unit == "cgy" else 1)
        return cls(form["structure"], index, form["relation"], limit)

    @property
    def rule(self) -> str:
        return f"{self.index.label} {self.relation} {self.limit:g} {self.index.unit}"

    def value(self, dose: Dose | None) -> float | None:
        return dose.row[self.index.column] if dose else None

    def verdict(self, dose: Dose | None) -> str:
        value = self.value(dose)
        if value is None:
            return "unknown" if dose else "no contour"
        return "met" if RELATIONS[self.relation](value, self.limit) else "violated"


@dataclass(frozen=True)
class ConstraintCheck:
    """One constraint in one model's contours, for every case that has its structure and a dose."""

    constraint: Constraint
    model: str
    scores: list[Score]

    def differs(self, score: Score) -> bool:
        return self.constraint.verdict(score.reference_dose) != self.constraint.verdict(score.prediction_dose)

    @property
    def changed(self) -> list[Score]:
        return [score for score in self.scores if self.differs(score)]


def check_constraints(constraints: Sequence[Constraint], scoring: Scoring) -> tuple[list[ConstraintCheck], list[Note]]:
    """The checks, and a note for each constraint that no case could be checked against."""
    checks = []
    notes = []
    for constraint in constraints:
        structure = scoring.structure_named(constraint.structure)
        dosed = [s for s in scoring.evaluation.scores if s.structure == structure and s.reference_dose]
        if structure is None or not dosed:
            cause = "which has no dose" if structure else "which was not scored"
            notes.append(Note(STRANGER, f"the constraint on {constraint.structure}, {cause}"))
            continue
        for model in scoring.evaluation.model_labels:
            own = [score for score in dosed if score.model == model]
            checks.append(ConstraintCheck(replace(constraint, structure=structure), model, own))
    return checks, notes
