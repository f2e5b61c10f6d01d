import csv
import shutil

import numpy as np
import pytest
from pytest import approx

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.dvh_table import dvh_table
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import Mask, Volume

GRID = Grid((20, 20, 20), (2, 2, 2))
RAMP = np.broadcast_to(np.arange(20, dtype=np.float32) * 3, GRID.shape).copy()
FIXED = ["structure", "volume_cc", "dmean_gy", "d95_gy", "d5_gy", *(f"v{gray}gy_pct" for gray in range(10, 60, 10))]
PROTOCOL = """name = "two"
structures = [{name = "A", aliases = ["%s"]}, {name = "B", aliases = ["%s"]}, {name = "Both", union_of = ["A", "B"]}]
"""


@pytest.fixture
def patient(tmp_path):
    def cube(name, column):
        return Structure(name, Mask(np.ones((5, 5, 5), bool), GRID, (5, 5, column)))

    nothing = Structure("Unused", Mask.from_array(np.zeros(GRID.shape), GRID))
    structures = cube("=first", 2), cube("second", 12), nothing
    write_mask_folder(Case("p", Volume(RAMP - 100, GRID), structures, Volume(RAMP, GRID)), tmp_path / "p")
    return tmp_path / "p"


def by_name(rows):
    return {row["structure"]: row for row in rows}


def test_the_command_writes_the_fixed_columns_and_named_indices(cli, patient, tmp_path):
    outcome = cli("dvh", patient, patient / "dose.nii.gz", "-o", tmp_path / "d.csv", "--index", "D0.5cc, V12Gy_cc")
    rows = by_name(csv.DictReader((tmp_path / "d.csv").read_text().splitlines()))
    assert (outcome.status, set(rows)) == (0, {"'=first", "second"})
    assert "Unused" in outcome.err
    assert list(rows["second"])[:10] == FIXED
    values = [float(rows["'=first"][column]) for column in ("volume_cc", "dmean_gy", "d0.5cc_gy", "v12gy_cc")]
    assert values == approx([1, 12, 12, 0.5], abs=0.01)


def test_earlier_output_is_kept(cli, patient, tmp_path):
    (tmp_path / "d.csv").write_text("mine")
    assert cli("dvh", patient, patient, "-o", tmp_path / "d.csv").status == 1
    assert (tmp_path / "d.csv").read_text() == "mine"


def test_a_protocol_renames_and_builds_unions(patient, tmp_path):
    (tmp_path / "p.toml").write_text(PROTOCOL % ("=first", "second"))
    rows = dvh_table(patient, patient, protocol=tmp_path / "p.toml")
    assert [(row["structure"], row["roi"]) for row in rows] == [("A", "=first"), ("B", "second"), ("Both", "")]
    assert (rows[2]["volume_cc"], rows[2]["dmean_gy"]) == approx((2, 27), abs=0.01)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (RAMP * 100, "cGy"),
        (RAMP / 0.54, "relative"),
        (RAMP / 54, "relative"),
        (RAMP - 1000, "not a dose"),
        (RAMP > 9, "not a dose"),
        (RAMP * 0, "not a dose"),
    ],
)
def test_an_image_that_cannot_be_gray_is_refused(patient, values, message):
    write_volume(Volume(values, GRID), patient / "other.nrrd")
    with pytest.raises(InputError, match=message):
        dvh_table(patient, patient / "other.nrrd")


def test_a_stated_unit_is_converted(patient):
    write_volume(Volume(RAMP * 100, GRID), patient / "other.nrrd")
    rows = by_name(dvh_table(patient, patient / "other.nrrd", dose_unit="cGy"))
    assert rows["second"]["dmean_gy"] == approx(42, abs=0.01)


def test_a_dose_that_lies_elsewhere_is_refused(patient):
    write_volume(Volume(RAMP, Grid(GRID.shape, GRID.spacing, (500, 0, 0))), patient / "other.nrrd")
    with pytest.raises(InputError, match="inside the dose grid"):
        dvh_table(patient, patient / "other.nrrd")


def test_a_union_of_contours_needs_no_ct(data, tmp_path):
    (tmp_path / "p.toml").write_text(PROTOCOL % ("Femoral Head Lt", "Femoral Head RT"))
    folder = data / "eclipse-prostate-phantom"
    dose = folder / "reference/EclipseProstate_Dose.nrrd"
    a, b, both = dvh_table(next(folder.glob("RS*")), dose, protocol=tmp_path / "p.toml")
    assert both["volume_cc"] == approx(a["volume_cc"] + b["volume_cc"], rel=0.003)
    assert both["dmean_gy"] == approx((25.021 * 49.2 + 25.834 * 50) / 99.2, rel=0.002)  # Eclipse's


def test_embedded_dvhs_stand_beside_ours(data):
    folder = data / "eclipse-breast-dvh"
    rows = by_name(dvh_table(folder, folder, compare=folder / "rtdose.dcm"))
    assert (rows["Heart"]["tps_agrees"], rows["Heart"]["tps_volume_cc"]) == ("yes", approx(437.46, abs=0.01))


def test_another_patients_dose_is_refused(data):
    with pytest.raises(InputError, match="another frame of reference"):
        dvh_table(data / "monaco-phantom/example_structures.dcm", data / "eclipse-breast-dvh/rtdose.dcm")


def test_one_beam_is_never_taken_for_the_plan(data):
    folder = data / "oncentra-phantom"
    with pytest.raises(InputError, match="incomplete"):
        dvh_table(next(folder.glob("RS*")), min(folder.glob("RD*")))


def test_beam_doses_find_their_plan_beside_the_structures(data, tmp_path):
    folder = data / "oncentra-phantom"
    for file in folder.glob("RD*"):
        shutil.copy(file, tmp_path)
    structures = next(folder.glob("RS*"))
    assert dvh_table(structures, tmp_path) == dvh_table(structures, folder)
