from pathlib import Path

import pytest

from nnunet_pelvic.cohort.cohort_table import Statement, read_cohort_table
from nnunet_pelvic.cohort.mask_folder import ImageCase
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.structures.loading import load_protocol

CASES = [
    ImageCase(name=name, path=Path(name), patient_key=key, has_ct=True, has_structures=True)
    for name, key in [("Anna", "00123"), ("Bo", "77")]
]


@pytest.fixture
def stated(tmp_path):
    def read(text):
        (tmp_path / "cohort.csv").write_text(text, encoding="utf-8")
        return read_cohort_table(tmp_path / "cohort.csv", load_protocol("male-pelvis"), CASES)[CASES[0]]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "case,sex,absent,split\nAnna,female,Bladder;Femur_L,test\nBo,,,\n",
        '\ufeffOur cohort\r\n\r\nPatient ID;Gender;Removed;Held out\r\n123;F;"vescica, Left femur";x\r\n',
        "case\tsex\tabsent\tsplit\nANNA\tf\tBladder\tTest\nanna\t\tFemur_L and Uterus\t\nCecilia\tF\t\t\n",
        "case,sex,split,Bladder,Femur_L,Rectum\nAnna,F,test,removed,absent,present\n",
        "case,sex,split,absent,Site,Age,Stage,Bladder cc,Uterus\nAnna,F,test,Bladder;Femur_L,Rectum,61,T2,90,absent\n",
    ],
    ids=["plain", "spreadsheet", "several rows", "a column for each organ", "the user's own columns"],
)
def test_tables_as_people_save_them_say_the_same(stated, text):
    assert stated(text) == Statement("female", frozenset({"Bladder", "Femur_L"}), "test")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("case,absent\nAnna,Prostte\n", "line 2, column absent: 'Prostte' is no structure.*Prostate"),
        ("case,sex\nAnna,2\n", "line 2, column sex: '2' is not understood"),
        ("case,sex\nAnna,F\n00123,M\n", "line 3: '00123' is given as both female and male"),
        ("case,absnt\nAnna,Bladder\n", "'absnt' is not known. If it means absent"),
        ("case,sex,spilt\nAnna,F,test\n", "'spilt' is not known. If it means split"),
        ("case,sex,Prostte\nAnna,F,removed\n", "'Prostte' is not known. If it means Prostate"),
        ("case,sex,Gruppe\nAnna,F,test\nBo,M,train\n", "'Gruppe' would not be read. Name it after split"),
        ("case,split,Geschlecht\nAnna,test,W\n", "'Geschlecht' would not be read. Name it after sex"),
        ("case,sex,Vorsteherdr\nAnna,F,absent\n", "'Vorsteherdr' would not be read. Name it after a structure"),
        ("case,age\nAnna,61\n", "says nothing of any case"),
        ("case,sex\nCecilia,F\n", "'Cecilia' is no case here"),
    ],
)
def test_what_cannot_be_understood_is_refused(stated, text, cause):
    with pytest.raises(InputError, match=cause):
        stated(text)
