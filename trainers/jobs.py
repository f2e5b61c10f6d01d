"""One fold of one stage, as a job that can run here, on another GPU or on Slurm, and resume."""

import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from nnunet_pelvic.cluster import requeue_postponed
from nnunet_pelvic.model.folds import ALL, CHECKPOINT, LATEST_CHECKPOINT
from nnunet_pelvic.model.plans import Plans, read_json
from nnunet_pelvic.model.provenance import DATASET_FILE
from nnunet_pelvic.model.torch_backend import choose_device
from nnunet_pelvic.networks.architecture import CLASSES
from nnunet_pelvic.trainers.adoption import model_folder, stage_folder
from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.pelvic import PelvicSATrainer
from nnunet_pelvic.trainers.resunet import ResUNet3DTrainer
from nnunet_pelvic.trainers.run import Run
from nnunet_pelvic.trainers.stock_unet import MaskedPlainTrainer, MaskedResidualTrainer


def trainer_for(plans: Plans) -> type[MaskedTrainer]:
    network = plans.configuration().architecture.network_class_name
    trainers = PelvicSATrainer, ResUNet3DTrainer, MaskedPlainTrainer, MaskedResidualTrainer
    return {CLASSES[trainer.network_name]: trainer for trainer in trainers}[network]


@dataclass(frozen=True)
class FoldJob:
    plans: Plans
    preprocessed: Path
    configuration: str
    fold: int | str
    device: str | None = None
    run: Run = field(default_factory=Run)

    @property
    def folder(self) -> Path:
        model = self.run.model or model_folder(trainer_for(self.plans).__name__, self.plans)
        return stage_folder(model, self.configuration) / f"fold_{self.fold}"

    @property
    def finished(self) -> bool:
        validated = self.fold == ALL or (self.folder / "validation" / "summary.json").exists()
        return validated and (self.folder / CHECKPOINT).exists()

    def trainer(self) -> MaskedTrainer:
        dataset_json = read_json(self.preprocessed / DATASET_FILE)
        device = choose_device(self.device)
        return trainer_for(self.plans).for_run(
            self.run, self.plans, self.configuration, self.fold, dataset_json, device
        )

    def __call__(self) -> None:
        torch.backends.cudnn.benchmark = True
        final, latest = self.folder / CHECKPOINT, self.folder / LATEST_CHECKPOINT
        with contextlib.redirect_stdout(sys.stderr):  # the model folder is to be the last line of standard output
            trainer = self.trainer()
            if final.exists():
                trainer.load_checkpoint(str(final))
            else:
                if latest.exists():
                    trainer.load_checkpoint(str(latest))
                with requeue_postponed(trainer.pause.set):
                    trainer.run_training()
            if final.exists():
                trainer.perform_actual_validation()


def run_in_turn(jobs: Sequence[FoldJob], seconds: float | None) -> None:
    """Run jobs one after another, each with an even share of the time that is left."""
    end = time.monotonic() + (seconds or 0)
    for done, job in enumerate(jobs):
        now = time.monotonic()
        deadline = None if seconds is None else now + (end - now) / (len(jobs) - done)
        replace(job, run=replace(job.run, deadline=deadline))()
