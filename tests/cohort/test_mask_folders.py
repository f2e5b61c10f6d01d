import json
import os
from pathlib import PureWindowsPath

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from isal import igzip

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.dose_image import read_dose_image
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume

HU = np.random.default_rng(0).integers(-1000, 1000, (4, 6, 8)).astype(np.int16)
INSIDE = (HU > 500).astype(np.uint8)


def save(array, file, orientation="LPS", origin=(5, -7, 11)):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing((1, 2, 3))
    image.SetOrigin(origin)
    file.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), file)
    return file


def load(file):
    return sitk.GetArrayFromImage(sitk.ReadImage(file))


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha"])
@pytest.mark.parametrize("orientation", ["RAS", "LAI", "SLP"])
def test_any_format_and_orientation_reads_the_same(tmp_path, suffix, orientation):
    save(HU, tmp_path / "p" / f"ct{suffix}", orientation)
    save(INSIDE * 255, tmp_path / "p" / "masks" / f"PTV 1.5{suffix}", "RPI")
    (case,) = find_cases(tmp_path).cases
    (structure,) = case.structures()
    assert (case.name, structure.name) == ("p", "PTV 1.5")
    assert case.grid().matches(Grid((4, 6, 8), (3, 2, 1), (5, -7, 11)))
    assert np.array_equal(case.ct().array, HU)
    assert np.array_equal(structure.shape.on(case.grid()).to_array(), INSIDE)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha"])
def test_an_image_cut_short_is_refused(tmp_path, suffix):
    file = save(HU, tmp_path / f"ct{suffix}")
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(InputError, match="cannot be read"):
        find_cases(tmp_path).cases[0].ct()


@pytest.mark.parametrize("ending", ["_0000.nii.gz", ".nrrd"])
def test_a_folder_of_bare_cts_is_a_case_for_each(tmp_path, ending):
    files = [save(HU, tmp_path / f"{name}{ending}") for name in "abc"]
    assert [(case.name, case.has_ct) for case in find_cases(tmp_path).cases] == [(name, True) for name in "abc"]
    assert [case.name for case in find_cases(files[1]).cases] == ["b"]


def test_loose_masks_are_one_case_without_a_ct(tmp_path):
    for name in ("Brain", "Lens", "Orbit"):
        save(INSIDE.astype(np.float32), tmp_path / "p" / f"{name}.nrrd")
    (case,) = find_cases(tmp_path).cases
    assert (case.has_ct, [s.name for s in case.structures()]) == (False, ["Brain", "Lens", "Orbit"])


@pytest.mark.parametrize(
    ("array", "origin", "cause"),
    [(INSIDE + (HU > 800), (5, -7, 11), "label map"), (INSIDE, (0, 0, 9), "lost its position")],
)
def test_a_label_map_or_a_misplaced_mask_is_refused(tmp_path, array, origin, cause):
    save(HU, tmp_path / "ct.nii.gz")
    save(array, tmp_path / "masks" / "A.nii.gz", origin=origin)
    with pytest.raises(InputError, match=cause):
        find_cases(tmp_path).cases[0].structures()


def test_awkward_names_come_back_exactly_from_files_that_every_system_accepts(tmp_path):
    names = ["a/b", "a_b", "A_B", "a_b", "../x", "CON", "nul.1", "z: <5%?", ".", "é" * 200, "e\u0301", "é", "a_b-2"]
    grid = Grid((1, 1, len(names)), (1, 1, 1))
    masks = [Mask.from_array(row[None, None], grid) for row in np.eye(len(names))]
    write_mask_folder(Case("p", structures=tuple(map(Structure, names, masks))), tmp_path / "p")
    files = [file.name for file in (tmp_path / "p" / "masks").iterdir()]
    assert len({name.casefold() for name in files}) == len(names)
    assert not any(PureWindowsPath(name).is_reserved() or set(name) & set('<>:"/\\|?*') for name in files)
    found = sorted(find_cases(tmp_path).cases[0].structures(), key=lambda structure: structure.shape.start)
    assert [structure.name for structure in found] == names


def test_a_legend_from_a_newer_release_is_refused(tmp_path):
    save(INSIDE, tmp_path / "masks" / "A.nii.gz")
    (tmp_path / "structures.json").write_text(json.dumps({"format_version": 2, "masks": {}}))
    with pytest.raises(InputError, match="newer release"):
        find_cases(tmp_path).cases[0].structures()


def test_overwriting_leaves_no_stale_mask_or_dose(tmp_path):
    ct = Volume(HU, Grid(HU.shape, (1, 1, 1)))
    mask = Mask.from_array(INSIDE, ct.grid)
    write_mask_folder(Case("p", ct, (Structure("Old", mask),), ct), tmp_path)
    write_mask_folder(Case("p", ct, (Structure("New", mask),)), tmp_path, overwrite=True)
    assert sorted(file.name for file in tmp_path.rglob("*.gz")) == ["New.nii.gz", "ct.nii.gz"]


