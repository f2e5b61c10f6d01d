import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.report.constraints import Constraint


@pytest.mark.parametrize(
    ("text", "structure", "rule"),
    [
        ("SpinalCord D0.03cc < 45 Gy", "SpinalCord", "D0.03cc < 45 Gy"),
        ("Spinal cord: D0,03 cc<4500cGy", "Spinal cord", "D0.03cc < 45 Gy"),
        ("Parotid L mean ≤ 26Gy", "Parotid L", "Dmean ≤ 26 Gy"),
        ("Bowel_Small V45Gy < 195 cc", "Bowel_Small", "V45Gy < 195 cc"),
        ("Bladder V40 <= 50%", "Bladder", "V40Gy <= 50 %"),
        ("CTV D95% > 57,5 Gy", "CTV", "D95% > 57.5 Gy"),
    ],
)
def test_constraints_as_planners_write_them(text, structure, rule):
    constraint = Constraint.parse(text, "clinic.toml")
    assert (constraint.structure, constraint.rule) == (structure, rule)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("Cord Dmax < 45", "with the unit"), ("Cord Dmax < 105 %", "wrong unit"), ("CTV V95% > 98 %", "in gray")],
)
def test_a_constraint_that_could_be_misread_is_refused(text, cause):
    with pytest.raises(InputError, match=f"clinic.toml.*{cause}"):
        Constraint.parse(text, "clinic.toml")
