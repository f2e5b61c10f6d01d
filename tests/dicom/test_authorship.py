"""Notes, approval, and which ROIs this program drew."""

import shutil
import subprocess
from dataclasses import replace

import pytest
from pydicom import dcmread

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError

LONG = "A_structure_with_a_long_name"


@pytest.fixture
def case(export, tmp_path):
    clinic = export.structure_set(ApprovalStatus="APPROVED")
    clinic.StructureSetROISequence[0].ROIGenerationAlgorithm = "AUTOMATIC"
    export.save(tmp_path / "in", clinic)
    return find_cases(tmp_path / "in").cases[0]


def write(case, file, *names, note="", **options):
    (drawn,) = case.structures()
    write_structure_set(file, case.series, [replace(drawn, name=name, note=note) for name in names], **options)
    return file


def unmark(file):
    """Version 0.1 wrote the same, but for this attribute and the label of a copy."""
    dataset = dcmread(file)
    dataset.StructureSetLabel = "nnunet-pelvic"
    for roi in dataset.StructureSetROISequence:
        roi.pop("ROIGenerationDescription", None)
    dataset.save_as(file)


def ours(file):
    return [structure.original_name or structure.name for structure in read_structures(file) if structure.ours]


@pytest.mark.parametrize("name", ["Bowel", LONG])
def test_a_note_is_read_back_apart_from_the_name(case, tmp_path, name):
    (found,) = read_structures(write(case, tmp_path / "rs", name, note="Cut at z = 6 mm.\nCheck it."))
    assert found.note == "Cut at z = 6 mm.\nCheck it."
    assert (found.original_name or found.name) == name


def test_any_note_is_a_valid_roi_description(case, tmp_path):
    file = write(case, tmp_path / "rs", LONG, note="2 cm\tcafé \\ 膀 " * 200)
    description = dcmread(file).StructureSetROISequence[0].ROIDescription
    assert description.startswith(f"{LONG}\r\n2 cm_cafe _ ? ")
    assert len(description) <= 1024
    if shutil.which("dciodvfy"):
        assert "ROI Description" not in subprocess.run(["dciodvfy", file], capture_output=True, text=True).stderr


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("add", [True, False])
def test_our_rois_are_told_from_the_clinics(case, tmp_path, add, marked):
    file = write(case, tmp_path / "rs", "Rectum", "Bladder", add_to=case.structure_set_file() if add else None)
    if not marked:
        unmark(file)
    assert ours(file) == ["Rectum", "Bladder"]
    assert ours(case.structure_set_file()) == []


@pytest.mark.parametrize("marked", [True, False])
def test_a_phantoms_true_structures_are_not_ours(case, tmp_path, marked):
    truth = write(case, tmp_path / "truth", "PTV", "Bladder", label="SYNTHETIC")
    file = write(case, tmp_path / "rs", "Bladder", "Rectum", add_to=truth)
    if not marked:
        unmark(file)
    assert ours(truth) == []
    assert ours(file) == ["Bladder", "Rectum"]


def test_unmarked_rois_stay_ours_in_a_copy(case, tmp_path):
    unmark(first := write(case, tmp_path / "first", LONG, add_to=case.structure_set_file()))
    assert ours(write(case, tmp_path / "second", "Rectum", add_to=first)) == [LONG, "Rectum"]


@pytest.mark.parametrize(("stated", "sex"), [("F", "female"), ("M", "male"), ("O", None)])
def test_a_case_tells_its_sex_and_approval(new_export, tmp_path, stated, sex):
    export = new_export(PatientSex=stated)
    export.save(tmp_path, export.structure_set(ApprovalStatus="REJECTED"))
    (case,) = find_cases(tmp_path).cases
    assert case.sex == sex
    assert case.approval() == "REJECTED"


def test_our_structure_set_is_not_replaced_once_it_is_approved(case, tmp_path):
    file = write(case, write(case, tmp_path / "rs", "Old"), "New", overwrite=True)
    dataset = dcmread(file)
    dataset.ApprovalStatus = "APPROVED"
    dataset.save_as(file)
    with pytest.raises(InputError, match="never replaced"):
        write(case, file, "Newer", overwrite=True)
    assert ours(file) == ["New"]
