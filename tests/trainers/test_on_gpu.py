"""Whole runs on a GPU."""

import pytest
import torch
from torch import distributed

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.trainers.jobs import FoldJob
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.train import train
from tests.gpu import needs_gpu
from tests.toy import dsc, toy_case, toy_protocol, write_toy_cohort

pytestmark = needs_gpu


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "0")


def job_on(device, tmp_path, size="full", **recipe):
    convert(write_toy_cohort(tmp_path / device, 2), 1, toy_protocol({"epochs": 2, "steps_per_epoch": 3} | recipe))
    dataset = Dataset(paths.raw_dataset(1))
    dataset.preprocess(dataset.plan(size))
    return FoldJob(dataset.plan(size), dataset.preprocessed, "3d_fullres", "all", device)


def test_a_model_learns_on_a_gpu_and_contours_there_as_on_a_cpu(tmp_path):
    convert(write_toy_cohort(tmp_path / "export"), 1, toy_protocol())
    torch.manual_seed(0)
    model = train(1, folds=[0], device="cuda")
    balls: dict[str, Mask] = {}
    for device in ("cuda", "cpu"):
        (result,) = contour(tmp_path / "export" / "toy_0", model, tmp_path / device, Options(device=device))
        balls[device] = find_cases(result.folder).cases[0].structures()[0].shape
    assert dsc(balls["cuda"], toy_case(0).structures[0].shape) > 0.8
    assert dsc(balls["cuda"], balls["cpu"]) > 0.99


@pytest.mark.parametrize("size", ["full", "paper"])
@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_fold_goes_on_from_another_device(tmp_path, size, first, then):
    job = job_on(first, tmp_path, size)
    trainer = job.trainer()
    trainer.pause.set()
    trainer.run_training()
    FoldJob(job.plans, job.preprocessed, job.configuration, job.fold, then)()
    assert read_checkpoint(job.folder / "checkpoint_final.pth")["init_args"]["schedule"]["steps"] == 6


@pytest.mark.parametrize("network", ["pelvic-unet", "resunet3d"])
def test_training_runs_under_ddp_with_synchronised_norms(tmp_path, network):
    job = job_on("cuda", tmp_path, network=network, batch_size=1)
    distributed.init_process_group("nccl", init_method=(tmp_path / "meeting").as_uri(), rank=0, world_size=1)
    try:
        job()
    finally:
        distributed.destroy_process_group()
    assert job.finished
