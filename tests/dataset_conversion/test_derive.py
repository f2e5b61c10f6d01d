import shutil

import numpy as np
import pytest
import tomli_w
from pydicom import dcmread

from benchmarks.analytic import draw_sphere, largest_error, swept_sphere
from nnunet_pelvic import derive, find_cases, rtstruct
from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.contours import Contours
from tests.written_dicom import ORIENTATIONS

PRV = {"name": "Cord_PRV", "from": ["Cord"], "margin_mm": 4}
LESS = {"name": "Cord-PTV", "from": ["Cord_PRV"], "minus": ["PTV"]}


@pytest.fixture(scope="module")
def ct(make_ct):
    return make_ct(shape=(14, 30, 30), spacing=(2, 2), origin=(-29, -29, -18))


@pytest.fixture
def template(tmp_path):
    def save(*entries, **top):
        (tmp_path / "t.toml").write_text(tomli_w.dumps({"format_version": 1, **top, "structures": entries}))
        return tmp_path / "t.toml"

    return save


def patient(folder, ct, **balls):
    """The clinic's set: for each name a centre and a radius, or None for an empty ROI."""
    shutil.copytree(ct.files[0].parent, folder)
    rois = [Structure(name, draw_sphere(*at, ct.grid) if at else Contours(())) for name, at in balls.items()]
    write_structure_set(folder / "RS.dcm", ct, rois, label="SYNTHETIC")
    return folder


def by_name(file):
    return {structure.name: structure for structure in read_structures(file)}


def width(structure):
    return pytest.approx(np.ptp(np.concatenate(structure.shape.polygons)[:, 0]), abs=0.3)


def back_from_the_planner(folder, file, scaled=None):
    """The derived set becomes the patient's, with one ROI drawn half as wide."""
    dataset = dcmread(file)
    numbers = {roi.ROIName: roi.ROINumber for roi in dataset.StructureSetROISequence}
    for drawn in dataset.ROIContourSequence:
        for contour in drawn.ContourSequence if drawn.ReferencedROINumber == numbers.get(scaled) else ():
            points = np.reshape(np.array(contour.ContourData, float), (-1, 3)) * (0.5, 0.5, 1)
            contour.ContourData = [f"{value:.4f}" for value in points.ravel()]
    dataset.save_as(folder / "RS.dcm")
    return folder


@pytest.mark.parametrize("position", ORIENTATIONS)
def test_six_margins_go_to_the_patients_sides_in_every_position(make_ct, template, tmp_path, position):
    along_row, along_column = np.reshape(ORIENTATIONS[position], (2, 3))
    origin = -29 * (along_row + along_column) - 21 * np.cross(along_row, along_column)
    ct = make_ct(position, (14, 30, 30), (2, 2), [0, 3, 6, 9, 12, 14, 16, 18, 23, 26, 29, 32, 35, 41], origin)
    sides = {"right": 1, "left": 6, "anterior": 7, "posterior": 2, "inferior": 3, "superior": 5}
    folder = patient(tmp_path / "p", ct, CTV=((1, -2, 0.4), 11))
    derive(folder, template({"name": "PTV", "from": "CTV", "margin_mm": sides}), tmp_path / "out.dcm")
    truth = swept_sphere((1, -2, 0.4), 11, np.reshape([*sides.values()], (3, 2)))
    assert largest_error(by_name(tmp_path / "out.dcm")["PTV"].shape, truth, ct.grid) < 0.5


@pytest.mark.usefixtures("second_reader")
def test_the_copy_keeps_the_set_and_says_how_each_structure_was_made(ct, template, tmp_path, cli, dicom_errors):
    folder = patient(tmp_path / "p", ct, Cord=((0, 0, 0), 9), PTV=None)
    wall = {"name": "Wall", "from": "Cord", "wall_mm": 0.7}
    outcome = cli(
        "derive", folder, "-t", template(PRV, LESS, wall, label="New"), "-o", tmp_path / "out.dcm", "--verify"
    )
    found = by_name(tmp_path / "out.dcm")
    assert list(found) == ["Cord", "PTV", "Cord_PRV", "Cord-PTV", "Wall"]
    assert [structure.ours for structure in found.values()] == [False, False, True, False, True]
    assert found["Cord_PRV"].recipe.startswith("Cord; margin 4 mm; ")
    assert found["Cord-PTV"].note == "Check: Cord-PTV is left empty: PTV is not drawn yet."
    assert "Cord-PTV is left empty: PTV is not drawn yet." in outcome.err
    assert dcmread(tmp_path / "out.dcm").StructureSetLabel == "SYNTHETIC"
    assert dicom_errors(tmp_path / "out.dcm") == []


def test_a_corrected_organ_brings_what_was_derived_from_it_up_to_date(ct, template, tmp_path):
    folder = patient(tmp_path / "p", ct, Cord=((0, 0, 0), 10))
    derive(folder, template(PRV), tmp_path / "first.dcm")
    derive(back_from_the_planner(folder, tmp_path / "first.dcm", "Cord"), template(PRV), tmp_path / "second.dcm")
    found = by_name(tmp_path / "second.dcm")
    assert list(found) == ["Cord", "Cord_PRV"]
    assert width(found["Cord_PRV"]) == 10 + 8


def test_a_derived_structure_that_was_edited_is_kept_and_used(ct, template, tmp_path, caplog):
    folder = patient(tmp_path / "p", ct, Cord=((0, 0, 0), 10), PTV=((0, 20, 0), 4))
    derive(folder, template(PRV, LESS), tmp_path / "first.dcm")
    derive(back_from_the_planner(folder, tmp_path / "first.dcm", "Cord_PRV"), template(PRV, LESS), tmp_path / "2.dcm")
    found = by_name(tmp_path / "2.dcm")
    assert [width(found[name]) for name in ("Cord_PRV", "Cord-PTV", "Cord_PRV_2")] == [14, 14, 28]
    assert "Cord_PRV was edited" in caplog.text


