"""Which contours may stand as the reference, and which as a patient's prediction."""

import shutil

import pytest

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.errors import InputError


def figures(clinic, *columns):
    return [tuple(row[column] for column in columns) for row in clinic.rows()]


def test_a_stale_prediction_is_not_scored_against_another_patient(clinic):
    reference = clinic.cohort("ref", scan=True)
    for number, name in enumerate(clinic.patients):
        clinic.masks(f"model/{name}", clinic.organs(number, shift=1))
        shutil.copy(reference / ("MRN1001" if number < 2 else name) / "ct.nii.gz", clinic.root / "model" / name)
    result = clinic.score(reference, clinic.root / "model")
    assert result.failed == ["MRN1002"]
    assert figures(clinic, "status")[::2] == [("scored",), ("missed",), ("scored",)]


def test_the_digest_beside_a_prediction_tells_a_stale_one_without_its_ct(clinic):
    model = clinic.masks("model", clinic.organs(shift=1))
    clinic.quality("model", clinic.protocol, scan="0" * 32)
    with pytest.raises(InputError, match="belongs to another scan"):
        clinic.score(clinic.masks("ref", clinic.organs(), scan=True), model)


@pytest.mark.parametrize("against_itself", [False, True])
def test_of_an_added_set_only_this_programs_rois_are_scored(clinic, against_itself):
    export = clinic.dicom("p", clinic.organs())
    added = clinic.rtstruct(export, "model/p/rtstruct.dcm", {"Bladder": clinic.organs(shift=2)["Bladder"]}, add=True)
    clinic.score(added if against_itself else export, added)
    assert figures(clinic, "dsc", "prediction_roi", "excluded") == [("0.8", "Bladder_2", ""), ("0", "", "")]


def test_a_copy_of_the_reference_does_not_pass(clinic):
    result = clinic.score(clinic.masks("ref", clinic.organs()), clinic.masks("model", clinic.organs()))
    assert set(figures(clinic, "dsc", "tg132", "excluded")) == {("1", "not counted", "copy of the reference")}
    assert "the prediction is just a copy of the reference" in str(result)


def test_a_rejected_reference_gives_no_verdict_unless_the_user_keeps_it(clinic):
    export = clinic.dicom("p", clinic.organs(), ApprovalStatus="REJECTED")
    model = clinic.masks("model/p", clinic.organs(shift=1))
    assert clinic.score(export, model).excluded == {"p": "rejected reference"}
    assert clinic.score(export, model, cohort=clinic.text("cohort.csv", "case,keep\np,rejected")).has_verdict


@pytest.mark.parametrize("form", ["structure set", "masks", "labels"])
def test_this_programs_unreviewed_output_is_no_reference(clinic, form):
    if form == "masks":
        own = clinic.root / "own"
        write_mask_folder(
            Case("own", None, tuple(Structure(*item, ours=True) for item in clinic.organs().items())), own
        )
    elif form == "labels":
        own = clinic.labels("own/p.nii.gz", clinic.organs())
        clinic.text("own/dataset.json", '{"labels": {"background": 0, "Bladder": 1, "Parotid_L": 2}}')
        clinic.text("own/predict_from_raw_data_args.json", "{}")
    else:
        own = clinic.rtstruct(clinic.dicom("p", clinic.organs()), "own/RS.dcm", clinic.organs())
    result = clinic.score(own, clinic.masks("model", clinic.organs(shift=1)))
    assert list(result.excluded.values()) == ["unreviewed reference"]
    assert "There is no verdict" in str(result)


def test_an_unreadable_roi_fails_the_case_only_if_it_would_have_been_scored(clinic):
    reference, model = clinic.masks("ref", clinic.organs()), clinic.masks("model", clinic.organs(shift=1))
    (reference / "masks/PTV.nii.gz").write_bytes(b"cut short")
    assert clinic.score(reference, model).failed == []
    (reference / "masks/Bladder.nii.gz").write_bytes(b"cut short")
    assert clinic.score(reference, model).failed == ["ref"]
    assert figures(clinic, "structure") == [("LeftParotid",)]
