import copy
import gc
import shutil
import zipfile

import numpy as np
import pytest
from pydicom import uid

from nnunet_pelvic.cohort import tree
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.errors import InputError


def names(path):
    return [case.name for case in find_cases(path).cases]


def zipped(folder, file):
    with zipfile.ZipFile(file, "w") as archive:
        for path in folder.rglob("*"):
            archive.write(path, path.relative_to(folder))
    return file


@pytest.mark.parametrize(
    ("ct", "rs"), [("{}", "{}"), ("{}/CT", "{}/RS"), ("train/{}/study/series", "train/{}"), ("images/{}", "labels/{}")]
)
def test_cases_are_named_after_their_patients_folders(new_export, tmp_path, ct, rs):
    for name in ("anna", "bo"):
        export = new_export(f"id-{len(name)}")
        export.save(tmp_path / ct.format(name))
        export.save(tmp_path / rs.format(name), export.structure_set([(name, [])]), ct=False)
    assert [(c.name, c.structures()[0].name) for c in find_cases(tmp_path).cases] == [("anna", "anna"), ("bo", "bo")]


@pytest.mark.parametrize("given", ["", "anna"])
def test_one_patient_is_named_after_the_folder_that_is_theirs(export, tmp_path, given):
    export.save(tmp_path / "anna" / "DICOM" / "CT")
    assert names(tmp_path / given) == ["anna"]


def test_patients_in_one_flat_folder_are_told_apart_without_their_ids(new_export, tmp_path):
    for patient in ("SECRET1", "SECRET2"):
        export = new_export(patient)
        export.save(tmp_path, export.structure_set([(patient, [])]))
    cases = find_cases(tmp_path).cases
    assert {c.patient_key: c.structures()[0].name for c in cases} == {"secret1": "SECRET1", "secret2": "SECRET2"}
    assert "secret" not in repr(cases).lower()


def test_blanked_ids_do_not_merge_patients(new_export, tmp_path):
    for name in ("scan1", "scan2"):
        new_export("Anonymous").save(tmp_path / name)
    assert names(tmp_path) == ["scan1", "scan2"]
    assert len({case.patient_key for case in find_cases(tmp_path).cases}) == 2


def test_two_scans_of_a_patient_are_two_cases_with_one_key(new_export, tmp_path):
    for visit in ("CT1", "CT2"):
        new_export("P1").save(tmp_path / "anna" / visit)
    new_export("P2").save(tmp_path / "bo")
    found = [(case.name, case.patient_key) for case in find_cases(tmp_path).cases]
    assert found == [("anna-CT1", "p1"), ("anna-CT2", "p1"), ("bo", "p2")]


def test_strays_copies_and_localisers_change_nothing(export, new_export, tmp_path):
    folder, scout, report = tmp_path / "anna", copy.deepcopy(export.slices[0]), copy.deepcopy(export.slices[0])
    scout.SOPInstanceUID, scout.ImageType = uid.generate_uid(), ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    report.SOPInstanceUID, report.SOPClassUID = uid.generate_uid(), uid.SecondaryCaptureImageStorage
    del report.ImagePositionPatient
    files = export.save(folder, scout, report, new_export("P9").slices[0], export.structure_set())
    export.save(folder / "backup")
    new_export("P8").save(folder / ".partial-x")
    shutil.copy(files[-1], folder / "again")
    (folder / "half.dcm").write_bytes(files[0].read_bytes()[:-50])
    for name in ("notes.json", "view.png", "junk.dcm"):
        (folder / name).write_text("{}")
    (case,) = find_cases(folder).cases
    assert (case.name, len(case.structures())) == ("anna", 1)
    assert np.array_equal(case.ct().array, export.hu)


def test_one_patients_damaged_slice_spares_the_others_in_a_flat_folder(new_export, tmp_path):
    last = new_export("P1").save(tmp_path)[-1]
    new_export("P2").save(tmp_path)
    last.write_bytes(last.read_bytes()[:-50])
    cases = {case.patient_key: case for case in find_cases(tmp_path).cases}
    assert cases["p2"].ct().grid.shape[0] == 5
    with pytest.raises(InputError, match="cut short"):
        cases["p1"].ct()


