"""What `convert` learns: absent organs, and contours that it doubts."""

import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.absence import lacking
from nnunet_pelvic.cohort.find import find_cases, find_contours
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.dataset_conversion.inspect import inspect
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.structures.loading import load_protocol
from tests.dataset_conversion.conftest import ORGANS, SHAPE
from tests.dataset_conversion.reading import key_of, recorded, regions, unknown

EXAMPLES = Path(__file__).parents[2] / "examples"
SWAPPED = {"Femur left": ORGANS["Femur right"], "Femur right": ORGANS["Femur left"]}
SKIPPING = {"Rectum": np.s_[[1, 2, 3, 5, 6, 7], 9:14, 18:22]}
NOTHING = np.s_[0:0]


@pytest.fixture
def table(tmp_path):
    def write(text):
        (tmp_path / "cohort.csv").write_text(text, encoding="utf-8")
        return tmp_path / "cohort.csv"

    return write


@pytest.fixture
def dicom_patient(export):
    """Write a CT and a structure set with these header values; this program itself draws the ROIs in `ours`."""

    def write(name, seed, drawn, ours=(), **header):
        grid = Grid(SHAPE, (4, 4, 4))
        ct = np.full(SHAPE, -1000, np.int16)
        ct[:, 2:-2, 2:-2] = np.random.default_rng(seed).integers(-50, 80, (12, 20, 36))

        def rois(names):
            boxes = (ORGANS.get(roi, np.s_[1:4, 14:18, 18:22]) for roi in names)
            masks = (Mask(np.ones(ct[box].shape, bool), grid, tuple(part.start for part in box)) for box in boxes)
            return tuple(map(Structure, names, masks))

        folder = write_export(Case(name, Volume(ct, grid), rois(drawn)), export / name)
        (file,) = folder.glob("RS*")
        if ours:
            write_structure_set(folder / "RS.added.dcm", find_cases(folder).cases[0].series, rois(ours), add_to=file)
            file.unlink()
        for path in folder.iterdir():
            dataset = pydicom.dcmread(path)
            dataset.update({k: v for k, v in header.items() if k == "PatientSex" or path.name.startswith("RS")})
            dataset.save_as(path)

    return write


def test_a_woman_has_no_prostate_and_a_man_may_have_one(dicom_patient, export):
    dicom_patient("drawn", 0, ["Bladder", "Prostate"], PatientSex="M")
    dicom_patient("man", 1, ["Bladder"], PatientSex="M")
    dicom_patient("woman", 2, ["Bladder"], PatientSex="F")
    result = convert(export, 1, "male-pelvis")
    assert (recorded(result, "woman")["absent"], unknown(result, "woman")) == (["Prostate"], [])
    assert (recorded(result, "man")["absent"], unknown(result, "man")) == ([], ["Prostate"])


def test_a_union_is_whole_without_a_part_that_was_removed(patient, export, protocol, table):
    patient("a", 0)
    masks = patient("b", 1, {"LargeBowel": None})
    result = convert(export, 1, protocol, cohort=table("case,absent\nb,Large bowel\n"))
    assert (recorded(result, "b")["absent"], unknown(result, "b")) == (["Bowel_Large"], [])
    assert np.array_equal(regions(result, "b")["Bowel"], masks["SmallBowel"])


def test_a_scan_whose_masks_are_all_empty_is_learnt_as_background(patient, export, protocol):
    protocol.write_text('empty_masks = "absent"\n' + protocol.read_text())
    patient("a", 0)
    patient("chest", 1, dict.fromkeys(ORGANS, NOTHING))
    result = convert(export, 1, protocol)
    assert recorded(result, "chest")["absent"] == list(load_protocol(protocol).names)
    assert regions(result, "chest")["background"].all()


