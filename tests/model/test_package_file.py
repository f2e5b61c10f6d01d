import hashlib
import json
import shutil
import zipfile
from types import SimpleNamespace

import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.package import package
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.compiled import quietly, serialised
from nnunet_pelvic.model.compiling import float_graphs
from nnunet_pelvic.model.package_file import Manifest, member, write_package
from nnunet_pelvic.model.provenance import Provenance
from tests.checkpoints import zero_member, zeroed
from tests.toy import dsc, toy_case


@pytest.fixture(autouse=True)
def _not_compiled(monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.inference.readiness.is_available", lambda: False)


@pytest.fixture
def packaged(trained, tmp_path):
    package(trained.model, tmp_path / "model.zip")
    return tmp_path / "model.zip"


def test_a_package_has_the_identity_and_the_scans_of_its_folder(trained, packaged):
    folder = load_model(trained.model)
    assert load_model(packaged).identity == folder.identity
    assert Provenance.read(packaged).trained_on == load_model(packaged).trained_on == folder.trained_on


def test_a_package_gives_evaluate_its_protocol(trained, packaged, tmp_path):
    patient = trained.home / "export" / "toy_0"
    assert evaluate(patient, [patient], tmp_path / "out", protocol=packaged, metrics_only=True).protocol == "toy"


def test_damaged_weights_are_refused_on_opening(packaged):
    zero_member(packaged, "network_1.safetensors")
    with pytest.raises(InputError, match="damaged"):
        load_model(packaged)


def test_a_package_that_is_replaced_while_in_use_is_not_run_under_the_old_identity(trained, packaged):
    opened = load_model(packaged)
    package(trained.model, packaged, folds=[1], overwrite=True)
    with pytest.raises(InputError, match="changed"):
        opened.coarse.networks()


def test_a_newer_format_is_refused(packaged):
    manifest = json.dumps({"format_version": 4}).encode()
    with zipfile.ZipFile(packaged, "w") as archive:
        archive.writestr("manifest.json", manifest)
        archive.writestr("SHA256SUMS", f"{hashlib.sha256(manifest).hexdigest()}  manifest.json\n")
    with pytest.raises(InputError, match="format 4, from a newer release"):
        load_model(packaged)


def test_a_damaged_folder_is_not_packaged(folder, tmp_path):
    zeroed(folder / "fold_0")
    with pytest.raises(InputError, match="damaged"):
        package(folder, tmp_path / "model.zip")
    assert not (tmp_path / "model.zip").exists()


def test_a_package_does_not_replace_itself(packaged):
    with pytest.raises(InputError, match="input"):
        package(packaged, packaged, overwrite=True)


@pytest.mark.parametrize("name", ["plans.json", "fold_0/checkpoint_final.pth"])
def test_a_package_does_not_replace_a_file_of_its_model(folder, name):
    before = (folder / name).read_bytes()
    with pytest.raises(InputError, match="never replaced"):
        package(folder, folder / name, overwrite=True)
    assert (folder / name).read_bytes() == before


def test_a_package_of_an_unfinished_model_goes_on_saying_so(folder, tmp_path):
    shutil.rmtree(folder / "fold_1")
    package(folder, tmp_path / "model.zip")
    assert "fold 1 missing" in load_model(tmp_path / "model.zip").notes[0]


def test_the_card_gives_the_identity_the_cohort_and_the_held_out_results(trained, packaged):
    model = load_model(trained.model)
    with zipfile.ZipFile(packaged) as archive:
        card = archive.read("MODEL_CARD.md").decode()
    row = next(line for line in card.splitlines() if line.startswith("| Ball_R ")).split(" | ")
    assert model.identity.digest in card
    assert row[1:4] == ["3", "0", "1"]
    assert row[-1] == f"{model.coarse.info.held_out['Ball_R']:.3f} |"


def test_a_package_of_format_2_opens_and_runs_its_compiled_form(trained, tmp_path):
    """Its graphs take only the planned tile, it records no check, and its calibration has three powers."""
    model = load_model(trained.model)
    files = {}
    for index, graph in enumerate(float_graphs(model.coarse)):
        fixed = quietly("openvino").Core().read_model(*graph)
        fixed.reshape([1, 1, *model.coarse.info.patch])
        files[member("coarse", index, "xml")], files[member("coarse", index, "bin")] = serialised(fixed)
        files[member("coarse", index, "safetensors")] = b""
    usual = {"outcomes": 9, "signals": [-3, 2, -0.9], "log_error": -2.3, "spread": [-0.2, 0.2]}
    old = Manifest.of(model).model_dump(mode="json", exclude={"orientation", "short_cuts", "proof", "fingerprint"})
    old |= {"format_version": 2, "compiled": {"coarse": {"precision": "float32", "int8_agreement": {"Tube": 0.5}}}}
    old |= {"calibration": {"powers": [0.4, 0.3, 0.6], "structures": {"Ball_L": usual}}}
    write_package(tmp_path / "old.zip", SimpleNamespace(model_dump_json=lambda indent: json.dumps(old)), files)
    ct = toy_case(7).ct
    ours, expected = (delineate(ct, Segmenter(each)) for each in (load_model(tmp_path / "old.zip"), model))
    assert dsc(ours.masks["Ball_L"], expected.masks["Ball_L"]) > 0.99
    assert ours.quality.structures["Ball_L"].interval
