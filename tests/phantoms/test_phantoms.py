import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.phantoms.anatomy import SITES, phantom
from nnunet_pelvic.phantoms.export import POSITIONS, write_export
from nnunet_pelvic.structures.loading import load_protocol


def masks(case):
    return {structure.name: structure.shape for structure in case.structures}


@cache
def coarse():
    return phantom("male-pelvis", 0, spacing_mm=(12, 5, 4))


@pytest.mark.parametrize("site", SITES)
def test_a_site_has_every_structure_of_its_protocol_with_left_on_the_left(site):
    found = masks(phantom(site, 1))
    for spec in load_protocol(site).learnt:
        assert not found[spec.name].empty
        assert spec.side is None or (found[spec.name].centre[0] > 0) == (spec.side == "left")


def test_bowels_are_nested_and_end_two_centimetres_above_the_target():
    case = phantom("pelvis", 2)
    found = {name: mask.to_array() for name, mask in masks(case).items()}
    assert (found["Bowel"] == found["Bowel_Small"] ^ found["Bowel_Large"]).all()
    assert found["Spc_Bowel"][found["Bowel"]].all()
    top = masks(case)["Bowel"].box[0].stop
    assert (top - masks(case)["PTV"].box[0].stop) * 3 == 21
    assert np.median(case.ct.array[top][found["Bowel_Small"][top - 1]]) > 50  # the loop goes on


def test_the_seed_picks_the_patient():
    same, other = (phantom("male-pelvis", seed, spacing_mm=(12, 5, 4)) for seed in (0, 1))
    assert np.array_equal(same.ct.array, coarse().ct.array)
    assert abs(masks(other)["Bladder"].volume_cc - masks(same)["Bladder"].volume_cc) > 1


def test_a_fine_spacing_resolves_a_lens_of_true_size():
    assert 0.13 < masks(phantom("head-neck", 0, spacing_mm=(2, 1.2, 1.2)))["Lens_L"].volume_cc < 0.25


def test_the_target_gets_its_prescription():
    dose = coarse().dose.on(coarse().ct.grid).array[masks(coarse())["PTV"].to_array()]
    assert dose.mean() == pytest.approx(78, rel=0.05)


@pytest.mark.parametrize("position", POSITIONS)
def test_an_export_reads_back_alike_in_every_position(position, tmp_path):
    case = coarse()
    (source,) = find_cases(write_export(case, tmp_path / "p", position=position)).cases
    assert source.position == position
    assert source.dose().grid.matches(case.dose.grid)
    assert np.allclose(source.dose().array, case.dose.array, atol=1e-3)
    for structure in source.structures():
        assert (structure.shape.on(case.ct.grid).to_array() == masks(case)[structure.name].to_array()).all()
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "p"), source.series.uid)
    image = sitk.DICOMOrient(sitk.ReadImage(files), "LPS")
    assert np.array_equal(sitk.GetArrayFromImage(image), case.ct.array)
    assert image.GetOrigin() == pytest.approx(case.ct.grid.origin)


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("prefix", ["CT", "RS", "RD"])
def test_an_export_is_valid_dicom(prefix, tmp_path):
    file = next(write_export(coarse(), tmp_path / "p", position="FFDL").glob(f"{prefix}.*.dcm"))
    report = subprocess.run(["dciodvfy", file], capture_output=True, text=True)
    assert report.returncode == 0 and "Error" not in report.stderr, report.stderr


def test_an_unknown_site_is_refused():
    with pytest.raises(InputError, match="male-pelvis"):
        phantom("knee", 0)
