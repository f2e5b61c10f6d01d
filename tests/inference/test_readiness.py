"""A model folder is compiled once, takes only the short cuts that passed, and never runs a stale form."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.inference import proving
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.proving import Check, compiled_and_proven
from nnunet_pelvic.inference.segment import Settings
from nnunet_pelvic.model import compiling, int8
from nnunet_pelvic.model.folds import CHECKPOINT
from nnunet_pelvic.trainers.finishing import make_ready
from nnunet_pelvic.trainers.train import train
from tests.toy import dsc, toy_case

pytestmark = pytest.mark.compiles

# As on a server that has none of what training needs.
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys("torch nnunetv2 nncf dynamic_network_architectures submitit rt_utils".split()))
from nnunet_pelvic.cli import main
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def graphs(_trained):
    return compiling.float_graphs(load_model(_trained.model).coarse)


@pytest.fixture
def folder(trained, graphs, tmp_path, monkeypatch):
    """A copy of the toy model where `train` would leave it, whose graphs take no time to make."""
    monkeypatch.setattr(compiling, "float_graphs", lambda stage: graphs[: len(stage.info.folds)])
    monkeypatch.setattr(proving, "MOST_PATIENTS", 2)
    write_mask_folder(toy_case(7), tmp_path / "p")
    return shutil.copytree(trained.model, paths.root("nnUNet_results") / trained.model.parent.name / trained.model.name)


def scans(*seeds):
    return [lambda seed=seed: toy_case(seed).ct for seed in seeds]


def test_train_ends_with_a_model_that_runs_without_torch(folder, tmp_path):
    assert train(1, folds=[0, 1], device="cpu") == folder
    assert load_model(folder).proof.patients == 2

    def run(*arguments):
        command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    done = run("contour", tmp_path / "p", "-m", folder, "-o", tmp_path / "quick")
    assert done.returncode == 0, done.stderr
    contour(tmp_path / "p", folder, tmp_path / "exact", Options(exact=True))
    quick, exact = (find_cases(tmp_path / name).cases[0].structures() for name in ("quick", "exact"))
    assert min(dsc(a.shape, b.shape) for a, b in zip(quick[:3], exact[:3], strict=True)) > 0.96
    for arguments in (("contour", tmp_path / "p", "-m", folder, "-o", tmp_path / "no", "--exact"), ("train", "-d", 1)):
        refused = run(*arguments)
        assert refused.returncode == 1
        assert "installation for a CPU server" in refused.stderr


def test_an_older_folder_is_compiled_on_first_use_and_only_then(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "elsewhere"))
    opened = load_model(folder)
    contour(tmp_path / "p", opened, tmp_path / "first")
    (kept,) = (folder / "compiled").iterdir()
    assert load_model(folder).proof.unseen == 1
    monkeypatch.delattr(compiling, "float_graphs")
    contour(tmp_path / "p", opened, tmp_path / "again")
    contour(tmp_path / "p", shutil.copytree(folder, tmp_path / "copy"), tmp_path / "second")
    first, second = (find_cases(tmp_path / name).cases[0].structures() for name in ("first", "second"))
    assert [dsc(a.shape, b.shape) for a, b in zip(first, second, strict=True)] == [1] * len(first)
    with pytest.raises(InputError, match="only the compiled part"):
        load_model(kept)


def test_a_compiled_form_is_not_used_once_its_folder_has_changed(folder, tmp_path):
    contour(tmp_path / "p", folder, tmp_path / "first")
    checkpoint = folder / "fold_1" / CHECKPOINT
    content = bytearray(checkpoint.read_bytes())
    content[len(content) // 2] ^= 1
    checkpoint.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_model(folder)
    shutil.rmtree(folder / "fold_1")
    (result,) = contour(tmp_path / "p", folder, tmp_path / "second")
    assert result.quality.folds == ("0",)
    assert len(list((folder / "compiled").iterdir())) == 1


def test_a_damaged_compiled_form_is_made_again(folder, tmp_path):
    contour(tmp_path / "p", folder, tmp_path / "first")
    (kept,) = (folder / "compiled").iterdir()
    kept.write_bytes(kept.read_bytes()[:5000])
    contour(tmp_path / "p", folder, tmp_path / "second")
    assert load_model(folder).proof


def test_a_folder_that_may_not_be_written_to_is_compiled_among_the_results(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode, **_: path != folder)
    contour(tmp_path / "p", folder, tmp_path / "first")
    assert not (folder / "compiled").exists()
    assert load_model(folder).proof


def test_int8_that_draws_other_contours_is_given_up(folder, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.model.trained.HEAVY_WORK", 0)
    quantise = int8.calibrated
    monkeypatch.setattr(int8, "calibrated", lambda graphs, tiles: quantise(graphs, [tiles[0] * 0]))
    ready = compiled_and_proven(load_model(folder, folds=[0]), Check(scans(7, 8, 9)), Settings())
    assert [(trial.precision, trial.passed) for trial in ready.proof.trials[:2]] == [("int8", False)] * 2
    assert ready.proof.trials[-1].passed
    assert ready.coarse.compiled.precision in ("bfloat16", "float32")


def test_int8_is_never_checked_on_a_patient_that_calibrated_it(folder, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.model.trained.HEAVY_WORK", 0)
    proof = compiled_and_proven(load_model(folder, folds=[0]), Check(scans(7, 7)), Settings()).proof
    assert proof.calibrated_on == 0
    assert all(trial.precision != "int8" for trial in proof.trials)


def test_a_model_whose_every_short_cut_fails_takes_none(folder, monkeypatch):
    monkeypatch.setattr(proving, "LEAST_AGREEMENT", 1.01)
    ready = compiled_and_proven(load_model(folder), Check(scans(7)), Settings())
    assert [trial.short_cuts.tiles for trial in ready.proof.trials] == ["fitted", "planned", "needed"]
    assert ready.short_cuts.tiles == "all"


def test_a_scan_that_shows_nothing_proves_nothing(folder):
    ct = toy_case(7).ct
    ready = compiled_and_proven(load_model(folder), Check([lambda: replace(ct, array=ct.array * 0 - 1000)]), Settings())
    assert ready.proof is None
    assert ready.short_cuts.tiles == "planned"


def test_a_short_trial_of_a_heavy_model_is_not_followed_by_a_long_check(folder, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.model.trained.HEAVY_WORK", 0)
    make_ready(folder, minutes=5, device="cpu")
    assert load_model(folder).proof is None
