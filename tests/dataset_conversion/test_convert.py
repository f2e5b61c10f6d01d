import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from nnunet_pelvic import paths
from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import ImageCase
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.dataset_conversion.splits import CaseGroup, group_patients, make_folds
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from tests.dataset_conversion.reading import document, key_of, read, regions, snapshot, unknown

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def reads(monkeypatch):
    """The names of the cases whose CT is read from now on."""
    names, original = [], ImageCase.unchecked_ct

    def counted(case):
        names.append(case.name)
        return original(case)

    monkeypatch.setattr(ImageCase, "unchecked_ct", counted)
    return names


@pytest.mark.parametrize("orientation", ["LPS", "RAI"])
def test_overlapping_masks_are_kept_exactly(patient, export, protocol, orientation):
    masks = patient("a", 0, orientation=orientation)
    found = regions(convert(export, 1, protocol), "a")
    for name, roi in [("Bladder", "Bladder"), ("Rectum", "Rectum"), ("Femur_L", "Femur left")]:
        assert np.array_equal(found[name], masks[roi])
    assert np.array_equal(found["Bowel"], masks["SmallBowel"] | masks["LargeBowel"])


def test_uneven_slices_keep_their_true_planes(cohort, protocol, monkeypatch):
    planes = np.array([0, 2, 4, 8, 12, 16])
    grid = Grid.from_planes(planes, Grid((1, 2, 2), (1, 1, 1)))
    ct = np.broadcast_to(10 * planes[:, None, None] - 100, grid.shape).astype(np.int16)
    monkeypatch.setattr(ImageCase, "unchecked_ct", lambda _: Volume(ct, grid))
    bladder = Structure("Bladder", Mask.from_array(ct == 20, grid))
    monkeypatch.setattr(ImageCase, "structures_named", lambda *_: (bladder,))
    result = convert(cohort(1), 1, protocol, keep=["units"])
    image = read(result.folder / "imagesTr" / "case_0001_0000.nii.gz")
    assert image[:, 0, 0].tolist() == list(range(-100, 61, 20))
    drawn = set(np.flatnonzero(regions(result, "Svensson0")["Bladder"][:, 0, 0]))
    assert {6} <= drawn <= {5, 6, 7}  # 5 and 7 lie half-way to the next true slices


def test_labels_are_consecutive_as_nnunet_requires(cohort, protocol):
    values = np.unique(np.hstack(list(document(convert(cohort(1), 1, protocol))["labels"].values())))
    assert values.tolist() == list(range(len(values)))


def test_missing_and_empty_masks_are_unknown(patient, export, protocol):
    patient("a", 0)
    masks = patient("b", 1, {"Rectum": None, "LargeBowel": np.s_[0:0]})
    result = convert(export, 1, protocol)
    assert (unknown(result, "a"), unknown(result, "b")) == ([], ["Rectum", "Bowel", "Bowel_Large"])
    assert np.array_equal(regions(result, "b")["Bowel"], masks["SmallBowel"])


def test_a_structure_that_nobody_has_gets_no_output(patient, export, protocol, caplog):
    patient("a", 0, {"LargeBowel": None})
    result = convert(export, 1, protocol)
    assert list(document(result)["labels"]) == ["background", "Bladder", "Rectum", "Bowel_Small", "Femur_L", "Femur_R"]
    assert "No training patient has a contour of Bowel, Bowel_Large" in caplog.text


def test_two_rois_for_one_structure_are_reported(patient, export, protocol, caplog):
    patient("a", 0)
    patient("b", 1, {"Bladder": None, "Blase": np.s_[2:4, 4:8, 16:20], "Vessie": np.s_[2:5, 4:8, 16:20]})
    assert unknown(convert(export, 1, protocol), "b") == ["Bladder"]
    assert "b: The ROIs 'Blase' and 'Vessie'" in caplog.text


