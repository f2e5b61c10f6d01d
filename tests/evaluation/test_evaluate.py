import csv
import json
import shutil
from dataclasses import replace
from math import inf

import numpy as np
import pytest

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol

PROTOCOL = Protocol.model_validate(
    {"name": "blocks", "structures": [{"name": "Bladder"}, {"name": "Parotid_L", "open_ends": ["superior"]}]}
)


def score(clinic, reference, *predictions, **options):
    return evaluate(reference, predictions, clinic.root / "out", metrics_only=True, overwrite=True, **options)


def dsc(result):
    return {(s.case, s.structure): round(s.metrics.dsc, 6) for s in result.scores}


def by_structure(result):
    return {structure: value for (_, structure), value in dsc(result).items()}


def rtstruct(export, path, masks):
    write_structure_set(path, find_cases(export).cases[0].series, [Structure(*item) for item in masks.items()])
    return path


def label_file(path, masks):
    path.parent.mkdir(parents=True, exist_ok=True)
    labels = sum(mask.to_array() * np.uint8(value) for value, mask in enumerate(masks.values(), 1))
    write_volume(Volume(labels, masks["Bladder"].grid), path)


def test_the_command_writes_the_fixed_columns(clinic, cli):
    out = clinic.root / "out"
    outcome = cli("evaluate", clinic.cohort("ref"), clinic.cohort("model", 2), "-o", out, "--metrics-only")
    rows = list(csv.DictReader((out / "metrics.csv").read_text().splitlines()))
    assert outcome.status == 0 and "0.800" in outcome.out
    assert list(rows[0])[:5] == ["case", "structure", "dsc", "hd95_mm", "msd_mm"]
    assert [(row["case"], row["dsc"], row["hd95_mm"]) for row in rows[::2]] == [
        (p, "0.8", "4") for p in clinic.patients
    ]


def test_rtstructs_are_paired_by_reference_whatever_their_folders_are_called(clinic):
    for number, (name, misleading) in enumerate([("a", "b"), ("b", "a")]):
        export = clinic.dicom(f"ref/{name}", clinic.organs(number))
        rtstruct(export, clinic.root / f"model/{misleading}/RS.dcm", clinic.organs(number, 1 + number))
    result = dsc(score(clinic, clinic.root / "ref", clinic.root / "model"))
    assert (result["a", "Bladder"], result["b", "Bladder"]) == (0.9, 0.8)


def test_another_scans_rtstruct_is_refused_despite_its_name(clinic):
    other = rtstruct(clinic.dicom("other", clinic.organs(1)), clinic.root / "model/a/RS.dcm", clinic.organs())
    with pytest.raises(InputError, match="belongs to a case"):
        score(clinic, clinic.dicom("a", clinic.organs()), other.parent)


@pytest.mark.parametrize("reference", ["ref", "ref/pt_1"])
def test_cases_are_never_paired_by_order(clinic, reference):
    clinic.masks("ref/pt_1", clinic.organs())
    clinic.masks("model/pt_2", clinic.organs())
    with pytest.raises(InputError, match="belongs to a case"):
        score(clinic, clinic.root / reference, clinic.root / "model")
    assert not (clinic.root / "out").exists()


def test_every_mix_of_formats_gives_the_same_overlap(clinic, monkeypatch):
    export = clinic.dicom("dicom/p", clinic.organs())
    references = [
        export,
        rtstruct(export, clinic.root / "alone/p/RS.dcm", clinic.organs()),
        clinic.masks("masks/p", clinic.organs(), scan=True),
    ]
    shifted = clinic.organs(shift=2)
    (turned := clinic.root / "turned/p").mkdir(parents=True)
    for name, mask in shifted.items():
        volume = Volume(mask.to_array(), mask.grid).reoriented([(-1, 0, 0), (0, 0, -1), (0, -1, 0)])
        write_volume(volume, turned / f"{name}.nrrd")
    label_file(labels := clinic.root / "labels/p.nii.gz", shifted)
    labels.with_name("dataset.json").write_text(json.dumps({"labels": {"background": 0, "bladder": 1, "Parotid_L": 2}}))
    predictions = [rtstruct(export, clinic.root / "drawn/p/RS.dcm", shifted), turned, labels]
    monkeypatch.delattr(CtSeries, "volume")  # no pixel is needed
    for reference in references:
        for prediction in predictions:
            assert by_structure(score(clinic, reference, prediction)) == {"Bladder": 0.8, "LeftParotid": 0.8}


def test_a_datasets_test_labels_bring_their_protocol(clinic):
    info = DatasetInfo(digest="", protocol=PROTOCOL, codes=((), ("Bladder",), ("Parotid_L",)), cases={})
    label_file(clinic.root / "set/labelsTs/case_1.nii.gz", {"Bladder": clinic.organs()["Bladder"]})
    label_file(clinic.root / "model/case_1.nii.gz", clinic.organs(shift=1))
    for folder in ("set", "model"):
        (clinic.root / folder / "dataset.json").write_text(json.dumps(info.to_dataset_json()))
    result = score(clinic, clinic.root / "set/labelsTs", clinic.root / "model")
    assert (result.protocol, dsc(result)) == ("blocks", {("case_1", "Bladder"): 0.9})


