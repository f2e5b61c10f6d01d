import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_pelvic.cohort.find import find_cases


@pytest.mark.parametrize("patient", ["train/pt_100", "test/pt_247"])
def test_dicom_gives_the_cohorts_own_voxels(cli, data, tmp_path, patient):
    assert cli("masks", data / "head-neck-dicom" / patient, "-o", tmp_path / "out").status == 0
    reference = data / "head-neck-cohort" / patient
    for file in [reference / "ct.nii.gz", *(reference / "masks").iterdir()]:
        ours, theirs = sitk.ReadImage(tmp_path / "out" / file.relative_to(reference)), sitk.ReadImage(file)
        assert np.array_equal(sitk.GetArrayFromImage(ours), sitk.GetArrayFromImage(theirs)), file.name
        assert np.allclose(ours.GetOrigin() + ours.GetSpacing(), theirs.GetOrigin() + theirs.GetSpacing())


@pytest.mark.parametrize(("name", "thickness"), [("pelvis-raystation-a", 3), ("eclipse-head-phantom", 1.5)])
def test_masks_hold_the_volume_that_the_contours_enclose(data, name, thickness):
    (case,) = find_cases(data / name).cases
    simple = [s for s in case.structures() if len({p[0, 2] for p in s.shape.polygons}) == len(s.shape.polygons) > 9]
    assert simple
    for structure in simple:
        areas = [abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y, _ in (p.T for p in structure.shape.polygons)]
        assert structure.shape.on(case.grid()).volume_cc == pytest.approx(sum(areas) * thickness / 1000, rel=0.01)


def test_beam_doses_are_found_with_their_plan(data):
    assert find_cases(data / "oncentra-phantom").cases[0].dose().array.sum() == pytest.approx(1628.76, abs=0.01)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pinnacle-gaps", "missing slices"),
        ("eclipse-breast-dvh", "only one slice"),
        ("monaco-phantom", "no CT"),
        ("jpeg2000-ct", "no structure set"),
        ("enhanced-ct", "ml/100ml/s"),
        ("nelms-dvh", "several structure sets"),
        ("eclipse-dose-orientations", "no CT"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(cli, data, tmp_path, name, cause):
    outcome = cli("masks", data / name, "-o", tmp_path / "out")
    assert outcome.status == 1 and cause in outcome.err
    assert not (tmp_path / "out").exists()
