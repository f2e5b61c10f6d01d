"""Plans, preprocesses and trains, in one call."""

import json
import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nnunet_pelvic import paths
from nnunet_pelvic.cluster import Slurm, require_slurm, run_on_gpus, run_on_slurm
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.model.torch_backend import choose_device
from nnunet_pelvic.plans.settings import Size
from nnunet_pelvic.structures.dataset_info import KEY
from nnunet_pelvic.trainers.adoption import model_folder
from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.fine_tuning import start_from
from nnunet_pelvic.trainers.jobs import FoldJob, run_in_turn, trainer_for
from nnunet_pelvic.trainers.preparation import Dataset

log = logging.getLogger(__name__)


def train(
    dataset_id: int,
    *,
    size: Size = "paper",
    folds: Sequence[int | str] = (),
    minutes: float | None = None,
    base: Path | str | None = None,
    device: str | None = None,
    slurm: Slurm | None = None,
    overwrite: bool = False,
) -> Path:
    """Returns the model folder. Run again, it goes on where it stopped.

    Args:
        folds: Fold numbers, or "all" for one model on every case; by default, every fold of the dataset.
        minutes: How long the whole call may take; on Slurm, how long each fold trains. The learning rate follows it.
        base: A model to fine-tune. Its network, size and preprocessing are kept, and so are the outputs it shares.
        device: A torch device; by default the GPUs, which share out the folds.
        overwrite: Whether to discard the model that is there.
    """
    began = time.monotonic()
    dataset = Dataset(paths.raw_dataset(dataset_id))
    chosen = _folds(folds, dataset)
    plans = dataset.plans_like(load_model(base), "Tuned") if base else dataset.plan(size)
    if plans[KEY]["size"] == "paper" and minutes is None and not slurm and choose_device(device).type == "cpu":
        log.warning("There is no GPU, and a full-size network takes months on a CPU. Consider --size small.")
    prepare = partial(start_from, Path(base).absolute()) if base else None
    return run_plans(
        dataset, plans, chosen, prepare, minutes=minutes, began=began, device=device, slurm=slurm, overwrite=overwrite
    )


def run_plans(
    dataset: Dataset,
    plans: dict[str, Any],
    folds: Sequence[int | str],
    prepare: Callable[[MaskedTrainer], None] | None,
    *,
    minutes: float | None,
    began: float,
    device: str | None,
    slurm: Slurm | None = None,
    overwrite: bool,
) -> Path:
    """Train every stage of these folds that is not finished. `minutes` count from `began`, by `time.monotonic`."""
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"--minutes is {minutes:g}. Give a time above zero, or leave it out.")
    gpus = [] if slurm else _gpus(device)
    folder = model_folder(trainer_for(plans).__name__, plans)
    if slurm:
        require_slurm(folder / "jobs")
    if overwrite:
        shutil.rmtree(folder, ignore_errors=True)
    elif (folder / "plans.json").exists() and json.loads((folder / "plans.json").read_bytes()) != plans:
        raise InputError(f"{folder} holds a model of other data or plans. Move it away, or pass --overwrite.")
    jobs = [
        FoldJob(plans, dataset.preprocessed, name, fold, device, prepare=prepare)
        for fold in folds
        for name in plans["configurations"]
    ]
    if not (jobs := [job for job in jobs if not job.finished]):
        log.warning("These folds are already trained, and stay as they are. Pass --overwrite to train them again.")
        return folder
    dataset.preprocess(plans)
    lanes = 1 if slurm else max(1, min(len(gpus), len(jobs)))
    for job in jobs:
        job.seconds = minutes and 60 * minutes / (1 if slurm else math.ceil(len(jobs) / lanes))
    left = minutes and 60 * minutes - (time.monotonic() - began)
    if slurm:
        run_on_slurm(jobs, folder / "jobs", slurm, gpu=device != "cpu")
    elif lanes > 1:
        run_on_gpus(
            {gpus[lane]: partial(run_in_turn, jobs[lane::lanes], left) for lane in range(lanes)}, folder / "jobs"
        )
    else:
        run_in_turn(jobs, left)
    return folder


def _folds(given: Sequence[int | str], dataset: Dataset) -> list[int | str]:
    if not given and len(dataset.folds) < 2:
        log.warning("One patient cannot be split into folds, so one model is trained on all of the data.")
        return ["all"]
    known: dict[str, int | str] = {str(fold): fold for fold in dataset.folds}
    known["all"] = "all"
    if unknown := [str(fold) for fold in given if str(fold) not in known]:
        raise InputError(f"{dataset.raw} has no fold {unknown[0]}. Choose from {', '.join(known)}.")
    return [known[fold] for fold in dict.fromkeys(map(str, given or dataset.folds))]


def _gpus(device: str | None) -> list[str]:
    """The GPUs to share out, as CUDA_VISIBLE_DEVICES names them."""
    if choose_device(device).type != "cuda":
        return []
    if choose_device(device).index:
        raise InputError(f"nnU-Net trains on the first visible GPU, not on {device}. Set CUDA_VISIBLE_DEVICES instead.")
    alone = ":" in (device or "") or os.name == "nt"  # submitit needs POSIX signals
    count = 1 if alone else torch.cuda.device_count()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