def test_the_clinics_own_roi_of_that_name_is_never_touched(ct, template, tmp_path):
    folder = patient(tmp_path / "p", ct, Cord=((0, 0, 0), 10), Cord_PRV=((0, 0, 0), 11))
    derive(folder, template(PRV), tmp_path / "first.dcm")
    derive(back_from_the_planner(folder, tmp_path / "first.dcm"), template(PRV), tmp_path / "second.dcm")
    assert {name: width(s) for name, s in by_name(tmp_path / "second.dcm").items()} == {
        "Cord": 20,
        "Cord_PRV": 22,
        "Cord_PRV_2": 28,
    }


def test_what_was_left_empty_is_filled_once_the_target_is_drawn(ct, template, tmp_path):
    folder = patient(tmp_path / "p", ct, Cord=((0, 0, 0), 10), PTV=None)
    derive(folder, template(PRV, LESS), tmp_path / "first.dcm")
    target = Structure("PTV", draw_sphere((0, 0, 0), 6, ct.grid), clinical=True)
    write_structure_set(tmp_path / "drawn.dcm", ct, [target], add_to=tmp_path / "first.dcm")
    derive(back_from_the_planner(folder, tmp_path / "drawn.dcm"), template(PRV, LESS), tmp_path / "second.dcm")
    found = by_name(tmp_path / "second.dcm")
    assert list(found) == ["Cord", "PTV", "Cord_PRV", "Cord-PTV"]
    assert [len(found["Cord-PTV"].shape.polygons), found["Cord-PTV"].note] == [9 + 3, ""]


@pytest.mark.parametrize("ctv", [((0, 0, 0), 3), None])
def test_the_oncologists_target_is_what_later_entries_go_by(ct, template, tmp_path, ctv):
    folder = patient(tmp_path / "p", ct, Cord=((0, 0, 0), 15), CTV=ctv, PTV=((0, 0, 0), 10))
    entries = {"name": "PTV", "from": "CTV", "margin_mm": 2}, {"name": "Both", "from": "Cord", "within": "PTV*"}
    derive(folder, template(*entries), tmp_path / "out.dcm")
    assert width(by_name(tmp_path / "out.dcm")["Both"]) == 20


def test_the_copy_of_a_rejected_set_stays_rejected_and_flags_what_is_derived(ct, template, tmp_path, dicom_errors):
    folder = patient(tmp_path / "p", ct, Cord=((0, 0, 0), 10))
    dataset = dcmread(folder / "RS.dcm")
    dataset.update({"ApprovalStatus": "REJECTED", "ReviewDate": "20200101", "ReviewTime": "10", "ReviewerName": "A^B"})
    dataset.save_as(folder / "RS.dcm")
    derive(folder, template(PRV), tmp_path / "out.dcm")
    assert dcmread(tmp_path / "out.dcm").ApprovalStatus == "REJECTED"
    assert by_name(tmp_path / "out.dcm")["Cord_PRV"].note == "Check: The patient's structure set was rejected."
    assert dicom_errors(tmp_path / "out.dcm") == []


@pytest.fixture
def masks(ct, tmp_path):
    cord = Structure("SpinalCord", draw_sphere((0, 0, 0), 9, ct.grid).on(ct.grid))
    write_mask_folder(Case("p", ct.volume(), (cord,)), tmp_path / "masks")
    return tmp_path / "masks"


def test_a_delivered_set_is_derived_again_under_its_new_names(ct, template, masks, tmp_path):
    renamed = {"name": "Myelon_AI", "from": "SpinalCord"}
    wider = {"name": "SpinalCord", "margin_mm": 2}
    file = template(renamed, wider, {"name": "PTV", "from": "Myelon_AI", "margin_mm": 3}, label="Ours")
    folder = shutil.copytree(ct.files[0].parent, tmp_path / "p")
    assert rtstruct(folder, masks, folder / "RS.dcm", template=file) == ["Myelon_AI", "SpinalCord", "PTV"]
    assert dcmread(folder / "RS.dcm").StructureSetLabel == "Ours"
    assert derive(folder, file, tmp_path / "again.dcm") == ["PTV"]
    first, second = by_name(folder / "RS.dcm"), by_name(tmp_path / "again.dcm")
    assert [width(s) for s in second.values()] == [width(s).expected for s in first.values()]


def test_a_mask_folder_gives_a_mask_folder(ct, template, masks, tmp_path):
    derive(masks, template(PRV), tmp_path / "out")
    _, grown = sorted(find_cases(tmp_path / "out").cases[0].structures(), key=lambda structure: structure.ours)
    assert grown.shape.volume_cc == pytest.approx(4 / 3 * np.pi * 1.3**3, rel=0.08)


@pytest.mark.parametrize(
    ("source", "cause"), [("Cordd", "PRV needs 'Cordd'.*Did you mean Cord"), ("Liver", "nothing to add.*is missing")]
)
def test_a_template_that_does_not_fit_writes_nothing(ct, template, tmp_path, source, cause):
    with pytest.raises(InputError, match=cause):
        derive(patient(tmp_path / "p", ct, Cord=((0, 0, 0), 9)), template(PRV | {"from": source}), tmp_path / "out.dcm")
    assert not (tmp_path / "out.dcm").exists()


def test_the_patients_own_set_is_never_the_output(ct, template, tmp_path):
    folder = patient(tmp_path / "p", ct, Cord=((0, 0, 0), 9))
    with pytest.raises(InputError, match="one of the input files"):
        derive(folder, template(PRV), folder / "RS.dcm", overwrite=True)
