"""The protocol and the training patients, as the predictions bring them."""

import json
from pathlib import Path
from zipfile import ZipFile

import pytest

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.inference.contour import contour
from nnunet_pelvic.structures.dataset_info import CaseInfo, DatasetInfo
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.protocol import Protocol


def dsc(result):
    return {score.structure: round(score.metrics.dsc, 6) for score in result.scores}


def digest(folder):
    return scan_digest(find_cases(folder).cases[0].ct())


def too_long(clinic, name):
    """A reference, and a prediction that is right but for going on upwards: DSC 0.6 unless it is clipped."""
    return {name: clinic.block((5, 4, 4))}, {name: clinic.block((5, 4, 4), (14, 10, 10))}


def dataset_json(clinic, folder, cases):
    codes = ((), ("Bladder",), ("Parotid_L",))
    info = DatasetInfo(digest="", protocol=clinic.protocol, codes=codes, cases=cases)
    (clinic.root / folder).mkdir(parents=True, exist_ok=True)
    return clinic.text(f"{folder}/dataset.json", json.dumps(info.to_dataset_json())).parent


@pytest.mark.parametrize("given", ["model", "model/p", "model/p/rtstruct.dcm"])
def test_a_structure_set_brings_its_protocol(clinic, given):
    truth, drawn = too_long(clinic, "Parotid_L")
    export = clinic.dicom("p", truth)
    clinic.rtstruct(export, "model/p/rtstruct.dcm", drawn)
    clinic.quality("model/p", clinic.protocol)
    assert dsc(clinic.score(export, clinic.root / given)) == {"Parotid_L": 1}


def test_an_organ_can_be_absent_under_a_protocol_that_the_predictions_bring(clinic):
    reference = clinic.masks("ref", {"Parotid_L": clinic.block((5, 4, 4))})
    model = clinic.masks("model", {"Parotid_L": clinic.block((6, 4, 4)), "Bladder": clinic.block((10, 4, 4))})
    clinic.quality("model", clinic.protocol)
    clinic.score(reference, model, cohort=clinic.text("cohort.csv", "case,absent\nref,Bladder"))
    assert {row["structure"]: row["status"] for row in clinic.rows()}["Bladder"] == "false positive"


@pytest.mark.parametrize(("structures", "expected"), [(["Bowel_Small"], 1), (["Bowel_Small", "Lens_L"], 0.6)])
def test_an_older_quality_file_names_a_built_in_protocol_if_its_structures_fit(clinic, structures, expected):
    truth, drawn = too_long(clinic, "Bowel_Small")
    model = clinic.masks("model", drawn)
    clinic.text("model/quality.json", json.dumps({"protocol": "pelvis", "structures": dict.fromkeys(structures)}))
    result = clinic.score(clinic.masks("ref", truth), model)
    assert dsc(result) == {"Bowel_Small": expected}
    assert any(note.kind == "protocol unknown" for note in result.notes) == (expected < 1)


def test_a_lone_structure_set_is_known_by_the_structures_of_a_built_in_protocol(clinic):
    truth, drawn = too_long(clinic, "Bowel_Small")
    export = clinic.dicom("p", truth)
    others = {spec.name: clinic.block((1, 20, 20)) for spec in load_protocol("pelvis").structures}
    result = clinic.score(export, clinic.rtstruct(export, "alone/RS.dcm", others | drawn))
    assert (result.protocol, dsc(result)) == ("pelvis", {"Bowel_Small": 1})


def test_a_protocol_that_was_not_asked_for_drops_nothing_that_both_sides_have(clinic):
    reference = clinic.masks("ref", clinic.organs() | {"Rectum": clinic.block((10, 4, 4))})
    model = clinic.masks("model", clinic.organs(shift=1) | {"Rectum": clinic.block((10, 4, 6))})
    clinic.quality("model", clinic.protocol)
    assert dsc(clinic.score(reference, model)) == {"Bladder": 0.9, "Parotid_L": 0.9, "Rectum": 0.8}


def test_two_models_protocols_are_joined(clinic):
    truth, drawn = too_long(clinic, "Cord")
    other = Protocol.model_validate({"name": "cord", "structures": [{"name": "Cord", "open_ends": "superior"}]})
    for name, protocol in (("a", clinic.protocol), ("b", other)):
        clinic.masks(name, drawn)
        clinic.quality(name, protocol)
    result = clinic.score(clinic.masks("ref", truth), clinic.root / "a", clinic.root / "b")
    assert (result.protocol, [score.metrics.dsc for score in result.scores]) == ("blocks + cord", [1, 1])


