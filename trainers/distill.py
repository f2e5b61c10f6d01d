"""Trains one narrow network to do what a fold ensemble does."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.find import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.results import Evaluation
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.inference.contour import Options, contour, find_scans
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.inference.site_check import locate, other_site_by_anatomy
from nnunet_pelvic.model.folds import ALL
from nnunet_pelvic.model.plans import Architecture, Plans
from nnunet_pelvic.model.provenance import same_dataset
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.networks.architecture import narrowed
from nnunet_pelvic.preprocessing import BODY_MARGIN_MM
from nnunet_pelvic.scratch import scratch_folder
from nnunet_pelvic.structures.dataset_info import CaseInfo
from nnunet_pelvic.trainers.data.cases import TrainingCase
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.run import Run
from nnunet_pelvic.trainers.train import run_plans
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)

WIDTH = 8


@dataclass(frozen=True)
class Distillation:
    """`evaluation` scores the ensemble and the student; `held_out` says whether its patients were new to both."""

    student: Path
    evaluation: Evaluation = field(repr=False)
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
    began = time.monotonic()
    teacher = load_model(model)
    raw = paths.root("nnUNet_raw") / teacher.coarse.info.plans.dataset_name
    if not raw.exists() or not same_dataset(Dataset(raw).json, teacher.dataset_json):
        raise InputError(f"{raw} is not the dataset that {model} was trained on. Set nnUNet_raw to where that is.")
    dataset = Dataset(raw)
    plans = _narrowed(dataset.plans_like(teacher, "Student"), width)
    held_out = test or (raw / "held_out" if (raw / "held_out").exists() else None)
    options = Options(device=device, force=True)
    patients = held_out or raw / "imagesTr"
    compared = [scan.name for scan in find_scans(patients, options)][: None if held_out else 5]

    with scratch_folder() as scratch:
        extra = _unlabelled_cases(unlabelled, teacher, dataset, scratch) if unlabelled else {}
        seen = tuple(sorted({*plans.ours.inherited_scans, *extra}))
        plans = plans.changed(origin=plans.ours.changed(inherited_scans=seen))
        run = Run(teacher=Path(model).absolute(), unlabelled=tuple(extra.values()))
        student = run_plans(
            dataset, plans, [ALL], run, minutes=minutes, began=began, device=device, overwrite=overwrite
        )
        outputs = {"ensemble": teacher, "student": load_model(student)}
        for name, contender in outputs.items():
            contour(patients, contender, scratch / name, options, only=compared)
        evaluation = evaluate(
            held_out or raw / "labelsTr",
            [scratch / name for name in outputs],
            student / "comparison",
            protocol=teacher.protocol,
            names=list(outputs),
            skip_unpredicted=not held_out,
            metrics_only=True,
            overwrite=True,
        )
    return Distillation(student, evaluation, bool(held_out))


def _narrowed(plans: Plans, width: int) -> Plans:
    configurations = {}
    for name in plans.configurations:
        configuration = plans.configuration(name)
        architecture = Architecture.model_validate(narrowed(configuration.architecture.to_dict(), width))
        configurations[name] = configuration.changed(architecture=architecture)
    return plans.with_configurations(configurations)


def _unlabelled_cases(source: Path, teacher: Model, dataset: Dataset, folder: Path) -> dict[str, TrainingCase]:
    """By the digest of their scan."""
    scans = find_scans(source, Options())

    def prepare(scan: CaseSource) -> tuple[str, TrainingCase]:
        ct = scan.ct().evened()
        patient = Patient(ct)
        body = patient.body
        reason = other_site_by_anatomy(locate(teacher.profile, patient))
        if reason:
            raise InputError(f"It seems to show another body site: {reason}.")
        image = Segmenter(teacher).prepare(teacher.coarse, ct, body.padded_box(BODY_MARGIN_MM))
        nothing = np.zeros(image.grid.shape, np.uint8)
        stem = folder / f"unlabelled_{scans.index(scan)}"
        unknown = CaseInfo(unknown=teacher.protocol.names)
        return scan_digest(ct), TrainingCase.write(stem, image, nothing, body, dataset.info, unknown)

    cases = []
    for scan, case in each(prepare, scans, "Reading unlabelled CTs"):
        if isinstance(case, InputError):
            log.warning("%s is left out. %s", scan.name, case)
        else:
            cases.append(case)
    return dict(cases)
