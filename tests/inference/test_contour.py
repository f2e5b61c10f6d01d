import json
import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import torch

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.phantoms.export import POSITIONS, write_export
from tests.toy import dsc, toy_case

CASE = toy_case(5)
TRUTH = {structure.name: structure.shape for structure in CASE.structures}


def masks(folder):
    return {s.name: s.shape.on(CASE.ct.grid) for s in read_structures(folder / "rtstruct.dcm")}


def codes(quality, name=None):
    return {flag.code for flag in (quality.structures[name] if name else quality).flags}


@pytest.mark.usefixtures("second_reader")
def test_dicom_gives_an_rtstruct_whose_union_contains_its_parts(trained, tmp_path, cli):
    write_export(CASE, tmp_path / "Smith", structures=False)
    assert cli("contour", tmp_path / "Smith", "-m", trained.model, "-o", tmp_path / "out", "--verify").status == 0
    folder = tmp_path / "out" / "Smith"
    assert sorted(file.name for file in folder.iterdir()) == ["quality.json", "quality.png", "rtstruct.dcm"]
    found = masks(folder)
    assert min(dsc(TRUTH[name], found[name]) for name in ("Ball_L", "Ball_R")) > 0.85
    assert found["Balls"].to_array()[found["Ball_L"].to_array() | found["Ball_R"].to_array()].all()
    text = (folder / "quality.json").read_text()
    assert (json.loads(text)["confidence_from"], json.loads(text)["seconds"] > 0) == ("fold disagreement", True)
    assert "Smith" not in text


def test_every_patient_position_and_nifti_give_the_same_contours(trained, tmp_path):
    for position in POSITIONS:
        write_export(CASE, tmp_path / "in" / position, position=position, structures=False)
    write_mask_folder(CASE, tmp_path / "in" / "masked")
    contour(tmp_path / "in", trained.model, tmp_path / "out")
    expected = find_cases(tmp_path / "out" / "masked").cases[0].structures()
    for position in POSITIONS:
        found = masks(tmp_path / "out" / position)
        assert all(np.array_equal(found[s.name].to_array(), s.shape.to_array()) for s in expected), position


def test_uneven_slices_get_contours_on_their_own_planes(trained):
    kept = [k for k in range(28) if k not in (1, 3, 23, 25)]
    grid = Grid.from_planes(CASE.ct.grid.planes[kept], CASE.ct.grid)
    result = delineate(Volume(CASE.ct.array[kept], grid), Segmenter(load_model(trained.model)))
    heights = {round(polygon[0, 2], 3) for s in result.structures[:4] for polygon in s.shape.polygons}
    assert heights <= set(np.round(grid.planes + grid.origin[2], 3))
    assert dsc(TRUTH["Ball_L"].on(grid), result.masks["Ball_L"]) > 0.85


def test_an_open_end_is_cut_2_cm_above_the_target_and_added_to_the_patients_set(trained, tmp_path):
    (result,) = contour(
        write_export(CASE, tmp_path / "p"), trained.model, tmp_path / "out", Options(cut_above="ptv", add=True)
    )
    found = masks(result.folder)
    assert list(found)[:4] == list(TRUTH)
    assert found["Tube_2"].box[0].stop == TRUTH["PTV"].box[0].stop + 6
    assert dsc(TRUTH["Ball_R"], found["Ball_R_2"]) > 0.85
    assert "cut" in codes(result.quality, "Tube")


def test_one_bad_patient_does_not_stop_the_others_and_nothing_is_overwritten(trained, tmp_path, cli):
    write_mask_folder(CASE, tmp_path / "in" / "good")
    write_mask_folder(replace(CASE, ct=Volume(CASE.ct.array + 1100, CASE.ct.grid)), tmp_path / "in" / "mri")
    command = "contour", tmp_path / "in", "-m", trained.model, "-o", tmp_path / "out"
    outcome = cli(*command)
    assert (outcome.status, "mri: The image is not a CT" in outcome.err) == (1, True)
    assert [folder.name for folder in (tmp_path / "out").iterdir()] == ["good"]
    assert "already exists" in cli(*command).err
    assert (
        "patient's own folder"
        in cli("contour", tmp_path / "in", "-m", trained.model, "-o", tmp_path / "in", "--overwrite").err
    )