def test_masks_writes_ct_dose_and_each_roi_that_has_voxels(cli, export, tmp_path):
    rois = [("Bladder", export.squares()), ("Empty", [])]
    export.save(tmp_path / "in", export.structure_set(rois), *export.plan_and_dose("A", 10))
    outcome = cli("masks", tmp_path / "in", "-o", tmp_path / "out")
    expected = np.zeros((5, 8, 12))
    expected[1:3, 2:5, 5:9] = 1
    assert outcome.status == 0 and "Empty" in outcome.err
    assert [file.name for file in (tmp_path / "out" / "masks").iterdir()] == ["Bladder.nii.gz"]
    assert np.array_equal(load(tmp_path / "out" / "masks" / "Bladder.nii.gz"), expected)
    assert np.array_equal(load(tmp_path / "out" / "ct.nii.gz"), export.hu)
    assert load(tmp_path / "out" / "dose.nii.gz").max() == 10
    assert "already exists" in cli("masks", tmp_path / "in", "-o", tmp_path / "out").err


def test_masks_keeps_every_true_plane_of_uneven_slices(cli, new_export, tmp_path):
    export = new_export(z=(0, 2, 4, 7, 10))
    export.save(tmp_path / "in", export.structure_set([("A", export.squares([4, 7]))]))
    assert cli("masks", tmp_path / "in", "-o", tmp_path / "out").status == 0
    assert np.array_equal(load(tmp_path / "out" / "ct.nii.gz")[export.z], export.hu)
    assert load(tmp_path / "out" / "masks" / "A.nii.gz").any(axis=(1, 2)).nonzero()[0].tolist() == [4, 5, 6, 7, 8]


def test_masks_goes_on_past_a_bad_patient_and_fails_at_the_end(cli, export, new_export, tmp_path):
    new_export("P2").save(tmp_path / "in" / "anna")
    export.save(tmp_path / "in" / "bo", export.structure_set())
    outcome = cli("masks", tmp_path / "in", "-o", tmp_path / "out")
    assert outcome.status == 1 and "no structure set" in outcome.err
    assert [folder.name for folder in (tmp_path / "out").iterdir()] == ["bo"]


def patient(folder, *masks):
    save(HU, folder / "ct.nii.gz")
    for name in masks:
        save(INSIDE, folder / "masks" / name)
    return folder


def names(folder):
    return [structure.name for structure in find_cases(folder).cases[0].structures()]


def test_masks_with_detached_headers_are_read_without_complaint(tmp_path):
    patient(tmp_path, "A.mhd", "B.nhdr")
    assert names(tmp_path) == ["A", "B"]
    assert find_cases(tmp_path).problems == []


@pytest.mark.parametrize(
    "name", ["masks/Rectum.npy", "masks/Rectum.hdr", "masks/Rectum.nii (1).gz", "masks/Rectum.tif", "Rectum.tar"]
)
def test_a_file_in_another_format_is_named(tmp_path, name):
    (patient(tmp_path, "A.nii") / name).write_bytes(b"voxels")
    assert "Rectum" in " ".join(find_cases(tmp_path).problems)


@pytest.mark.parametrize("name", ["Rectum.nii", "masks/old/Rectum.nii", "Rectum_dose.nii"])
def test_an_image_in_the_wrong_place_is_named(tmp_path, name):
    save(INSIDE, patient(tmp_path, "A.nii") / name)
    cohort = find_cases(tmp_path)
    assert len(cohort.cases) == 1
    assert "Rectum" in " ".join(cohort.problems)


def test_a_damaged_mask_costs_only_itself(tmp_path, caplog):
    (patient(tmp_path, "A.nii") / "masks" / "B.nii").write_bytes(b"cut short")
    (case,) = find_cases(tmp_path).cases
    assert [structure.name for structure in case.structures()] == ["A"]
    assert list(case.unreadable()) == ["B"]
    assert "B.nii" in caplog.text