def test_no_identifier_reaches_the_dataset(cohort, protocol):
    result = convert(cohort(3), 1, protocol, test=1)
    for path, (content, _) in snapshot(paths.root("nnUNet_raw")).items():
        assert b"Svensson" not in bytes(path) + (gzip.decompress(content) if path.suffix == ".gz" else content)
    assert sorted(key_of(result)) == ["Svensson0", "Svensson1", "Svensson2"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_key_is_private(cohort, protocol):
    key = convert(cohort(1), 1, protocol).key
    assert (key.stat().st_mode | key.parent.stat().st_mode) & 0o077 == 0


def test_the_key_cannot_be_put_among_the_datasets(cohort, protocol):
    with pytest.raises(InputError, match="keys="):
        convert(cohort(1), 1, protocol, keys=paths.root("nnUNet_raw") / "keys")


@pytest.mark.parametrize(("patients", "folds"), [(2, 2), (7, 5)])
def test_every_case_is_validated_once_and_never_by_its_own_fold(cohort, protocol, patients, folds):
    result = convert(cohort(patients), 1, protocol)
    splits = document(result, "splits_final.json")
    assert len(splits) == folds
    assert sorted(name for fold in splits for name in fold["val"]) == list(result.training)
    assert all(sorted(fold["train"] + fold["val"]) == list(result.training) for fold in splits)


def test_copies_of_one_scan_share_a_fold(cohort, patient, protocol):
    patient("copy", 0, {"Rectum": None}, orientation="RAS")
    key = key_of(convert(cohort(5), 1, protocol))
    assert key["copy"]["fold"] == key["Svensson0"]["fold"]


def test_patients_are_joined_through_others():
    assert group_patients({"a": [1], "b": [2], "c": [3], "d": [1, 3]}) == [["a", "c", "d"], ["b"]]


def test_a_rare_structure_is_spread_over_the_folds():
    lacking = {f"{i:02d}": () if i % 5 == 0 else ("Rare",) for i in range(25)}
    folds = make_folds([CaseGroup((case,), unknown) for case, unknown in lacking.items()])
    assert [sum(not lacking[case] for case in fold["val"]) for fold in folds] == [1] * 5


@pytest.mark.parametrize("test", [2, 0.4])
def test_the_test_split_is_in_no_fold_and_can_be_read_again(cohort, protocol, test):
    result = convert(cohort(5), 1, protocol, test=test)
    assert len(result.test) == 2
    assert not any(name in json.dumps(document(result, "splits_final.json")) for name in result.test)
    assert [case.name for case in find_cases(result.held_out).cases] == list(result.test)
    assert len(list(result.folder.glob("*Ts/*"))) == 4


@pytest.mark.parametrize("test", [2, -1, 1.5, float("nan")])
def test_an_impossible_test_split_is_refused(cohort, protocol, test):
    with pytest.raises(InputError, match="test="):
        convert(cohort(2), 1, protocol, test=test)


def test_exports_with_different_names_and_structures_merge(patient, protocol, tmp_path, cli):
    patient("p1", 0, {"Rectum": None}, into=tmp_path / "lund")
    patient("p1", 1, {"Bladder": None, "Vescica": np.s_[2:6, 4:10, 16:24]}, into=tmp_path / "milan")
    outcome = cli("convert", tmp_path / "lund", tmp_path / "milan", "-d", 1, "-p", protocol)
    cases = json.loads((Path(outcome.out.splitlines()[-1]) / "dataset.json").read_text())["nnunet_pelvic"]["cases"]
    assert sorted(case["unknown"] for case in cases.values()) == [[], ["Rectum"]]


def test_a_patient_in_two_exports_is_used_once(cohort, protocol):
    export = cohort(2)
    assert len(convert([export, export / "Svensson0"], 1, protocol).training) == 2


def test_a_bad_patient_is_reported_and_the_rest_go_on(cohort, protocol):
    export = cohort(3)
    (export / "Svensson1" / "ct.nii.gz").write_bytes(b"damaged")
    result = convert(export, 1, protocol)
    assert len(result.training) == 2
    assert [reason.split(":")[0] for reason in result.left_out] == ["Svensson1"]


def test_an_export_without_the_protocols_structures_leaves_nothing(cohort, tmp_path):
    with pytest.raises(InputError, match="no contour of any structure of head-neck"):
        convert(cohort(2), 1, "head-neck")
    assert list(tmp_path.glob("nnUNet_*/*")) == []


def test_patients_can_be_excluded_by_name_or_for_metal(cohort, patient, protocol):
    patient("hip", 9, metal=np.s_[0:8, 10:16, 29:35])
    patient("seeds", 8, metal=np.s_[3, 10, 18:20])
    result = convert(cohort(2), 1, protocol, exclude=["Svensson0"], exclude_metal=True)
    assert sorted(filter(None, key_of(result))) == ["Svensson1", "seeds"]


def test_a_second_run_reads_and_changes_nothing(cohort, protocol, reads):
    export = cohort(2)
    before = snapshot(convert(export, 1, protocol).folder)
    result = convert(export, 1, protocol)
    assert (result.changed, len(reads)) == (False, 2)
    assert snapshot(result.folder) == before


def test_the_same_patients_from_a_zip_are_the_same_dataset(cohort, protocol, tmp_path):
    export = cohort(2)
    convert(export, 1, protocol)
    result = convert(shutil.make_archive(str(tmp_path / "packed"), "zip", export), 1, protocol)
    assert not result.changed
    assert Path(key_of(result)["Svensson0"]["source"]) == tmp_path / "packed.zip"


def test_an_interrupted_run_resumes(cohort, protocol, reads, monkeypatch):
    export, counted = cohort(3), ImageCase.unchecked_ct

    def interrupted(case):
        if case.name == "Svensson2":
            raise KeyboardInterrupt
        return counted(case)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ImageCase, "unchecked_ct", interrupted)
        convert(export, 1, protocol, workers=1)
    assert paths.dataset_folders("nnUNet_raw", 1) == []
    assert len(convert(export, 1, protocol).training) == 3
    assert reads == ["Svensson0", "Svensson1", "Svensson2"]


