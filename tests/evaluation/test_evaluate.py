import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from math import inf

import pytest

from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation import scoring
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.dataset_info import DatasetInfo


def dsc(result):
    return {(s.case, s.structure): round(s.metrics.dsc, 6) for s in result.scores}


def by_structure(result):
    return {structure: value for (_, structure), value in dsc(result).items()}


def test_the_command_writes_the_fixed_columns(clinic, cli):
    out = clinic.root / "out"
    outcome = cli("evaluate", clinic.cohort("ref"), clinic.cohort("model", 2), "-o", out, "--metrics-only")
    rows = clinic.rows()
    assert outcome.status == 0 and "0.800" in outcome.out
    assert list(rows[0])[:5] == ["case", "structure", "dsc", "hd95_mm", "msd_mm"]
    assert [(row["case"], row["dsc"], row["hd95_mm"]) for row in rows[::2]] == [
        (p, "0.8", "4") for p in clinic.patients
    ]


def test_rtstructs_are_paired_by_reference_whatever_their_folders_are_called(clinic):
    for number, (name, misleading) in enumerate([("a", "b"), ("b", "a")]):
        export = clinic.dicom(f"ref/{name}", clinic.organs(number))
        clinic.rtstruct(export, f"model/{misleading}/RS.dcm", clinic.organs(number, 1 + number))
    result = dsc(clinic.score(clinic.root / "ref", clinic.root / "model"))
    assert (result["a", "Bladder"], result["b", "Bladder"]) == (0.9, 0.8)


def test_another_scans_rtstruct_is_refused_despite_its_name(clinic):
    other = clinic.rtstruct(clinic.dicom("other", clinic.organs(1)), "model/a/RS.dcm", clinic.organs())
    with pytest.raises(InputError, match="belongs to a case"):
        clinic.score(clinic.dicom("a", clinic.organs()), other.parent)


@pytest.mark.parametrize("reference", ["ref", "ref/pt_1"])
def test_cases_are_never_paired_by_order(clinic, reference):
    clinic.masks("ref/pt_1", clinic.organs())
    clinic.masks("model/pt_2", clinic.organs())
    with pytest.raises(InputError, match="belongs to a case"):
        clinic.score(clinic.root / reference, clinic.root / "model")
    assert not (clinic.root / "out").exists()


def test_every_mix_of_formats_gives_the_same_overlap(clinic, monkeypatch):
    export = clinic.dicom("dicom/p", clinic.organs())
    references = [
        export,
        clinic.rtstruct(export, "alone/p/RS.dcm", clinic.organs()),
        clinic.masks("masks/p", clinic.organs(), scan=True),
    ]
    shifted = clinic.organs(shift=2)
    (turned := clinic.root / "turned/p").mkdir(parents=True)
    for name, mask in shifted.items():
        volume = Volume(mask.to_array(), mask.grid).reoriented([(-1, 0, 0), (0, 0, -1), (0, -1, 0)])
        write_volume(volume, turned / f"{name}.nrrd")
    labels = clinic.labels("labels/p.nii.gz", shifted)
    labels.with_name("dataset.json").write_text(json.dumps({"labels": {"background": 0, "bladder": 1, "Parotid_L": 2}}))
    predictions = [clinic.rtstruct(export, "drawn/p/RS.dcm", shifted), turned, labels]
    monkeypatch.delattr(CtSeries, "volume")  # no pixel is needed
    for reference in references:
        for prediction in predictions:
            assert by_structure(clinic.score(reference, prediction)) == {"Bladder": 0.8, "LeftParotid": 0.8}


def test_a_datasets_test_labels_bring_their_protocol(clinic):
    info = DatasetInfo(digest="", protocol=clinic.protocol, codes=((), ("Bladder",), ("Parotid_L",)), cases={})
    clinic.labels("set/labelsTs/case_1.nii.gz", {"Bladder": clinic.organs()["Bladder"]})
    clinic.labels("model/case_1.nii.gz", clinic.organs(shift=1))
    for folder in ("set", "model"):
        (clinic.root / folder / "dataset.json").write_text(json.dumps(info.to_dataset_json()))
    result = clinic.score(clinic.root / "set/labelsTs", clinic.root / "model")
    assert (result.protocol, dsc(result)) == ("blocks", {("case_1", "Bladder"): 0.9})


def test_pseudonyms_lead_back_to_the_cases(clinic):
    clinic.masks("model/case_0001", clinic.organs(2, 1))
    (key := clinic.root / "key.csv").write_text("pseudonym,case\ncase_0001,MRN1003\n")
    result = clinic.score(clinic.cohort("ref"), clinic.root / "model", pseudonyms=key, skip_unpredicted=True)
    assert dsc(result) == {("MRN1003", "Bladder"): 0.9, ("MRN1003", "LeftParotid"): 0.9}


@pytest.mark.parametrize("lost", ["MRN1002", "MRN1002/masks/Bladder.nii.gz"])
def test_losing_a_case_or_an_organ_improves_no_mean(clinic, lost):
    reference, model = clinic.cohort("ref"), clinic.cohort("model", 1)
    shutil.move(model / lost, clinic.root / "lost")
    bladder = clinic.score(reference, model).groups[0]
    assert (bladder.missed, bladder.meets_tg132) == (1, False)
    assert [bladder.summary(metric).mean for metric in ("dsc", "hd95_mm", "msd_mm")] == pytest.approx([0.6, inf, inf])