@pytest.mark.parametrize("references", ["held_out", "labelsTs"])
def test_a_test_patient_still_lacks_what_was_absent(patient, export, protocol, table, references):
    patient("a", 0)
    patient("b", 1, {"Bladder": None, "Rectum": None})
    result = convert(export, 1, protocol, cohort=table("case,absent,split\nb,Bladder,test\n"))
    (case,) = find_contours(result.folder / references).cases
    assert lacking(case, case.structures(), load_protocol(protocol)) == ("Bladder",)


@pytest.mark.parametrize(
    ("header", "ours", "reason"), [({"ApprovalStatus": "REJECTED"}, (), "rejected"), ({}, ["Bladder"], "unreviewed")]
)
def test_a_patient_with_no_trusted_contour_is_left_out_unless_kept(
    dicom_patient, export, protocol, header, ours, reason
):
    dicom_patient("a", 0, ["Bladder"])
    dicom_patient("b", 1, ["PTV"] if ours else ["Bladder"], ours, **header)
    (sentence,) = convert(export, 1, protocol).left_out
    assert sentence.startswith("b: ")
    assert reason in sentence
    assert len(convert(export, 2, protocol, keep=[reason]).training) == 2


@pytest.mark.parametrize(("status", "expected"), [("UNAPPROVED", ["Rectum"]), ("APPROVED", [])])
def test_our_own_roi_among_a_persons_counts_once_the_set_is_approved(dicom_patient, export, protocol, status, expected):
    dicom_patient("a", 0, ["Bladder", "Rectum"])
    dicom_patient("b", 1, ["Bladder"], ["Rectum"], ApprovalStatus=status)
    assert unknown(convert(export, 1, protocol), "b") == expected


@pytest.mark.parametrize(
    ("fault", "doubted"),
    [
        ({"changes": SWAPPED}, ["Femur_L", "Femur_R"]),
        ({"changes": SWAPPED | {"Femur right": None}}, ["Femur_L", "Femur_R"]),
        ({"changes": {"Femur left": ORGANS["Femur right"]}}, ["Femur_L"]),
        ({"changes": {"Femur left": np.s_[1:11, 3:21, 24:37]}}, ["Femur_L"]),
        ({"changes": {"Bladder": np.s_[2, 4:6, 16:20]}}, ["Bladder"]),
        ({"fat": np.s_[7:11, 4:10, 10:16]}, ["Bowel", "Bowel_Small"]),
    ],
    ids=["swapped", "lone", "one drawn on the other", "huge", "tiny", "bag"],
)
def test_a_doubted_contour_is_in_neither_the_labels_nor_the_loss(cohort, patient, protocol, fault, doubted):
    patient("odd", 9, **fault)
    result = convert(cohort(2), 1, protocol)
    assert unknown(result, "odd") == doubted
    assert not regions(result, "odd")[doubted[-1]].any()
    assert [sentence.split(":")[0] for sentence in result.doubted] == ["odd"]


def test_a_bag_named_bowel_gives_way_to_the_loops(patient, export, protocol):
    masks = patient("a", 0, {"Bowel": np.s_[7:11, 3:14, 8:30]})
    assert np.array_equal(
        regions(convert(export, 1, protocol), "a")["Bowel"], masks["SmallBowel"] | masks["LargeBowel"]
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"Bladder": np.s_[1:10, 3:13, 12:28]},
        {"SmallBowel": np.s_[[1, 2, 9, 10], 4:10, 10:20]},
        {"Femur left": np.s_[0:1, 10:16, 30:35]},
    ],
    ids=["full bladder", "bowel in two pieces", "cut off by the scan"],
)
def test_a_sound_contour_is_not_doubted(cohort, patient, protocol, changes):
    patient("odd", 9, changes)
    assert convert(cohort(2), 1, protocol).doubted == ()


