import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.criteria import read_criteria


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no criteria"),
        ('[[structures]]\nname = "Lens"\ndsc = 80', "dsc of structure 1 .Lens.: Input should be less than 1"),
        ('[[structures]]\nname = "Lens"\nhd95 = 3', "did you mean hd95_mm"),
    ],
)
def test_criteria_that_would_be_ignored_are_refused(clinic, text, cause):
    with pytest.raises(InputError, match=cause):
        read_criteria(clinic.text("clinic.toml", text))
