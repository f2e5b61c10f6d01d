import csv
import json
import os
import subprocess
import sys

import pytest
import torch

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.pelvic import PelvicSATrainer
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.train import train
from tests.toy import toy_case, toy_protocol, write_toy_cohort
from tests.trainers import two_processes

BRIEF = {"epochs": 2, "steps_per_epoch": 2}


@pytest.fixture
def brief(tmp_path):
    return convert(write_toy_cohort(tmp_path / "export", 3), 1, toy_protocol(BRIEF)).folder


def test_validation_scores_only_what_was_contoured(trained):
    cases = Dataset(paths.raw_dataset(1)).info
    for fold in (0, 1):
        summary = json.loads((trained.model / f"fold_{fold}" / "validation" / "summary.json").read_text())
        for case in summary["metric_per_case"]:
            unknown = cases.cases[case["reference_file"].removesuffix(".nii.gz")].unknown
            assert len(case["metrics"]) == 4 - len(unknown)
        # The tube goes on above its contours, where the network is free to follow it.
        assert summary["mean"][str(tuple(cases.region("Tube")))]["Dice"] > 0.85


def test_the_command_takes_several_folds_and_prints_the_model_folder_last(brief, cli):
    outcome = cli("train", "-d", 1, "--size", "small", "--folds", 0, 2)
    assert outcome.status == 0
    assert load_model(outcome.out.splitlines()[-1]).coarse.info.folds == ("0", "2")


def test_a_model_of_every_case_shows_no_validation_figures(brief, capsys):
    model = train(1, folds=["all"], minutes=0.01)
    assert not (model / "fold_all" / "validation").exists()
    assert "DSC on held-out" not in capsys.readouterr().err


def test_a_fold_whose_patients_have_all_left_trains_on_everybody(brief, tmp_path, capsys):
    (key,) = tmp_path.glob("nnUNet_raw_keys/*.csv")
    leaver = next(row["case"] for row in csv.DictReader(key.read_text().splitlines()) if row["fold"] == "0")
    convert(tmp_path / "export", 1, toy_protocol(BRIEF), exclude=[leaver], overwrite=True)
    model = train(1, folds=[0], size="small")
    assert load_model(model).coarse.info.folds == ("0",)
    assert "held-out patients" not in "".join(capsys.readouterr())


def test_a_stopped_run_resumes_and_a_finished_one_is_kept(brief, monkeypatch):
    def save_and_stop(trainer):
        trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_latest.pth")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("nnunet_pelvic.trainers.base.CHECKPOINT_SECONDS", 0)
        patch.setattr(MaskedTrainer, "save_progress", save_and_stop)
        train(1, folds=["all"])
    steps, step = [], MaskedTrainer.train_step
    monkeypatch.setattr(MaskedTrainer, "train_step", lambda self, batch: steps.append(1) or step(self, batch))
    model = train(1, folds=["all"])
    assert (len(steps), read_checkpoint(model / "fold_all" / "checkpoint_final.pth")["current_epoch"]) == (2, 2)
    train(1, folds=["all"])
    assert len(steps) == 2


def test_a_run_that_diverges_in_its_last_step_leaves_no_model(brief, monkeypatch):
    step = MaskedTrainer.train_step

    def spoil(trainer, batch):
        result = step(trainer, batch)
        if trainer.schedule.steps == 3:
            next(trainer.network.parameters()).data.fill_(torch.nan)
        return result

    monkeypatch.setattr(MaskedTrainer, "train_step", spoil)
    with pytest.raises(InputError, match="diverged"):
        train(1, folds=["all"])
    assert not list(paths.root("nnUNet_results").rglob("checkpoint_final.pth"))


def test_a_reconverted_dataset_is_never_mixed_with_the_earlier_model(brief, tmp_path):
    train(1, folds=[0])
    write_mask_folder(toy_case(9), tmp_path / "export" / "new")
    convert(tmp_path / "export", 1, toy_protocol(BRIEF), overwrite=True)
    with pytest.raises(InputError, match="other data or plans"):
        train(1, folds=[1])
    dataset = Dataset(paths.raw_dataset(1))
    with pytest.raises(InputError, match="earlier form of the dataset"):
        PelvicSATrainer(dataset.plan("full").to_dict(), "3d_fullres", 1, dataset.json, torch.device("cpu"))
    assert load_model(train(1, folds=[0], overwrite=True)).profile.cases == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("-d", 2), "no dataset"), (("-d", 1, "--folds", 3), "no fold 3"), (("-d", 1, "--minutes", 0), "above zero")],
)
def test_bad_requests_are_named_and_leave_no_model(brief, cli, arguments, cause):
    outcome = cli("train", *arguments)
    assert (outcome.status, cause in outcome.err) == (1, True)
    assert not paths.root("nnUNet_results").exists()


def test_two_processes_compute_the_gradient_of_the_whole_batch(trained, tmp_path):
    loopback = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    ranks = [
        subprocess.Popen([sys.executable, two_processes.__file__, tmp_path, rank, "2"], env=loopback) for rank in "01"
    ]
    assert [rank.wait(200) for rank in ranks] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert first["steps"] == second["steps"] > 0
    for name, gradient in two_processes.gradients(0, 1).items():
        torch.testing.assert_close(first[name], gradient, atol=1e-6, rtol=1e-3)


def test_sixteen_bits_on_a_processor_keep_the_direction_of_the_gradient(trained):
    full, half = (
        torch.cat([gradient.flatten() for gradient in two_processes.gradients(0, 1, bfloat16=on).values()])
        for on in (False, True)
    )
    assert not torch.equal(full, half)
    assert torch.cosine_similarity(full, half, dim=0) > 0.99


def test_fine_tuning_keeps_the_shared_outputs_under_other_names_and_numbers(trained, tmp_path, monkeypatch):
    for name in ("nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.setenv(name, str(tmp_path / name))
    structures = [{"name": "PTV"}, {"name": "Pipe", "aliases": ["Tube"]}, {"name": "Ball_L"}]
    protocol = toy_protocol(BRIEF | {"learning_rate": 1e-9, "features": [4, 4]}, structures=structures)
    convert(write_toy_cohort(tmp_path / "export", 2), 2, protocol)
    tuned, general = (
        load_model(m).coarse.networks()[0] for m in (train(2, folds=[0], base=trained.model), trained.model)
    )
    torch.testing.assert_close(tuned.encoder[0][1][0].weight, general.encoder[0][1][0].weight)
    torch.testing.assert_close(tuned.decoder.seg_layers[-1].weight[1:], general.decoder.seg_layers[-1].weight[[3, 0]])