def test_a_damaged_patient_makes_the_command_fail_after_the_others_are_done(trained, tmp_path, cli):
    for seed in (7, 8):
        write_export(toy_case(seed), tmp_path / "in" / f"p{seed}", structures=False)
    files = sorted((tmp_path / "in" / "p8").iterdir(), key=lambda file: pydicom.dcmread(file).ImagePositionPatient[2])
    for file in files[10:16]:
        file.unlink()
    outcome = cli("contour", tmp_path / "in", "-m", trained.model, "-o", tmp_path / "out")
    assert (outcome.status, "p8" in outcome.err) == (1, True)
    assert [folder.name for folder in (tmp_path / "out").iterdir()] == ["p7"]


def test_another_body_site_is_refused_unless_forced(trained):
    segmenter, larger = Segmenter(load_model(trained.model)), toy_case(7, scale=2).ct
    with pytest.raises(InputError, match="size seen in training"):
        delineate(larger, segmenter)
    assert {"other_site", "spacing"} <= codes(delineate(larger, segmenter, force=True).quality)
    with pytest.raises(InputError, match="only 0 of its 4 structures"):
        delineate(Volume(np.where(CASE.ct.array > -500, 0, -1000), CASE.ct.grid), segmenter)


def test_flags_name_what_is_unusual(trained):
    model = load_model(trained.model)
    model = replace(model, profile=model.profile.model_copy(update={"positions": ("HFS",)}))
    usual = delineate(CASE.ct, Segmenter(model), position="HFS").quality
    assert codes(usual) | codes(usual, "Ball_L") | codes(usual, "Ball_R") == set()
    assert usual.structures["Ball_L"].confidence > 0.8
    assert all(
        TRUTH["Ball_L"].box[0].start <= s.number <= TRUTH["Ball_L"].box[0].stop + 1
        for s in usual.structures["Ball_L"].check_first
    )

    array = CASE.ct.array[:, :, ::-1].copy()
    array[2:5, 28:32, 14:18] = 3000
    odd = delineate(Volume(array, CASE.ct.grid), Segmenter(model), position="FFP", force=True).quality
    assert {"metal", "position"} <= codes(odd)
    assert codes(odd, "Ball_L") & {"wrong_side", "not_found"}
    cut = delineate(CASE.ct.crop(np.s_[13:, :, :]), Segmenter(model), force=True).quality
    assert {"cut_off", "volume"} <= codes(cut, "Ball_L")
    assert "open_end" in codes(delineate(toy_case(7, slices=60).ct, Segmenter(model)).quality, "Tube")


class Trap:
    def __reduce__(self):
        return print, ("the pickle ran",)


def damage_labels(model):
    content = json.loads((model / "dataset.json").read_text())
    content["nnunet_pelvic"]["protocol"]["structures"].reverse()
    (model / "dataset.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: (model / "plans.json").unlink(), "not a model folder"),
        (lambda model: (model / "profile.json").write_text("{"), "not a complete model"),
        (lambda model: [shutil.rmtree(fold) for fold in model.glob("fold_*")], "no finished fold"),
        (lambda model: (model / "fold_1" / "checkpoint_final.pth").write_bytes(b"PK"), "damaged"),
        (lambda model: torch.save(Trap(), model / "fold_1" / "checkpoint_final.pth"), "more than weights"),
        (damage_labels, "other labels or plans"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_name(trained, tmp_path, cli, damage, cause):
    damage(shutil.copytree(trained.model, tmp_path / "model"))
    outcome = cli("contour", trained.home / "export", "-m", tmp_path / "model", "-o", tmp_path / "out")
    assert (outcome.status, cause in outcome.err, outcome.out) == (1, True, "")
    assert not (tmp_path / "out").exists()
