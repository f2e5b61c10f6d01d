import shutil

import pytest

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.redaction import Redactor


@pytest.fixture(scope="module")
def redact(shared_clinic):
    name = "Müller-Li^Ann^Bjørk Michał=山田^花"
    export = shared_clinic.dicom("p", shared_clinic.organs(), PatientName=name, PatientID="12-345")
    for file in [*export.glob("CT*"), *export.glob("RD*")]:
        file.unlink()
    return Redactor([Pair(find_cases(export).cases[0])], None)


@pytest.mark.parametrize(
    ("roi", "shown"),
    [
        ("Node MULLER", "Node …"),
        ("Node_Mueller", "Node_…"),
        ("nodemüller 2", "… 2"),
        ("Node_BJORK", "Node_…"),
        ("Node michal", "Node …"),
        ("NodeLi", "…"),
        ("Node 12-345", "…"),
        ("Node 山田", "Node …"),
        ("Planning_Liver", "Planning_Liver"),
    ],
)
def test_a_structure_set_without_its_ct_says_whose_name_to_blank(redact, roi, shown):
    assert redact(roi) == shown


def test_a_surname_in_an_roi_does_not_reach_the_report(clinic):
    rois = clinic.organs() | {"Node_Smith": clinic.block((10, 4, 4)), "PTV_Jones": clinic.block((1, 1, 1))}
    export = clinic.dicom("p", rois, PatientName="Smith^Ann")
    (clinic.root / "ref").mkdir()
    reference = shutil.copy(next(export.glob("RS*")), clinic.root / "ref")
    model = clinic.masks("model", clinic.organs(shift=1) | {"Node_Smith": clinic.block((10, 4, 5))})
    clinic.score(reference, model, metrics_only=False)
    page = (clinic.root / "out/report.html").read_text("utf-8")
    assert [text in page for text in ("Node_…", "Smith", "Jones")] == [True, False, False]
