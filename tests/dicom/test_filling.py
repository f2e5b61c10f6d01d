"""Adding to a planning system's set, and the forms of holes."""

from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.sources import empty_rois_for


@pytest.fixture
def case(export, tmp_path):
    point = [export.contour([(0, 0, 3)], "POINT")]
    rois = [("BrainStem", []), ("Cord", export.squares()), ("Lt Parotid", []), ("Iso", point), ("PTV", [])]
    kind = export.dataset(ObservationNumber=6, ReferencedROINumber=1, RTROIInterpretedType="AVOIDANCE")
    export.save(tmp_path / "in", export.structure_set(rois, StructureSetLabel="CT_1", RTROIObservationsSequence=[kind]))
    return find_cases(tmp_path / "in").cases[0]


def ring(case, name):
    voxels = np.zeros(case.grid().shape, bool)
    voxels[1, 1:6, 1:6] = voxels[2, 1, 1] = True
    voxels[1, 3, 3] = False
    return Structure(name, Mask.from_array(voxels, case.grid()), (9, 9, 9), model="toy, 2027-01-02, 0123abcd, int8")


def add(case, file, *structures, **options):
    write_structure_set(file, case.series, structures, add_to=case.structure_set_file(), **options)
    return {structure.name: structure for structure in read_structures(file)}


def test_an_empty_roi_is_filled_and_keeps_its_name_number_colour_and_type(case, tmp_path):
    found = add(case, tmp_path / "rs", ring(case, "Brainstem"))
    filled = found["BrainStem"]
    assert list(found) == ["BrainStem", "Cord", "Lt Parotid", "PTV"]
    assert filled.shape.on(case.grid()).voxels.sum() == 25
    assert [filled.color, filled.kind, filled.ours, filled.original_name] == [(1, 2, 3), "AVOIDANCE", True, "Brainstem"]
    assert dcmread(tmp_path / "rs").StructureSetROISequence[0].ROINumber == 1


def test_the_copy_keeps_its_label_and_can_be_replaced(case, tmp_path):
    add(case, tmp_path / "rs", Structure("GTV", Contours(()), clinical=True))
    add(case, tmp_path / "rs", ring(case, "Brainstem"), overwrite=True)
    assert dcmread(tmp_path / "rs").StructureSetLabel == "CT_1"


def test_a_drawn_roi_or_a_point_never_gives_way(case, tmp_path):
    found = add(case, tmp_path / "rs", ring(case, "Cord"), ring(case, "Iso"), into={"Cord": "Cord"})
    assert [name for name, structure in found.items() if structure.ours] == ["Cord_2", "Iso_2"]
    assert found["Cord"].shape.on(case.grid()).voxels.sum() == 24


@pytest.mark.usefixtures("second_reader")
def test_an_empty_roi_is_found_under_another_spelling(case, tmp_path):
    new = ring(case, "Parotid_R"), ring(case, "Parotid_L"), ring(case, "Brainstem")
    found = add(case, tmp_path / "rs", *new, into=empty_rois_for(new, case.structures()), verify=True)
    assert [name for name, structure in found.items() if structure.ours] == ["BrainStem", "Lt Parotid", "Parotid_R"]
    observations = [item.ObservationNumber for item in dcmread(tmp_path / "rs").RTROIObservationsSequence]
    assert len(set(observations)) == len(observations)


def test_an_roi_for_the_clinic_to_draw_is_not_marked_as_ours(case, tmp_path):
    blank = Structure("GTV", Contours(()), clinical=True)
    write_structure_set(tmp_path / "rs", case.series, [blank, ring(case, "Cord")])
    assert [structure.ours for structure in read_structures(tmp_path / "rs")] == [False, True]


def test_the_set_and_each_roi_name_the_model_however_long_the_note(case, tmp_path):
    structure = replace(ring(case, "A" * 64), note="word " * 400, recipe="Bowel + " * 99 + "; 1.25 cc")
    write_structure_set(tmp_path / "rs", case.series, [structure])
    (found,) = read_structures(tmp_path / "rs")
    assert [found.model, found.recipe[-9:]] == [structure.model, "; 1.25 cc"]
    assert len(dcmread(tmp_path / "rs").StructureSetROISequence[0].ROIDescription) <= 1024
    assert f"Drawn by {structure.model}" in dcmread(tmp_path / "rs").StructureSetDescription


def test_every_contour_of_an_roi_with_a_hole_is_xor_and_no_other(case, tmp_path):
    holed = ring(case, "Wall")
    write_structure_set(tmp_path / "rs", case.series, [holed, case.structures()[1]], xor=True)
    drawn = dcmread(tmp_path / "rs").ROIContourSequence
    kinds = [{contour.ContourGeometricType for contour in roi.ContourSequence} for roi in drawn]
    assert kinds == [{"CLOSEDPLANAR_XOR"}, {"CLOSED_PLANAR"}]
    assert np.array_equal(read_structures(tmp_path / "rs")[0].shape.on(case.grid()).voxels, holed.shape.voxels)
