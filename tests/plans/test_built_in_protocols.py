"""The second paper's five models and the demo, from an export to an RTSTRUCT, with little training."""

import pytest

from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.inference.contour import contour
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.trainers.train import train

COUNTS = {"male-pelvis-general": 8, "male-pelvis": 11, "head-neck-general": 8, "head-neck": 19, "abdomen": 12}


@pytest.mark.parametrize("name", COUNTS)
def test_export_to_rtstruct(name, tmp_path):
    protocol = load_protocol(name)
    recipe = protocol.recipe.model_copy(update={"features": (4, 8), "epochs": 1, "steps_per_epoch": 2})
    export = write_export(phantom(name.removesuffix("-general"), 0), tmp_path / "patient")
    convert(export, 1, protocol.model_copy(update={"recipe": recipe}))
    model = load_model(train(1, size="small"))
    assert (model.coarse.info.trainer, bool(model.fine)) == ("ResUNet3DTrainer", name == "head-neck")

    (result,) = contour(export, model, tmp_path / "out")
    written = {structure.name: structure for structure in read_structures(result.folder / "rtstruct.dcm")}
    assert (len(written), list(written)) == (COUNTS[name], [spec.name for spec in protocol.structures])
    assert not written["External"].shape.empty


def test_the_demo_ends_with_a_report_and_says_that_it_is_synthetic(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.trainers.demo.TRAINING_PATIENTS", 2)
    monkeypatch.setattr("nnunet_pelvic.trainers.demo.TEST_PATIENTS", 1)
    monkeypatch.setattr("nnunet_pelvic.model.recipe.SMALL_FEATURES", (4, 8))
    outcome = cli("demo", "-o", tmp_path / "demo", "--minutes", 0.1)
    assert (outcome.status, "synthetic" in outcome.out) == (0, True)
    assert len((tmp_path / "demo" / "report" / "metrics.csv").read_text().splitlines()) == 11
    assert (tmp_path / "demo" / "report" / "report.html").exists()
    assert not (tmp_path / "nnUNet_raw").exists()
    assert "not empty" in cli("demo", "-o", tmp_path / "demo").err