def test_slicers_segments_are_read_from_their_layers(tmp_path):
    parts = np.digitize(HU, [0, 500]).astype(np.uint8)
    image = sitk.GetImageFromArray(np.stack([parts, (HU > 250).astype(np.uint8)], -1), isVector=True)
    image.CopyInformation(sitk.ReadImage(patient(tmp_path) / "ct.nii.gz"))
    for number, (name, layer, value) in enumerate([("Low", 0, 1), ("High", 0, 2), ("Across", 1, 1)]):
        for key, text in {"Name": name, "Layer": layer, "LabelValue": value, "Color": "1 0.2 0"}.items():
            image.SetMetaData(f"Segment{number}_{key}", str(text))
    sitk.WriteImage(image, tmp_path / "Segmentation.seg.nrrd")
    found = {structure.name: structure for structure in find_cases(tmp_path).cases[0].structures()}
    for name, expected in {"Low": parts == 1, "High": parts == 2, "Across": HU > 250}.items():
        assert np.array_equal(found[name].shape.to_array(), expected)
    assert found["Low"].color == (255, 51, 0)


def test_a_scan_that_is_not_in_hu_is_refused_as_such_and_not_as_a_mask(tmp_path):
    save(HU + 1024, tmp_path / "scan.nii.gz")
    save(INSIDE, tmp_path / "Bladder.nii.gz")
    with pytest.raises(InputError, match="not a CT in Hounsfield units"):
        find_cases(tmp_path).cases[0].ct()


def test_of_two_scans_beside_masks_the_one_in_hu_is_the_ct(tmp_path):
    save(HU, tmp_path / "planning.nii.gz")
    save(np.abs(HU), tmp_path / "t2.nii.gz")
    save(INSIDE, tmp_path / "Bladder.nii.gz")
    cohort = find_cases(tmp_path)
    assert np.array_equal(cohort.cases[0].ct().array, HU)
    assert "t2.nii.gz" in cohort.problems[0]


def test_names_from_an_old_windows_archive_become_text(tmp_path):
    folder = patient(tmp_path / "p", "A.nrrd")
    (folder / "masks" / "A.nrrd").rename(folder / "masks" / os.fsdecode(b"Bl\xe5sa.nrrd"))
    folder.rename(tmp_path / os.fsdecode(b"Gr\xfcn"))
    assert find_cases(tmp_path).cases[0].name == "Grün"
    assert names(tmp_path) == ["Blåsa"]


def test_a_copy_keeps_rejection_origin_notes_and_sex(cli, tmp_path):
    ct = Volume(HU, Grid(HU.shape, (1, 1, 1)))
    drawn = Structure("A_2", Mask.from_array(INSIDE, ct.grid), note="Cut at L5", ours=True, original_name="A")
    write_mask_folder(Case("p", ct, (drawn,), sex="female", approval="REJECTED", position="HFP"), tmp_path / "p")
    assert cli("masks", tmp_path / "p", "-o", tmp_path / "copy").status == 0
    (case,) = find_cases(tmp_path / "copy").cases
    (copy,) = case.structures()
    assert [case.approval(), case.sex, case.position] == ["REJECTED", "female", "HFP"]
    assert [copy.note, copy.ours, copy.original_name] == ["Cut at L5", True, "A"]


def test_masks_does_not_launder_a_rejected_structure_set(cli, export, tmp_path):
    rejected = export.structure_set()
    rejected.ApprovalStatus = "REJECTED"
    export.save(tmp_path / "in", rejected)
    cli("masks", tmp_path / "in", "-o", tmp_path / "out")
    assert find_cases(tmp_path / "out").cases[0].approval() == "REJECTED"


def test_the_folder_of_masks_alone_keeps_its_legend(tmp_path):
    drawn = Structure("A", Mask.from_array(INSIDE, Grid(HU.shape, (1, 1, 1))), ours=True)
    write_mask_folder(Case("p", structures=(drawn,)), tmp_path)
    assert find_cases(tmp_path / "masks").cases[0].structures()[0].ours


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["dose.nii.gz", "masks/notes.txt", "masks/Bladder.nii.gz", "masks/Mine.nii.gz"])
def test_masks_into_its_own_input_destroys_nothing(cli, export, tmp_path, name):
    export.save(tmp_path, export.structure_set([("Bladder", export.squares())]))
    (tmp_path / "masks").mkdir()
    (tmp_path / name).write_bytes(b"the user's own")
    before = contents(tmp_path)
    cli("masks", tmp_path, "-o", tmp_path, "--overwrite")
    assert before.items() <= contents(tmp_path).items()


def test_a_mask_that_was_edited_since_is_never_replaced(cli, export, tmp_path):
    export.save(tmp_path / "in", export.structure_set([("Bladder", export.squares())]))
    cli("masks", tmp_path / "in", "-o", tmp_path / "out")
    save(INSIDE, tmp_path / "out" / "masks" / "Bladder.nii.gz")
    before = contents(tmp_path)
    assert cli("masks", tmp_path / "in", "-o", tmp_path / "out", "--overwrite").status == 1
    assert contents(tmp_path) == before


def dose(peak):
    return np.linspace(0, peak, HU.size, dtype=np.float32).reshape(HU.shape)