def test_of_two_reconstructions_the_contoured_or_else_the_longer_is_taken(export, new_export, tmp_path):
    thin = new_export(z=range(13), SeriesDescription="Thin", **export.common)
    thin.save(tmp_path)
    export.save(tmp_path)
    assert [case.series_uid for case in find_cases(tmp_path).cases] == [thin.series]
    export.save(tmp_path, export.structure_set(), ct=False)
    cohort = find_cases(tmp_path)
    assert [case.series_uid for case in cohort.cases] == [export.series]
    assert "'Thin'" in cohort.problems[0] and "series=" in cohort.problems[0]
    assert [case.series_uid for case in find_cases(tmp_path, series="thin").cases] == [thin.series]


@pytest.mark.parametrize(("modality", "word"), [("MR", "MR images"), ("PT", "PET images")])
def test_other_modalities_are_named(export, tmp_path, modality, word):
    for image in export.slices:
        image.Modality = modality
    export.save(tmp_path)
    with pytest.raises(InputError, match=word):
        find_cases(tmp_path)


def test_a_structure_set_alone_says_which_scan_it_belongs_to(export, tmp_path):
    (file,) = export.save(tmp_path / "anna", export.structure_set(), ct=False)
    for given in (tmp_path, file):
        (case,) = find_cases(given).cases
        assert (case.name, case.grid(), case.series_uid) == ("anna", None, export.series)
        assert case.frame_of_reference == export.common["FrameOfReferenceUID"]
        with pytest.raises(InputError, match="no CT"):
            case.ct()


def test_one_slice_stands_for_its_series(export, new_export, tmp_path):
    new_export("P2").save(tmp_path)
    assert np.array_equal(find_cases(export.save(tmp_path)[2]).cases[0].ct().array, export.hu)


def test_of_several_plans_the_approved_or_the_named_one_gives_the_dose(export, tmp_path):
    export.save(tmp_path, *export.plan_and_dose("Trial", 10), *export.plan_and_dose("Boost", 20))
    with pytest.raises(InputError, match="plan="):
        find_cases(tmp_path).cases[0].dose()
    assert find_cases(tmp_path, plan="boost").cases[0].dose().array.max() == 20
    export.save(tmp_path, *export.plan_and_dose("Final", 30, ApprovalStatus="APPROVED"))
    assert find_cases(tmp_path).cases[0].dose().array.max() == 30


def test_a_dose_needs_no_plan_but_the_right_frame(export, new_export, tmp_path):
    export.save(tmp_path / "a", export.plan_and_dose("A", 10)[1])
    export.save(tmp_path / "b", new_export().plan_and_dose("B", 10)[1])
    assert find_cases(tmp_path / "a").cases[0].dose().array.max() == 10
    with pytest.raises(InputError, match="another scan"):
        find_cases(tmp_path / "b").cases[0].dose()


def test_zips_in_zips_are_read_and_their_files_removed_afterwards(export, tmp_path):
    export.save(tmp_path / "plain", export.structure_set())
    (tmp_path / "outer").mkdir()
    zipped(tmp_path / "plain", tmp_path / "outer" / "anna.zip")
    (case,) = find_cases(zipped(tmp_path / "outer", tmp_path / "all.zip")).cases
    assert (case.name, len(case.structures())) == ("anna", 1)
    series, file = case.series, case.series.files[0]
    del case
    gc.collect()
    assert np.array_equal(series.volume().array, export.hu)
    del series
    gc.collect()
    assert not file.exists()


@pytest.mark.parametrize("name", ["../../out", "a/../../../out", "..\\..\\out", "{}/out"])
def test_a_zip_cannot_write_outside_its_folder(tmp_path, monkeypatch, name):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        archive.writestr(name.format(tmp_path), "x")
    with pytest.raises(InputError, match="outside its folder"):
        find_cases(tmp_path / "x.zip")
    assert [path.name for path in tmp_path.iterdir()] == ["x.zip"]


@pytest.mark.parametrize("limits", [{"MAX_ZIP_BYTES": 99}, {"MAX_ZIP_FILES": 2}, {"MAX_ZIP_NESTING": 0}])
def test_a_zip_past_a_limit_is_refused(export, tmp_path, monkeypatch, limits):
    export.save(tmp_path / "p")
    for name, value in limits.items():
        monkeypatch.setattr(tree, name, value)
    with pytest.raises(InputError, match="past the limit"):
        find_cases(zipped(tmp_path / "p", tmp_path / "p.zip"))


def test_a_broken_zip_does_not_stop_the_cohort(export, tmp_path):
    export.save(tmp_path / "anna")
    (tmp_path / "bo.zip").write_bytes(b"PK\x03\x04 and no more")
    cohort = find_cases(tmp_path)
    assert [case.name for case in cohort.cases] == ["anna"]
    assert "bo.zip cannot be unpacked" in cohort.problems[0]