def test_a_damaged_quality_file_is_named(clinic):
    model = clinic.masks("model", clinic.organs(shift=1))
    clinic.text("model/quality.json", '{"protocol": "pel')
    with pytest.raises(InputError, match=r"quality\.json is damaged"):
        clinic.score(clinic.masks("ref", clinic.organs()), model)


def test_training_patients_are_kept_out_of_the_verdict(clinic, cli):
    reference = clinic.cohort("ref", scan=True)
    for number, name in enumerate(clinic.patients):
        clinic.masks(f"model/{name}", clinic.organs(number, shift=3 if number else 1))
        clinic.quality(f"model/{name}", clinic.protocol, trained_on=[digest(reference / "MRN1001")])
    outcome = cli("evaluate", reference, clinic.root / "model", "-o", clinic.root / "out", "--metrics-only")
    assert outcome.out.splitlines()[1].split()[1:4] == ["2", "0", "0.700"]
    assert "1 of 3 cases is kept out of the verdict: a model was trained on the patient" in outcome.out
    assert [(row["excluded"], row["tg132"]) for row in clinic.rows()[:3:2]] == [
        ("training patient", "not counted"),
        ("", "fail"),
    ]


def test_another_scan_of_a_training_patient_is_kept_out_too(clinic):
    for number, folder in enumerate(["first/MRN1", "second/MRN1"]):
        export = clinic.dicom(f"ref/{folder}", clinic.organs(number))
        clinic.rtstruct(export, f"model/{folder}/rtstruct.dcm", clinic.organs(number, shift=1))
        clinic.quality(f"model/{folder}", clinic.protocol, scan=f"scan {number}", trained_on=["scan 0"])
    result = clinic.score(clinic.root / "ref", clinic.root / "model")
    assert (list(result.excluded.values()), result.has_verdict) == (["training patient"] * 2, False)


def test_a_model_given_as_the_protocol_says_what_it_trained_on(clinic):
    reference = clinic.cohort("ref", scan=True)
    model = dataset_json(clinic, "trained", {"case_0001": CaseInfo(scan=digest(reference / "MRN1002"))})
    result = clinic.score(reference, clinic.cohort("model", 1), protocol=model)
    assert (result.protocol, result.excluded) == ("blocks", {"MRN1002": "training patient"})


@pytest.mark.parametrize("scan", ["digest", None])
@pytest.mark.parametrize(("folder", "trained"), [("fold_0/validation", 0), ("fold_all/validation", 1), ("output", 1)])
def test_only_a_folds_own_validation_is_held_out(clinic, folder, trained, scan):
    cases = {"case_0001": CaseInfo(scan=scan), "case_0002": CaseInfo()}
    for place in ("set", "model", f"model/{folder}"):
        dataset_json(clinic, place, cases)
    clinic.labels("set/labelsTr/case_0001.nii.gz", clinic.organs())
    clinic.labels(f"model/{folder}/case_0001.nii.gz", clinic.organs(shift=1))
    assert len(clinic.score(clinic.root / "set/labelsTr", clinic.root / "model" / folder).excluded) == trained


def test_a_model_that_cannot_be_checked_is_pointed_out(clinic, caplog):
    model = clinic.masks("model", clinic.organs(shift=1))
    clinic.quality("model", clinic.protocol, trained_on=["digest"])
    clinic.score(clinic.masks("ref", clinic.organs()), model)
    assert "Only the CTs can tell its training patients" in caplog.text


def test_what_contour_writes_says_that_these_are_its_training_patients(trained, tmp_path):
    export = trained.home / "export"
    contour(export / "toy_0", trained.model, tmp_path / "contours")
    result = evaluate(export / "toy_0", tmp_path / "contours", tmp_path / "out", metrics_only=True)
    assert (result.protocol, result.excluded) == ("toy", {"toy_0": "training patient"})


def test_a_package_of_the_first_release_serves_as_the_protocol(clinic, caplog):
    with ZipFile(Path(__file__).parents[1] / "stored/version-1.zip") as stored:
        package = stored.extract("package.zip", clinic.root)
    truth, drawn = too_long(clinic, "Tube")
    result = clinic.score(clinic.masks("ref", truth), clinic.masks("model", drawn), protocol=package)
    assert dsc(result) == {"Tube": 1}
    assert "It does not record its scans" in caplog.text