def test_a_damaged_prediction_is_a_miss_and_the_rest_are_scored(clinic, cli):
    reference, model = clinic.cohort("ref"), clinic.cohort("model", 1)
    (model / "MRN1002/masks/Bladder.nii.gz").write_bytes(b"cut short")
    outcome = cli("evaluate", reference, model, "-o", clinic.root / "out", "--metrics-only")
    rows = clinic.rows()
    assert outcome.status == 1 and "MRN1002" in outcome.err
    assert [row["status"] for row in rows[::2]] == ["scored", "missed", "scored"]


def test_targets_are_not_compared_but_an_empty_prediction_is_a_miss(clinic):
    organs = clinic.organs()
    reference = clinic.masks("ref", organs | {"PTV70": clinic.block((1, 1, 1))})
    model = {
        "Parotid_L": organs["LeftParotid"],
        "Bladder": clinic.block((0, 0, 0), (0, 0, 0)),
        "Rectum": organs["Bladder"],
    }
    result = clinic.score(reference, clinic.masks("model", model))
    assert by_structure(result) == {"Bladder": 0, "LeftParotid": 1}
    assert {note.detail for note in result.notes if "not compared" in note.kind} == {"PTV70", "Rectum"}


def test_a_protocol_decides_what_was_missed(clinic):
    model = clinic.masks("model", {"Bladder": clinic.organs()["Bladder"]})
    result = clinic.score(clinic.masks("ref", clinic.organs()), model, protocol=clinic.protocol)
    assert by_structure(result) == {"Bladder": 1, "Parotid_L": 0}


@pytest.mark.parametrize(("first", "expected"), [(5, 1), (2, 0.8)])
def test_only_the_open_end_is_clipped(clinic, first, expected):
    reference = clinic.masks("ref", {"Parotid_L": clinic.block((5, 4, 4))})
    model = clinic.masks("model", {"Parotid_L": clinic.block((first, 4, 4), (14, 10, 10))})
    assert by_structure(clinic.score(reference, model, protocol=clinic.protocol)) == {"Parotid_L": expected}


def test_rois_of_one_meaning_stand_against_their_namesakes(clinic):
    masks = {"Cord": clinic.block((1, 1, 1)), "SpinalCord": clinic.block((9, 20, 20))}
    reference = clinic.masks("ref", masks)
    assert by_structure(clinic.score(reference, clinic.masks("both", masks))) == {"Cord": 1, "SpinalCord": 1}
    assert by_structure(clinic.score(reference, clinic.masks("one", {"Cord": masks["Cord"]}))) == {"Cord": 1}


def test_a_prediction_in_the_patients_folder_is_not_taken_for_the_reference(clinic):
    export = clinic.dicom("p", clinic.organs())
    with pytest.raises(InputError, match="both the prediction and the reference"):
        clinic.score(export, next(export.glob("RS*")))


def test_copies_of_the_reference_are_pointed_out(clinic, caplog):
    clinic.score(clinic.masks("ref", clinic.organs()), clinic.masks("model", clinic.organs()))
    assert "identical to the reference" in caplog.text


def test_a_cropped_reference_does_not_cut_the_prediction(clinic):
    bladder = clinic.organs()["Bladder"]
    reference = clinic.masks("ref", {"Bladder": Mask(bladder.voxels, clinic.grid.crop(bladder.box))})
    assert by_structure(clinic.score(reference, clinic.masks("model", clinic.organs(shift=-3)))) == {"Bladder": 0.7}


def test_masks_that_lost_their_position_are_refused(clinic):
    lost = replace(clinic.organs()["Bladder"], grid=replace(clinic.grid, origin=(0, 0, 0)))
    with pytest.raises(InputError, match="origin"):
        clinic.score(clinic.masks("ref", clinic.organs(), scan=True), clinic.masks("model", {"Bladder": lost}))


def test_earlier_results_are_replaced_only_on_request_and_wholly(clinic):
    reference = clinic.masks("ref", clinic.organs())
    clinic.score(reference, reference)
    clinic.text("out/mine.txt", "mine")
    with pytest.raises(InputError, match="overwrite=True"):
        clinic.score(reference, reference, overwrite=False)
    clinic.score(reference, clinic.masks("model", clinic.organs(shift=1)))
    assert sorted(file.name for file in (clinic.root / "out").iterdir()) == ["metrics.csv", "mine.txt"]


def test_ratings_inside_the_output_are_never_replaced(clinic):
    (clinic.root / "out").mkdir()
    text = "observer,model,case,structure,rating,format_version\nAB,,ref,Bladder,2,1\n"
    ratings = clinic.text("out/observers.csv", text)
    with pytest.raises(InputError, match="one of the input files"):
        clinic.score(clinic.root / "ref", clinic.root / "model", metrics_only=False, ratings=[ratings])
    assert ratings.read_text() == text


