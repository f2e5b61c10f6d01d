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
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.phantoms.export import POSITIONS, write_export
from nnunet_pelvic.structures.protocol import Protocol
from tests.toy import dsc, toy_case

CASE = toy_case(5)
TRUTH = {structure.name: structure.shape for structure in CASE.structures}


def masks(folder):
    return {s.name: s.shape.on(CASE.ct.grid) for s in read_structures(folder / "rtstruct.dcm")}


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
    write_mask_folder(replace(CASE, structures=()), tmp_path / "in" / "masked")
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


def test_structures_are_added_to_a_copy_of_the_patients_set(trained, tmp_path):
    (result,) = contour(write_export(CASE, tmp_path / "p"), trained.model, tmp_path / "out", Options(add=True))
    found = masks(result.folder)
    assert list(found)[:4] == list(TRUTH)
    assert dsc(TRUTH["Ball_R"], found["Ball_R_2"]) > 0.85


def renamed(model, suffix):
    """The same networks, as a model of other structures."""
    text = json.dumps([model.dataset_json, model.profile.model_dump(mode="json")])
    for name in ("Ball", "Tube"):
        text = text.replace(f'"{name}', f'"{suffix}{name}')
    dataset_json, profile = json.loads(text)
    return replace(model, dataset_json=dataset_json, profile=Profile.model_validate(profile))


def test_several_models_fill_one_structure_set_with_one_outline(trained, tmp_path):
    first = load_model(trained.model)
    scan = write_export(CASE, tmp_path / "p", structures=False)
    (result,) = contour(scan, [first, renamed(first, "Big")], tmp_path / "out")
    found = masks(result.folder)
    own = ["Ball_L", "Ball_R", "Balls", "Tube"]
    assert list(found) == [*own, "External", *(f"Big{name}" for name in own)]
    assert dsc(found["Ball_L"], found["BigBall_L"]) == 1
    assert len(Protocol.model_validate(result.quality.protocol_definition).names) == 8


def test_two_models_of_one_structure_are_refused(trained, tmp_path, cli):
    outcome = cli("contour", trained.home / "export", "-m", trained.model, "-m", trained.model, "-o", tmp_path / "out")
    assert "More than one model draws Ball_L" in outcome.err
    assert not (tmp_path / "out").exists()


def test_overwriting_replaces_the_contours_and_spares_a_users_file(trained, tmp_path):
    scan = write_export(CASE, tmp_path / "p", structures=False)
    (result,) = contour(scan, trained.model, tmp_path / "out")
    (result.folder / "notes.txt").write_text("mine")
    contour(scan, trained.model, tmp_path / "out", overwrite=True)
    assert (result.folder / "notes.txt").read_text() == "mine"
    (result.folder / "rtstruct.dcm").write_text("someone else's")
    with pytest.raises(InputError, match="never replaced"):
        contour(scan, trained.model, tmp_path / "out", overwrite=True)


def test_one_bad_patient_does_not_stop_the_others_and_nothing_is_overwritten(trained, tmp_path, cli):
    write_mask_folder(CASE, tmp_path / "in" / "good")
    write_mask_folder(replace(CASE, ct=Volume(CASE.ct.array + 1100, CASE.ct.grid)), tmp_path / "in" / "mri")
    command = "contour", tmp_path / "in", "-m", trained.model, "-o", tmp_path / "out"
    outcome = cli(*command)
    assert (outcome.status, "Hounsfield" in outcome.err) == (1, True)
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
        (lambda model: (model / "profile.json").write_text("{"), "profile.json"),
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
