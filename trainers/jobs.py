"""One fold of one stage, as a job that can run here, on another GPU or on Slurm, and resume."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nnunet_pelvic.cluster import requeue_postponed
from nnunet_pelvic.model.folder import CHECKPOINT
from nnunet_pelvic.model.torch_backend import choose_device
from nnunet_pelvic.networks.architecture import CLASSES
from nnunet_pelvic.plans.planner import CONFIGURATION
from nnunet_pelvic.trainers.adoption import model_folder
from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.pelvic import PelvicSATrainer
from nnunet_pelvic.trainers.resunet import ResUNet3DTrainer

VALIDATION_SHARE, VALIDATION_SECONDS = 0.08, 300.0  # what a timed fold leaves for scoring its held-out patients
LEAST_SHARE = 0.5  # of its even share of the time, which a fold gets however long the earlier steps took


def trainer_for(plans: dict[str, Any]) -> type[MaskedTrainer]:
    network = plans["configurations"][CONFIGURATION]["architecture"]["network_class_name"]
    return {CLASSES[trainer.network_name]: trainer for trainer in (PelvicSATrainer, ResUNet3DTrainer)}[network]


@dataclass
class FoldJob:
    """Attributes:
    seconds: How long the fold trains, over all its restarts; by default, as long as the recipe's epochs take.
    prepare: Called with the trainer once its network exists, and before any checkpoint is loaded.
    """

    plans: dict[str, Any]
    preprocessed: Path
    configuration: str
    fold: int | str
    device: str | None = None
    seconds: float | None = None
    prepare: Callable[[MaskedTrainer], None] | None = None

    @property
    def folder(self) -> Path:
        return model_folder(trainer_for(self.plans).__name__, self.plans, self.configuration) / f"fold_{self.fold}"

    @property
    def finished(self) -> bool:
        validated = self.fold == "all" or (self.folder / "validation" / "summary.json").exists()
        return validated and (self.folder / CHECKPOINT).exists()

    def __call__(self, deadline: float | None = None) -> None:
        """`deadline`, by `time.monotonic`, is when the fold must be trained and scored."""
        torch.backends.cudnn.benchmark = True
        dataset_json = json.loads((self.preprocessed / "dataset.json").read_bytes())
        with contextlib.redirect_stdout(sys.stderr):  # the model folder is to be the last line of standard output
            trainer = trainer_for(self.plans)(
                self.plans, self.configuration, self.fold, dataset_json, choose_device(self.device)
            )
            trainer.schedule.seconds = self.seconds
            if deadline is not None and self.seconds is not None:
                reserve = 0 if self.fold == "all" else min(VALIDATION_SHARE * self.seconds, VALIDATION_SECONDS)
                trainer.schedule.seconds, trainer.schedule.deadline = LEAST_SHARE * self.seconds, deadline - reserve
            trainer.initialize()
            if self.prepare:
                self.prepare(trainer)
            if saved := [f for name in (CHECKPOINT, "checkpoint_latest.pth") if (f := self.folder / name).exists()]:
                trainer.load_checkpoint(str(saved[0]))
            if not (self.folder / CHECKPOINT).exists():
                with requeue_postponed(trainer.pause.set):
                    trainer.run_training()
            trainer.perform_actual_validation(deadline=deadline)

    def checkpoint(self) -> Any:
        """submitit calls this near the job's time limit, once the trainer has saved, and queues what it returns."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def run_in_turn(jobs: Sequence[FoldJob], seconds: float | None) -> None:
    """Run jobs one after another, each with an even share of the time that is left."""
    end = time.monotonic() + (seconds or 0)
    for done, job in enumerate(jobs):
        now = time.monotonic()
        job(None if seconds is None else now + (end - now) / (len(jobs) - done))
