"""Trains one narrow network to do what a fold ensemble does."""

import itertools
import logging
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.find import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.results import Evaluation
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.volume import AIR_HU
from nnunet_pelvic.inference.contour import Options, contour, find_scans
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.quality import other_site_by_shape
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.torch_backend import for_prediction
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.networks.architecture import narrowed
from nnunet_pelvic.preprocessing import BODY_MARGIN_MM, REFINE_CONFIGURATION
from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.data.cases import TrainingCase
from nnunet_pelvic.trainers.data.patches import Batch
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.train import run_plans
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)

WIDTH = 8
CONTOUR_SHARE = 0.5  # of the target, where there are contours; the teacher's probability is the rest


@dataclass(frozen=True)
class Distillation:
    """`evaluation` scores the ensemble and the student; `held_out` says whether its patients were new to both."""

    student: Path
    evaluation: Evaluation
    held_out: bool


def distill(
    model: Path | str,
    *,
    unlabelled: Path | None = None,
    test: Path | None = None,
    width: int = WIDTH,
    minutes: float | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Distillation:
    """The model's dataset must be in ``nnUNet_raw``. The student has the same design, preprocessing and tiles.

    Args:
        unlabelled: More CTs of the same site, which need no contours.
        test: Contoured patients to compare the two on; by default the dataset's held-out ones, or else training ones.
        width: The student's features at the first level; the other levels shrink in proportion.
        minutes: How long training may take. The comparison comes on top.
    """
    began, teacher = time.monotonic(), load_model(model)
    raw = paths.root("nnUNet_raw") / teacher.coarse.info.plans["dataset_name"]
    if not raw.exists() or (dataset := Dataset(raw)).json != teacher.dataset_json:
        raise InputError(f"{raw} is not the dataset that {model} was trained on. Set nnUNet_raw to where that is.")
    plans = dataset.plans_like(teacher, "Student")
    for configuration in plans["configurations"].values():
        configuration["architecture"] = narrowed(configuration["architecture"], width)
    held_out = test or (raw / "held_out" if (raw / "held_out").exists() else None)
    options = Options(device=device, force=True)
    patients = held_out or raw / "imagesTr"
    compared = [scan.name for scan in find_scans(patients, options)][: None if held_out else 5]

    with tempfile.TemporaryDirectory(dir=dataset.preprocessed, ignore_cleanup_errors=True) as scratch:
        extra = _unlabelled_cases(unlabelled, teacher, dataset, Path(scratch)) if unlabelled else []
        prepare = partial(_learn_from, teacher, extra)
        student = run_plans(
            dataset, plans, ["all"], prepare, minutes=minutes, began=began, device=device, overwrite=overwrite
        )
        outputs = {"ensemble": teacher, "student": load_model(student)}
        for name, contender in outputs.items():
            contour(patients, contender, Path(scratch, name), options, only=compared)
        evaluation = evaluate(
            held_out or raw / "labelsTr",
            [Path(scratch, name) for name in outputs],
            student / "comparison",
            protocol=teacher.protocol,
            names=list(outputs),
            skip_unpredicted=not held_out,
            metrics_only=True,
            overwrite=True,
        )
    return Distillation(student, evaluation, bool(held_out))


def _unlabelled_cases(source: Path, teacher: Model, dataset: Dataset, folder: Path) -> list[TrainingCase]:
    scans = find_scans(source, Options())

    def prepare(scan: CaseSource) -> TrainingCase:
        ct = scan.ct()
        ct = ct.on(ct.grid.even(), outside=AIR_HU)
        if reason := other_site_by_shape(body := body_mask(ct), teacher):
            raise InputError(f"It seems to show another body site: {reason}.")
        image = Segmenter(teacher).prepare(teacher.coarse, ct, body.padded_box(BODY_MARGIN_MM))
        nothing, stem = np.zeros(image.grid.shape, np.uint8), folder / f"unlabelled_{scans.index(scan)}"
        return TrainingCase.write(stem, image, nothing, body, dataset.info, teacher.protocol.names)

    cases = []
    for scan, case in each(prepare, scans, "Reading unlabelled CTs"):
        if isinstance(case, InputError):
            log.warning("%s is left out. %s", scan.name, case)
        else:
            cases.append(case)
    return cases


def _learn_from(teacher: Model, extra: list[TrainingCase], trainer: MaskedTrainer) -> None:
    """The folds take turns to teach, which on average is the ensemble, at the cost of one."""
    fine = teacher.fine if trainer.configuration_name == REFINE_CONFIGURATION else None
    networks = map(for_prediction, (fine or teacher.coarse).networks())
    turns = itertools.cycle([n.to(trainer.device, memory_format=torch.channels_last_3d) for n in networks])  # type: ignore[call-overload]
    outputs = [teacher.protocol.names.index(name) for name in trainer.names]

    @torch.no_grad()
    def teach(batch: Batch) -> Batch:
        with trainer.mixed_precision(batch["data"]):
            belief = next(turns)(batch["data"])[:, outputs].float().sigmoid()
        target = torch.lerp(belief, batch["target"].float(), CONTOUR_SHARE * batch["mask"])
        return Batch(data=batch["data"], target=target, mask=torch.ones_like(batch["mask"]))

    trainer.recipe = trainer.recipe.model_copy(update={"optimiser": "muon"})
    trainer.optimizer, _ = trainer.configure_optimizers()
    trainer.teach, trainer.extra_cases = teach, [] if fine else extra