@pytest.mark.parametrize(("name", "peak"), [("dose", 98), ("dose", 107), ("dose", 1.05), ("dose_percent", 60)])
def test_a_dose_that_may_be_relative_is_refused(tmp_path, name, peak):
    save(dose(peak), patient(tmp_path, "A.nii") / f"{name}.nrrd")
    with pytest.raises(InputError, match="relative"):
        find_cases(tmp_path).cases[0].dose()


@pytest.mark.parametrize(("name", "peak", "gray"), [("dose", 78, 78), ("dose_Gy", 98, 98), ("dose_cGy", 7800, 78)])
def test_a_dose_is_in_the_unit_that_its_name_gives(tmp_path, name, peak, gray):
    save(dose(peak), patient(tmp_path, "A.nii") / f"{name}.nrrd")
    assert find_cases(tmp_path).cases[0].dose().array.max() == gray


@pytest.mark.parametrize("target", ["PTV50", "PTV_5040", "ptv2 50,4Gy"])
def test_a_relative_dose_that_peaks_low_shows_in_its_target(tmp_path, target):
    save(np.where(INSIDE, 72, 5).astype(np.float32), patient(tmp_path, f"{target}.nii") / "dose.nrrd")
    with pytest.raises(InputError, match=r"gives 72 or more to 95% of a PTV that is named after 50.*relative"):
        find_cases(tmp_path).cases[0].dose()


@pytest.mark.parametrize("targets", [["PTV50", "PTV70"], ["PTV78"], ["PTV_35fx"], ["PTV_2024"], ["PTV 30 mm"]])
def test_a_dose_in_gray_fits_its_targets(tmp_path, targets):
    patient(tmp_path, *(f"{target}.nii" for target in targets))
    save(np.where(INSIDE, 72, 5).astype(np.float32), tmp_path / "dose.nrrd")
    assert find_cases(tmp_path).cases[0].dose().array.max() == 72


def written_dose(folder, peak):
    ct = Volume(HU, Grid(HU.shape, (1, 1, 1)))
    write_mask_folder(Case("p", ct, dose=Volume(dose(peak), ct.grid)), folder / "p")
    return (folder / "p" / "dose.nii.gz").rename(folder / "moved.nii.gz")


@pytest.mark.parametrize("peak", [1.2, 98, 400])
def test_a_dose_that_this_program_wrote_is_in_gray_whatever_it_reaches(tmp_path, peak):
    assert read_dose_image(written_dose(tmp_path, peak)).array.max() == np.float32(peak)


def test_a_dose_of_ours_that_was_rescaled_is_no_longer_trusted(tmp_path):
    image = nibabel.load(written_dose(tmp_path, 70))
    nibabel.save(nibabel.Nifti1Image(image.get_fdata() * 1.4, image.affine, image.header), tmp_path / "b.nii.gz")
    with pytest.raises(InputError, match="relative"):
        read_dose_image(tmp_path / "b.nii.gz")


def test_an_mr_beside_the_ct_is_named_and_is_no_case(tmp_path):
    save(np.abs(HU), patient(tmp_path / "p") / "mr.nii.gz")
    cohort = find_cases(tmp_path)
    assert [case.name for case in cohort.cases] == ["p"]
    assert "mr.nii.gz" in cohort.problems[0]


@pytest.fixture
def released_folder(tmp_path):
    """As release 0.1 wrote it: ITK's files compressed by ISA-L, and a legend without checksums."""
    for name, array in {"ct": HU, "dose": dose(120), "masks/A": INSIDE}.items():
        plain = save(array, tmp_path / "p" / f"{name}.nii")
        with plain.with_suffix(".nii.gz").open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as sink:
            sink.write(plain.read_bytes())
        plain.unlink()
    masks = {"A": {"name": "A/B", "color": [1, 2, 3], "kind": "ORGAN", "fma": None}}
    (tmp_path / "p" / "structures.json").write_text(json.dumps({"format_version": 1, "masks": masks}))
    return tmp_path / "p"


def test_a_released_folder_opens_with_its_dose_in_gray(released_folder):
    assert names(released_folder) == ["A/B"]
    assert find_cases(released_folder).cases[0].dose().array.max() == 120


def test_a_released_folder_can_be_overwritten(released_folder):
    write_mask_folder(Case("p", Volume(HU, Grid(HU.shape, (1, 1, 1)))), released_folder, overwrite=True)
    assert [file.name for file in released_folder.rglob("*.gz")] == ["ct.nii.gz"]


def test_masks_that_the_release_contoured_are_known_as_ours(released_folder):
    (released_folder / "quality.json").write_text("{}")
    assert find_cases(released_folder).cases[0].structures()[0].ours
