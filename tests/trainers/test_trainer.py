import json

import numpy as np
import pytest
import torch

from nnunet_pelvic import paths
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.jobs import FoldJob
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.run import MINUTES_VARIABLE, Run
from nnunet_pelvic.trainers.train import train
from nnunet_pelvic.trainers.validation import overlap
from tests.toy import toy_protocol, write_toy_cohort

BRIEF = {"epochs": 1, "steps_per_epoch": 4}


def test_one_batch_that_overflows_does_not_end_a_fold(tmp_path, monkeypatch):
    step = MaskedTrainer.train_step

    def overflow_once(trainer, batch):
        return step(trainer, batch | {"data": batch["data"] * (torch.inf if trainer.schedule.steps == 1 else 1)})

    monkeypatch.setattr(MaskedTrainer, "train_step", overflow_once)
    convert(write_toy_cohort(tmp_path / "export", 2), 1, toy_protocol(BRIEF | {"epochs": 2}))
    checkpoint = read_checkpoint(train(1, folds=["all"], device="cpu") / "fold_all" / "checkpoint_final.pth")
    assert checkpoint["init_args"]["schedule"] == {"progress": 1, "steps": 8, "total_steps": 8, "seconds": None}
    assert all(weights.isfinite().all() for weights in checkpoint["network_weights"].values())


def test_a_held_out_patient_scores_zero_for_an_absent_organ_that_is_drawn(trained, tmp_path, monkeypatch):
    """The tube is there and is found, but the cohort table says that it is not."""
    for name in ("nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.setenv(name, str(tmp_path / name))
    export = write_toy_cohort(tmp_path / "export", 2)
    (export / "toy_0" / "masks" / "Tube.nii.gz").unlink()
    (export / "toy_0" / "structures.json").unlink(missing_ok=True)
    (tmp_path / "cohort.csv").write_text("case,absent\ntoy_0,Tube\n")
    raw = convert(export, 1, toy_protocol(BRIEF | {"learning_rate": 1e-9}), cohort=tmp_path / "cohort.csv").folder
    info, splits = Dataset(raw).info, json.loads((raw / "splits_final.json").read_text())
    fold = next(fold for fold, split in enumerate(splits) if info.cases[split["val"][0]].absent)
    model = train(1, folds=[fold], base=trained.model, device="cpu")
    summary = json.loads((model / f"fold_{fold}" / "validation" / "summary.json").read_text())
    assert summary["mean"][str(tuple(info.region("Tube")))] == {"Dice": 0}


def test_a_skipped_slice_is_not_scored():
    grid, found = Grid((4, 2, 2), (1.0, 1.0, 1.0)), np.ones((4, 2, 2), bool)
    truth = found & (np.arange(4) != 2)[:, None, None]
    counts = overlap(Mask.from_array(found, grid), Mask.from_array(truth, grid), (0, 3), skipped=[2])
    assert counts == {"Dice": 1, "TP": 12, "FP": 0, "FN": 0}


def test_a_run_decides_the_folder_and_the_rate_when_the_trainer_is_built(trained, tmp_path):
    dataset = Dataset(paths.raw_dataset(1))
    run = Run(model=tmp_path / "elsewhere", base=trained.model)
    trainer = FoldJob(dataset.plan("full"), dataset.preprocessed, "3d_fullres", 0, "cpu", run).trainer()
    assert trainer.output_folder == str(tmp_path / "elsewhere" / "fold_0")
    assert trainer.initial_lr == pytest.approx(0.3 * 0.02)


@pytest.mark.parametrize("text", ["1,5", "0", "nan"])
def test_minutes_in_the_environment_must_be_a_time(monkeypatch, text):
    monkeypatch.setenv(MINUTES_VARIABLE, text)
    with pytest.raises(InputError, match=MINUTES_VARIABLE):
        Run.from_environment()