def test_an_edited_contour_needs_overwrite(patient, export, protocol):
    patient("a", 0)
    before = snapshot(convert(export, 1, protocol).folder)
    patient("a", 0, {"Bladder": np.s_[2:7, 4:10, 16:24]})
    with pytest.raises(InputError, match="overwrite=True"):
        convert(export, 1, protocol)
    assert snapshot(paths.root("nnUNet_raw")) == before


def test_overwriting_removes_what_is_stale_and_keeps_models_and_keys(cohort, protocol):
    export = cohort(3)
    first = convert(export, 1, protocol)
    derived = [paths.root(root) / first.folder.name for root in paths.ROOTS[1:]]
    for folder in derived:
        (folder / "content").mkdir(parents=True)
    protocol.write_text(protocol.read_text().replace("own", "renamed"))
    second = convert(export, 1, protocol, exclude=["Svensson0"], overwrite=True)
    assert [path.exists() for path in (*derived, first.key)] == [False, True, True]
    assert list(paths.root("nnUNet_raw").iterdir()) == [first.folder]
    assert len(list(second.folder.glob("imagesTr/*"))) == 2


@pytest.mark.parametrize("root", ["nnUNet_raw", "nnUNet_preprocessed"])
def test_someone_elses_dataset_is_left_alone(cohort, protocol, root):
    (paths.root(root) / "Dataset001_Liver" / "imagesTr").mkdir(parents=True)
    with pytest.raises(InputError, match="Dataset001_Liver already exists"):
        convert(cohort(1), 1, protocol, overwrite=True)


def test_a_dataset_is_not_replaced_from_its_own_files(cohort, protocol):
    with pytest.raises(InputError, match="would be replaced"):
        convert(convert(cohort(2), 1, protocol, test=1).held_out, 1, protocol, overwrite=True)


def test_real_dicom_gives_the_cohorts_own_masks(data):
    result = convert(data / "head-neck-dicom" / "test" / "pt_312", 1, EXAMPLES / "openkbp.toml")
    found, source = regions(result, "pt_312"), data / "head-neck-cohort" / "test" / "pt_312"
    for name, roi in [("Parotid_L", "LeftParotid"), ("Bone_Mandible", "Mandible"), ("SpinalCord", "SpinalCord")]:
        assert np.array_equal(found[name], read(source / "masks" / f"{roi}.nii.gz") > 0)
    assert np.array_equal(read(result.folder / "imagesTr" / "case_0001_0000.nii.gz"), read(source / "ct.nii.gz"))
