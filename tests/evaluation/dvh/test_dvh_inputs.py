"""What ``dvh`` reads, and what it may replace."""

import numpy as np
import pytest
from pydicom import uid

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.dvh import compute_dvh
from nnunet_pelvic.evaluation.dvh_table import dvh_table
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume


def plan_and_dose(export, group=None):
    plan, dose = export.plan_and_dose("A", 50)
    dose.ImagePositionPatient, dose.GridFrameOffsetVector = [-8, -7, 0], [0, 9]
    if group:
        dose.DoseSummationType = "FRACTION"
        groups = [export.dataset(ReferencedFractionGroupNumber=group)]
        dose.ReferencedRTPlanSequence[0].ReferencedFractionGroupSequence = groups
    return plan, dose


@pytest.fixture
def files(export, tmp_path):
    return export.save(tmp_path, export.structure_set(), plan_and_dose(export)[1], ct=False)


@pytest.mark.parametrize("hottest", [20, 2000, 2e6])
def test_a_hot_voxel_does_not_coarsen_the_low_doses(hottest):
    grid = Grid((20, 20, 20), (1, 1, 1))
    gray = 0.3 + 0.01 * np.indices(grid.shape)[0].astype(np.float32)
    gray[18, 10, 10] = hottest
    dvh = compute_dvh(Mask(np.ones(grid.shape, bool), grid), Volume(gray, grid))
    assert dvh["D83"] == pytest.approx(0.3 + 0.01 * (0.17 * 20 - 0.5), abs=0.001)
    assert dvh["V0.4234Gy"] == pytest.approx(100 * (19.5 - 12.34) / 20, abs=0.3)


@pytest.mark.parametrize("given", ["folder with CT", "folder", "files"])
def test_of_a_set_in_two_frames_the_rois_of_the_dose_are_read(export, tmp_path, given):
    drawn = export.structure_set([("Elsewhere", export.squares()), ("Here", export.squares())])
    drawn.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = uid.generate_uid()
    files = export.save(tmp_path, drawn, plan_and_dose(export)[1], ct="CT" in given)
    rows = dvh_table(*(files if given == "files" else [tmp_path] * 2))
    assert {row["structure"]: row["dmean_gy"] for row in rows} == {"Here": 50, "Elsewhere": None}


def test_a_faulty_roi_has_a_row_that_says_why(export, tmp_path):
    odd = export.squares()
    odd[0].ContourGeometricType = "SPLINE"
    drawn = export.structure_set([("Odd", odd), ("Sound", export.squares())])
    sound, faulty = dvh_table(*export.save(tmp_path, drawn, plan_and_dose(export)[1], ct=False))
    assert sound["dmean_gy"] == 50
    assert faulty["volume_cc"] is None and "SPLINE" in faulty["note"]


def test_a_lone_first_fraction_group_is_not_taken_for_the_plan(export, tmp_path):
    with pytest.raises(InputError, match="not their RTPLAN"):
        dvh_table(*export.save(tmp_path, export.structure_set(), plan_and_dose(export, 1)[1], ct=False))


def test_pinnacles_lone_fraction_group_is_read_and_says_so_in_every_row(export, tmp_path):
    dose = plan_and_dose(export, 1)[1]
    dose.ManufacturerModelName = "Pinnacle3"
    (row,) = dvh_table(*export.save(tmp_path, export.structure_set(), dose, ct=False))
    assert row["dmean_gy"] == 50
    assert "fraction group 1" in row["note"]


def test_a_fraction_group_is_not_the_plan_if_another_lies_beside_it(export, tmp_path):
    first, second = (plan_and_dose(export, group)[1] for group in (1, 2))
    second.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID = first.ReferencedRTPlanSequence[0][0x81155].value
    files = export.save(tmp_path, export.structure_set(), first, second, ct=False)
    with pytest.raises(InputError, match="another fraction group"):
        dvh_table(*files[:2])


def test_the_plan_is_found_in_a_folder_of_its_own(export, tmp_path):
    plan, dose = plan_and_dose(export, 1)
    plan.FractionGroupSequence = [export.dataset(FractionGroupNumber=number) for number in (1, 2)]
    parts = {"RS": export.structure_set(), "RD": dose, "RP": plan}
    files = [export.save(tmp_path / name, dataset, ct=False)[0] for name, dataset in parts.items()]
    with pytest.raises(InputError, match="missing, in fraction group 2"):
        dvh_table(*files[:2])


@pytest.mark.parametrize("which", [0, 1])
def test_an_input_is_never_replaced(files, which):
    content = files[which].read_bytes()
    with pytest.raises(InputError, match="input files"):
        dvh_table(*files, files[which], overwrite=True)
    assert files[which].read_bytes() == content


def test_only_its_own_table_is_replaced(files, tmp_path):
    (tmp_path / "notes.csv").write_text("structure,comment\n")
    with pytest.raises(InputError, match="never replaced"):
        dvh_table(*files, tmp_path / "notes.csv", overwrite=True)
    dvh_table(*files, tmp_path / "dvh.csv")
    dvh_table(*files, tmp_path / "dvh.csv", indices=["D1"], overwrite=True)
    assert "d1_gy" in (tmp_path / "dvh.csv").read_text()
