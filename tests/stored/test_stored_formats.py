"""What users stored with an earlier release must still open. These files are never made anew.

``version-1.zip`` holds two toy patients as a dataset, a model folder trained on toy patients, and its package.
``version-1-unfinished.zip`` holds that dataset's preprocessed data and a model of it: fold 0 was stopped after 236 of
its 240 steps, and fold 1 is a trial of a few.
"""

import json
import shutil
import subprocess
import sys
import zipfile
from hashlib import sha256
from pathlib import Path

import pytest

from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.package import package
from nnunet_pelvic.inference.segment import Segmenter, Settings
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.train import train
from tests.toy import dsc, toy_case


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version-1.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize(("name", "exact"), [("model", False), ("package.zip", False), ("package.zip", True)])
def test_a_model_still_contours(stored, name, exact):
    case = toy_case(5)
    found = delineate(case.ct, Segmenter(load_model(stored / name), Settings(exact=exact))).masks
    assert min(dsc(truth.shape, found[truth.name]) for truth in case.structures[:2]) > 0.85


def test_a_dataset_still_trains_and_its_protocol_still_reads(stored):
    assert load_model(train(1, folds=["all"], minutes=0.01)).protocol == load_protocol(stored / "toy.toml")


@pytest.fixture
def unfinished(stored):
    shutil.unpack_archive(Path(__file__).with_name("version-1-unfinished.zip"), stored)
    return stored / "nnUNet_results" / "Dataset001_toy" / "PelvicSATrainer__PelvicPlans__3d_fullres"


def test_a_folder_its_package_and_a_new_package_of_it_have_one_digest(stored, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.inference.readiness.is_available", lambda: False)
    package(stored / "model", stored / "new.zip")
    assert len({load_model(stored / name).identity.digest for name in ("model", "package.zip", "new.zip")}) == 1


def test_a_package_opens_without_torch(stored):
    script = "import sys; from nnunet_pelvic.inference.loading import load_model as m; m(sys.argv[1]).identity; "
    script += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, stored / "package.zip"]).returncode == 0


def test_an_unfinished_model_opens_and_says_what_it_lacks(unfinished):
    model = load_model(unfinished)
    assert model.identity.folds == ("1",)
    assert "fold 0 missing or unfinished" in model.notes[0]


def test_an_unfinished_fold_resumes_on_data_made_anew_and_its_trial_is_left_out(unfinished, stored, monkeypatch):
    old_data = next(stored.glob("nnUNet_preprocessed/*/*/case_0001.pkl"))
    old_data.write_bytes(b"stale")
    steps = []
    step = MaskedTrainer.train_step
    monkeypatch.setattr(MaskedTrainer, "train_step", lambda self, batch: steps.append(1) or step(self, batch))
    assert train(1, folds=[0]) == unfinished
    assert len(steps) == 4
    assert read_checkpoint(unfinished / "fold_0" / "checkpoint_final.pth")["init_args"]["schedule"]["steps"] == 240
    assert load_model(unfinished).identity.folds == ("0",)


def test_a_finished_model_is_brought_up_to_date_without_training(stored):
    model = stored / "nnUNet_results" / "Dataset001_toy" / "PelvicSATrainer__PelvicPlans__3d_fullres"
    shutil.copytree(stored / "model", model)
    assert train(1, folds=["all"]) == model
    updated = load_model(model)
    assert updated.identity == load_model(stored / "model").identity
    assert json.loads((model / "profile.json").read_text())["format_version"] == 2
    assert updated.trained_on == {scan_digest(read_volume(file)) for file in stored.glob("nnUNet_raw/*/imagesTr/*")}


def test_a_package_that_holds_fold_all_beside_a_numbered_fold_does_not_average_them(stored):
    with zipfile.ZipFile(stored / "package.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist() if name != "SHA256SUMS"}
    manifest = json.loads(files["manifest.json"])
    manifest["stages"]["coarse"]["folds"] = ["0", "all"]
    files["manifest.json"] = json.dumps(manifest).encode()
    for suffix in ("safetensors", "xml", "bin"):
        files[f"coarse/network_1.{suffix}"] = files[f"coarse/network_0.{suffix}"]
        files[f"coarse/network_0.{suffix}"] = b"another network"
    with zipfile.ZipFile(stored / "mixed.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
        archive.writestr("SHA256SUMS", "".join(f"{sha256(files[name]).hexdigest()}  {name}\n" for name in files))
    mixed = load_model(stored / "mixed.zip")
    assert len(mixed.coarse.networks()) == 1
    assert mixed.identity.digest == load_model(stored / "package.zip").identity.digest