def test_pseudonyms_lead_back_to_the_cases(clinic):
    clinic.masks("model/case_0001", clinic.organs(2, 1))
    (key := clinic.root / "key.csv").write_text("pseudonym,case\ncase_0001,MRN1003\n")
    result = score(clinic, clinic.cohort("ref"), clinic.root / "model", pseudonyms=key, skip_unpredicted=True)
    assert dsc(result) == {("MRN1003", "Bladder"): 0.9, ("MRN1003", "LeftParotid"): 0.9}


@pytest.mark.parametrize("lost", ["MRN1002", "MRN1002/masks/Bladder.nii.gz"])
def test_losing_a_case_or_an_organ_improves_no_mean(clinic, lost):
    reference, model = clinic.cohort("ref"), clinic.cohort("model", 1)
    shutil.move(model / lost, clinic.root / "lost")
    bladder = score(clinic, reference, model).groups[0]
    assert (bladder.missed, bladder.meets_tg132) == (1, False)
    assert [bladder.summary(metric).mean for metric in ("dsc", "hd95_mm", "msd_mm")] == pytest.approx([0.6, inf, inf])


def test_a_damaged_prediction_is_a_miss_and_the_rest_are_scored(clinic, cli):
    reference, model = clinic.cohort("ref"), clinic.cohort("model", 1)
    (model / "MRN1002/masks/Bladder.nii.gz").write_bytes(b"cut short")
    outcome = cli("evaluate", reference, model, "-o", clinic.root / "out", "--metrics-only")
    rows = list(csv.DictReader((clinic.root / "out/metrics.csv").read_text().splitlines()))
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
    result = score(clinic, reference, clinic.masks("model", model))
    assert by_structure(result) == {"Bladder": 0, "LeftParotid": 1}
    assert {note.detail for note in result.notes if "not compared" in note.kind} == {"PTV70", "Rectum"}


def test_a_protocol_decides_what_was_missed(clinic):
    model = clinic.masks("model", {"Bladder": clinic.organs()["Bladder"]})
    result = score(clinic, clinic.masks("ref", clinic.organs()), model, protocol=PROTOCOL)
    assert by_structure(result) == {"Bladder": 1, "Parotid_L": 0}


@pytest.mark.parametrize(("first", "expected"), [(5, 1), (2, 0.8)])
def test_only_the_open_end_is_clipped(clinic, first, expected):
    reference = clinic.masks("ref", {"Parotid_L": clinic.block((5, 4, 4))})
    model = clinic.masks("model", {"Parotid_L": clinic.block((first, 4, 4), (14, 10, 10))})
    assert by_structure(score(clinic, reference, model, protocol=PROTOCOL)) == {"Parotid_L": expected}


def test_rois_of_one_meaning_stand_against_their_namesakes(clinic):
    masks = {"Cord": clinic.block((1, 1, 1)), "SpinalCord": clinic.block((9, 20, 20))}
    reference = clinic.masks("ref", masks)
    assert by_structure(score(clinic, reference, clinic.masks("both", masks))) == {"Cord": 1, "SpinalCord": 1}
    assert by_structure(score(clinic, reference, clinic.masks("one", {"Cord": masks["Cord"]}))) == {"Cord": 1}


def test_a_prediction_in_the_patients_folder_is_not_taken_for_the_reference(clinic):
    export = clinic.dicom("p", clinic.organs())
    with pytest.raises(InputError, match="both the prediction and the reference"):
        score(clinic, export, next(export.glob("RS*")))


def test_copies_of_the_reference_are_pointed_out(clinic, caplog):
    score(clinic, clinic.masks("ref", clinic.organs()), clinic.masks("model", clinic.organs()))
    assert "identical to the reference" in caplog.text


def test_a_cropped_reference_does_not_cut_the_prediction(clinic):
    bladder = clinic.organs()["Bladder"]
    reference = clinic.masks("ref", {"Bladder": Mask(bladder.voxels, clinic.grid.crop(bladder.box))})
    assert by_structure(score(clinic, reference, clinic.masks("model", clinic.organs(shift=-3)))) == {"Bladder": 0.7}


def test_masks_that_lost_their_position_are_refused(clinic):
    lost = replace(clinic.organs()["Bladder"], grid=replace(clinic.grid, origin=(0, 0, 0)))
    with pytest.raises(InputError, match="origin"):
        score(clinic, clinic.masks("ref", clinic.organs(), scan=True), clinic.masks("model", {"Bladder": lost}))


def test_earlier_results_are_replaced_only_on_request_and_wholly(clinic):
    reference = clinic.masks("ref", clinic.organs())
    (out := clinic.root / "out").mkdir()
    for name in ("report.html", "mine.txt"):
        (out / name).write_text("earlier")
    with pytest.raises(InputError, match="--overwrite"):
        evaluate(reference, reference, out, metrics_only=True)
    score(clinic, reference, clinic.masks("model", clinic.organs(shift=1)))
    assert sorted(file.name for file in out.iterdir()) == ["metrics.csv", "mine.txt"]


def test_an_organ_that_every_prediction_lost_is_a_miss_without_a_protocol_too(clinic):
    organs = clinic.organs()
    reference = clinic.masks("ref", organs | {"Bladder_Wall": organs["Bladder"], "Body": organs["Bladder"]})
    result = score(clinic, reference, clinic.masks("model", {"Parotid_L": organs["LeftParotid"]}))
    assert by_structure(result) == {"Bladder": 0, "LeftParotid": 1}