def test_a_second_evaluation_into_one_folder_is_refused(clinic, monkeypatch):
    reference, model = clinic.masks("ref", clinic.organs()), clinic.masks("model", clinic.organs(shift=1))

    def while_another_starts(*arguments):
        monkeypatch.setattr(scoring, "_titles", titles)
        with pytest.raises(InputError, match="Another command is writing"):
            clinic.score(reference, reference)
        return titles(*arguments)

    titles = scoring._titles
    monkeypatch.setattr(scoring, "_titles", while_another_starts)
    clinic.score(reference, model)
    assert clinic.rows()[0]["dsc"] == "0.9"


def test_the_dsc_as_exported_stands_beside_the_clipped_one(clinic):
    reference = clinic.masks("ref", {"Parotid_L": clinic.block((5, 4, 4))})
    model = clinic.masks("model", {"Parotid_L": clinic.block((5, 4, 4), (14, 10, 10))})
    result = clinic.score(reference, model, protocol=clinic.protocol)
    assert result.scores[0].dsc_exported == pytest.approx(2 * 6 / (6 + 14))
    assert (clinic.rows()[0]["dsc"], clinic.rows()[0]["dsc_exported"]) == ("1", "0.6")
    assert str(result).splitlines()[1].split()[3:5] == ["1.000", "0.600"]


def test_the_table_names_the_rois_that_were_really_paired(clinic):
    both = clinic.masks("p", {"Retto": clinic.block((2, 4, 4)), "Anorectum_DL": clinic.block((2, 4, 5))})
    clinic.score(both, both, suffixes=["_DL"], aliases={"Anorectum": "Retto"})
    (row,) = clinic.rows()
    assert [row[key] for key in ("structure", "reference_roi", "prediction_roi")] == ["Retto", "Retto", "Anorectum_DL"]


@pytest.mark.parametrize("table", ["case,absent\nref,Prostate", "case,sex\nref,F"])
def test_a_contour_of_an_absent_organ_is_a_false_positive(clinic, table):
    model = clinic.masks("model", clinic.organs(shift=1) | {"Prostate": clinic.block((10, 4, 4))})
    result = clinic.score(clinic.masks("ref", clinic.organs()), model, cohort=clinic.text("cohort.csv", table))
    row = clinic.rows()[-1]
    assert [row[key] for key in ("structure", "dsc", "status", "tg132")] == ["Prostate", "0", "false positive", "fail"]
    assert "False positives, drawn where the organ is absent: Prostate (1)" in str(result)


def test_an_organ_that_nobody_contoured_is_no_false_positive(clinic):
    model = clinic.masks("model", clinic.organs(shift=1) | {"Prostate": clinic.block((10, 4, 4))})
    assert clinic.score(clinic.masks("ref", clinic.organs()), model).structures == ["Bladder", "LeftParotid"]


def test_the_clinics_tolerances_take_the_place_of_tg132(clinic):
    criteria = clinic.text("clinic.toml", '[[structures]]\nname = "Parotid_L"\ndsc = 0.6\nmda_mm = 4\n')
    reference, model = clinic.masks("ref", clinic.organs()), clinic.masks("model", clinic.organs(shift=3))
    result = clinic.score(reference, model, criteria=criteria)
    assert [group.meets_tolerance for group in result.groups] == [False, True]
    assert [(row["tg132"], row["clinic_tolerance"]) for row in clinic.rows()] == [("fail", "fail"), ("fail", "pass")]


def test_the_summary_names_the_worst_patient(clinic):
    for number, name in enumerate(clinic.patients):
        clinic.masks(f"model/{name}", clinic.organs(number, shift=(1, 4, 2)[number]))
    result = clinic.score(clinic.cohort("ref"), clinic.root / "model")
    assert str(result).endswith("Lowest mean DSC: MRN1002 (0.60), MRN1003 (0.80), MRN1001 (0.90).")
    assert max(len(repr(item)) for item in (result, result.scores[0], result.groups[0], result.by_patient[0])) < 100


def test_names_that_the_console_cannot_show_do_not_stop_the_command(clinic):
    reference = clinic.masks("ref/患者", {"膀胱": clinic.block((2, 4, 4))})
    model = clinic.masks("model/患者", {"膀胱": clinic.block((2, 4, 5))})
    arguments = ["evaluate", reference, model, "-o", clinic.root / "out", "--metrics-only"]
    program = [sys.executable, "-c", "from nnunet_pelvic.cli import main; main()"]
    done = subprocess.run([*program, *arguments], env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert (done.returncode, b"0.900" in done.stdout) == (0, True)
    assert clinic.rows()[0]["structure"] == "膀胱"


def test_an_organ_that_every_prediction_lost_is_a_miss_without_a_protocol_too(clinic):
    organs = clinic.organs()
    reference = clinic.masks("ref", organs | {"Bladder_Wall": organs["Bladder"], "Body": organs["Bladder"]})
    result = clinic.score(reference, clinic.masks("model", {"Parotid_L": organs["LeftParotid"]}))
    assert by_structure(result) == {"Bladder": 0, "LeftParotid": 1}