def test_a_short_open_ended_organ_is_no_outlier(patient, export, protocol):
    protocol.write_text('structures = [{name = "SpinalCord", open_ends = ["inferior"]}]')
    for seed, first in enumerate([1, 1, 10]):
        patient(f"p{seed}", seed, dict.fromkeys(ORGANS) | {"Cord": np.s_[first:11, 16:19, 18:21]})
    assert convert(export, 1, protocol).doubted == ()


def test_only_the_skipped_slice_leaves_the_loss_of_an_organ_and_its_union(patient, export, protocol):
    patient("a", 0, {"SmallBowel": np.s_[[7, 8, 10], 4:10, 10:20]})
    case = recorded(convert(export, 1, protocol), "a")
    assert (case["skipped"], case["unknown"]) == ({"Bowel": [9], "Bowel_Small": [9]}, [])


@pytest.mark.parametrize(("bone", "skipped"), [([1, 2, 4, 5], {}), ([1, 2, 3, 4, 5], {"BoneMarrow^LS": [3]})])
def test_a_disc_between_two_vertebrae_is_no_skipped_slice(patient, export, bone, skipped):
    patient("a", 0, {"LSBM": np.s_[[1, 2, 4, 5], 16:20, 18:22]}, metal=np.s_[bone, 16:20, 18:22])
    assert recorded(convert(export, 1, "pelvis"), "a")["skipped"] == skipped


def test_a_ct_that_is_not_in_hu_is_left_out(cohort, patient, protocol):
    patient("stored", 9, offset=1024)
    (sentence,) = convert(cohort(1), 1, protocol).left_out
    assert sentence.startswith("stored: Its CT is not in Hounsfield units")


@pytest.mark.parametrize(
    ("keep", "doubted"),
    [("swapped", []), ("odd", []), ("odd:swapped", []), ("odd:Femur_L", ["Femur_R"]), ("bag", ["Femur_L", "Femur_R"])],
)
def test_the_user_can_overrule_a_doubt(cohort, patient, protocol, keep, doubted):
    patient("odd", 9, SWAPPED)
    assert unknown(convert(cohort(1), 1, protocol, keep=[keep]), "odd") == doubted


def test_a_misspelt_overruling_is_refused(cohort, protocol):
    with pytest.raises(InputError, match="'swaped' is no structure"):
        convert(cohort(1), 1, protocol, keep=["swaped"])


def test_doubted_contours_are_no_references(cohort, patient, protocol):
    patient("odd", 9, SWAPPED | SKIPPING)
    result = convert(cohort(1), 1, protocol, test_cases=["odd"])
    masks = (result.held_out / key_of(result)["odd"]["pseudonym"] / "masks").iterdir()
    assert {mask.name.split(".")[0] for mask in masks} == {"Bladder", "Bowel", "Bowel_Large", "Bowel_Small"}


def test_a_bag_stands_for_the_cavity_and_is_reported(patient, export, caplog):
    masks = patient("a", 0, {"BowelBag": np.s_[7:11, 3:14, 8:30]})
    assert np.array_equal(regions(convert(export, 1, "pelvis"), "a")["Spc_Bowel"], masks["BowelBag"])
    assert "Spc_Bowel is taken from 'BowelBag' in 1 of 1" in caplog.text


def test_the_absurd_real_cords_are_doubted_even_in_a_cohort_of_three(data, tmp_path):
    for name in ("pt_215", "pt_216", "pt_238"):
        shutil.copytree(data / "head-neck-more" / "train" / name, tmp_path / "three" / name)
    doubted = convert(tmp_path / "three", 1, EXAMPLES / "openkbp.toml").doubted
    assert [sentence.split(" is ")[0] for sentence in doubted] == ["pt_215: SpinalCord", "pt_216: SpinalCord"]


def test_the_collapse_of_a_real_femoral_head_is_found(data):
    findings = inspect(data / "pelvis-raystation-a", EXAMPLES / "pelvis-raystation.toml").findings
    assert [finding.message.split()[0] for finding in findings if finding.kind == "collapse"] == ["Femur_R"]
