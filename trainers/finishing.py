"""The last step of training: the model is compiled for the CPU, and checked on its own patients."""

import logging
from functools import partial
from pathlib import Path

from nnunet_pelvic.cluster import Slurm, run_on_slurm
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.inference import readiness
from nnunet_pelvic.inference.proving import CHECK_SECONDS, Check
from nnunet_pelvic.inference.segment import Settings
from nnunet_pelvic.model.folds import CHECKPOINT, asked_folds, folds_with
from nnunet_pelvic.model.reading import read_model

log = logging.getLogger(__name__)

LEAST_HEAVY_MINUTES = 60  # a full-size model takes about ten minutes to compile
FINISHING_SHARE = 0.02  # of a timed run; half of it for the exact contours of the check


def finishing_seconds(minutes: float | None) -> float:
    return 2 * CHECK_SECONDS if minutes is None else min(2 * CHECK_SECONDS, 60 * minutes * FINISHING_SHARE)


def make_ready(model: Path, *, minutes: float | None, device: str | None, slurm: Slurm | None = None) -> None:
    """While other commands are still training folds of it, that is left to the last of them."""
    if not set(asked_folds(model) or ()) <= set(folds_with(model, CHECKPOINT)):
        return
    is_trial = minutes is not None and minutes < LEAST_HEAVY_MINUTES
    job = partial(_compile, model, finishing_seconds(minutes) / 2, device, is_trial)
    try:
        if slurm is None:
            job()
        elif readiness.is_due(read_model(model)):
            run_on_slurm([job], model / "jobs", slurm, gpu=device != "cpu")
    except (InputError, RuntimeError, MemoryError) as error:
        log.warning("%s is trained, but could not be compiled (%s). `contour` will try again.", model, error)


def _compile(folder: Path, seconds: float, device: str | None, is_trial: bool) -> None:
    model = read_model(folder)
    if is_trial and model.is_heavy:
        log.info("Compiling for the CPU would outlast so short a run, and is left to the first `contour`.")
        return
    readiness.made_ready(model, Check(readiness.dataset_scans(model), seconds, force=True), Settings(device=device))
