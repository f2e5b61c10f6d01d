"""Trains one narrow network, on voxels as coarse as will do, to draw what a fold ensemble draws."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.results import Evaluation
from nnunet_pelvic.files import new_file
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.inference.contour import Options, contour, find_scans
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.readiness import ready_for_use
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.inference.site_check import locate, other_site_by_anatomy
from nnunet_pelvic.model.folds import ALL
from nnunet_pelvic.model.plans import Plans
from nnunet_pelvic.model.provenance import same_dataset
from nnunet_pelvic.model.trained import Model, StageInfo
from nnunet_pelvic.preprocessing import BODY_MARGIN_MM
from nnunet_pelvic.scratch import scratch_folder
from nnunet_pelvic.structures.dataset_info import CaseInfo
from nnunet_pelvic.trainers.data.cases import TrainingCase, canonical_image
from nnunet_pelvic.trainers.finishing import make_ready
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.run import Run
from nnunet_pelvic.trainers.student import Fields, beliefs_on, spacings_that_keep, student_plans
from nnunet_pelvic.trainers.train import run_plans
from nnunet_pelvic.work import track

log = logging.getLogger(__name__)

MOST_WIDTH = 16
SHAPE_PATIENTS = 3  # on whom the spacing is chosen
COMPARED_PATIENTS = 10  # of the training ones, where there are no others
MEAN_LOSS, WORST_LOSS = 0.01, 0.02  # in DSC
FIRST_SHARE = 0.5  # of the time, so that a second student can be trained if the first fails


@dataclass(frozen=True)
class Distillation:
    """Attributes:
    evaluation: It scores the ensemble and the student.
    held_out: Whether its patients were new to both.
    loss: How much lower the student's mean DSC is, by structure.
    """

    student: Path
    evaluation: Evaluation = field(repr=False)
    held_out: bool
    loss: dict[str, float] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        losses = list(self.loss.values())
        return bool(losses) and fmean(losses) <= MEAN_LOSS and max(losses) <= WORST_LOSS

    @property
    def verdict(self) -> str:
        if not self.loss:
            return "The student could not be compared with the ensemble: the patients have none of its structures."
        worst = max(self.loss, key=self.loss.__getitem__)
        change = f"{-fmean(self.loss.values()):+.3f} DSC on average, and {-self.loss[worst]:+.3f} for {worst}"
        if self.passed:
            return f"The student passes its check: {change}."
        return f"The student FAILS its check: {change}. Use the ensemble, or distil for longer."


def distill(
    model: Path | str,
    *,
    unlabelled: Path | None = None,
    test: Path | None = None,
    width: int | None = None,
    minutes: float | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Distillation:
    """The model's dataset must be in ``nnUNet_raw``. If the first student fails its check, a larger one is trained.

    Args:
        unlabelled: More CTs of the same site, which need no contours.
        test: Contoured patients to compare the two on; by default the dataset's held-out ones, or else training ones.
        width: The student's features at the first level; by default the ensemble's, and 16 at most.
        minutes: How long training may take. The ensemble's own contouring, and the comparison, come on top.
    """
    options = Options(device=device, force=True)
    teacher = load_model(model)
    info = teacher.coarse.info
    raw = paths.root("nnUNet_raw") / info.plans.dataset_name
    if not info.is_ours or not raw.exists() or not same_dataset(Dataset(raw).json, teacher.dataset_json):
        raise InputError(f"{raw} is not the dataset that `train` made {model} from. Set nnUNet_raw to where that is.")
    dataset = Dataset(raw)
    held_out = test or (raw / paths.HELD_OUT if (raw / paths.HELD_OUT).exists() else None)
    patients = held_out or raw / paths.TRAINING_IMAGES
    compared = [scan.name for scan in find_scans(patients, options)][: None if held_out else COMPARED_PATIENTS]
    teacher = ready_for_use(teacher, [], options)
    lessons = _Lessons(dataset, Segmenter(teacher, options))
    candidates = _candidates(lessons, width)

    with scratch_folder() as scratch:
        contour(patients, teacher, scratch / "ensemble", options, only=compared)
        for turn, plans in enumerate(candidates):
            extra = lessons.of_unlabelled(unlabelled, plans, scratch) if unlabelled else {}
            seen = tuple(sorted({*plans.ours.inherited_scans, *extra}))
            plans = plans.changed(origin=plans.ours.changed(inherited_scans=seen))
            share = 1 if len(candidates) == 1 else 1 - FIRST_SHARE if turn else FIRST_SHARE
            student = lessons.teach(plans, list(extra.values()), minutes and minutes * share, overwrite=overwrite)
            contour(patients, student, scratch / f"student_{turn}", options, only=compared)
            evaluation = evaluate(
                held_out or raw / paths.TRAINING_LABELS,
                [scratch / "ensemble", scratch / f"student_{turn}"],
                student / "comparison",
                protocol=teacher.protocol,
                names=["ensemble", "student"],
                skip_unpredicted=not held_out,
                metrics_only=True,
                overwrite=True,
            )
            result = Distillation(student, evaluation, bool(held_out), _loss(evaluation))
            log.info("%s", result.verdict)
            if result.passed:
                break
    for folder in lessons.written:
        shutil.rmtree(folder)
    return result


def _loss(evaluation: Evaluation) -> dict[str, float]:
    scores: dict[tuple[str, str], list[float]] = {}
    for row in evaluation.scores:
        scores.setdefault((row.structure, row.model), []).append(row["dsc"])
    names = dict.fromkeys(name for name, _ in scores)
    return {name: fmean(scores[name, "ensemble"]) - fmean(scores[name, "student"]) for name in names}


class _Lessons:
    """What the teacher says of the dataset's patients."""

    def __init__(self, dataset: Dataset, teacher: Segmenter) -> None:
        self.dataset, self.teacher = dataset, teacher
        self.written: set[Path] = set()  # folders of beliefs, which stay until the end, so that a run can resume
        self.of_case = lru_cache(SHAPE_PATIENTS)(self._of_case)

    def _of_case(self, name: str) -> Fields:
        return self._of_patient(Patient(read_volume(self.dataset.raw / paths.image_file(name))))

    def _of_patient(self, patient: Patient) -> Fields:
        return {sighting.name: sighting.field for sighting in self.teacher(patient.ct, patient.body)}

    def _write(self, fields: Fields, grid: Grid, file: Path) -> None:
        beliefs = [np.round(255 * beliefs_on(fields[name], grid)) for name in self.dataset.info.protocol.names]
        with new_file(file, overwrite=True) as partial:
            np.save(partial, np.array(beliefs, np.uint8))

    def teach(self, plans: Plans, extra: Sequence[TrainingCase], minutes: float | None, *, overwrite: bool) -> Path:
        """Returns the student's folder."""
        self.dataset.preprocess(plans)
        name = f"beliefs-{self.teacher.model.identity.digest}"
        folders = [self.dataset.preprocessed / plans.configuration(key).data_identifier for key in plans.configurations]
        self.written |= {folder / name for folder in folders}
        for case in track(self.dataset.info.cases, "Asking the ensemble", len(self.dataset.info.cases)):
            for folder in (folder for folder in folders if not (folder / name / f"{case}.npy").exists()):
                stored = infer_dataset_class(str(folder))(str(folder))
                if case in stored.identifiers:
                    data, _, _, properties = stored.load_case(case)
                    image, _ = canonical_image(data, properties, plans.transpose_backward)
                    self._write(self.of_case(case), image.grid, folder / name / f"{case}.npy")
        run = Run(beliefs=name, unlabelled=tuple(extra))
        device = self.teacher.settings.device
        student = run_plans(
            self.dataset, plans, [ALL], run, minutes=minutes, began=time.monotonic(), device=device, overwrite=overwrite
        )
        make_ready(student, minutes=minutes, device=device)
        return student

    def of_unlabelled(self, source: Path, plans: Plans, folder: Path) -> dict[str, TrainingCase]:
        """By the digest of their scan."""
        model = self.teacher.model
        student = replace(
            model.coarse, info=StageInfo.model_validate(model.coarse.info.model_dump() | {"plans": plans})
        )
        scans = find_scans(source, Options())
        cases = {}
        for index, scan in enumerate(track(scans, "Asking the ensemble of unlabelled CTs", len(scans))):
            try:
                patient = Patient(scan.ct().evened())
                reason = other_site_by_anatomy(locate(model.profile, patient))
                if reason:
                    raise InputError(f"It seems to show another body site: {reason}.")
            except InputError as error:
                log.warning("%s is left out. %s", scan.name, error)
                continue
            image = self.teacher.prepare(student, patient.ct, patient.body.padded_box(BODY_MARGIN_MM))
            nothing = np.zeros(image.grid.shape, np.uint8)
            unknown = CaseInfo(unknown=model.protocol.names)
            case = TrainingCase.write(
                folder / f"unlabelled_{index}", image, nothing, patient.body, self.dataset.info, unknown
            )
            beliefs = folder / f"unlabelled_{index}_beliefs.npy"
            self._write(self._of_patient(patient), image.grid, beliefs)
            cases[scan_digest(patient.ct)] = replace(case, beliefs=beliefs)
        return cases


def _candidates(lessons: _Lessons, width: int | None) -> list[Plans]:
    """The quickest student that may do; and then one on finer voxels or, where there are none, a wider one."""
    teacher: Model = lessons.teacher.model
    info, protocol = teacher.coarse.info, teacher.protocol
    patients = [lessons.of_case(name) for name in islice(lessons.dataset.info.cases, SHAPE_PATIENTS)]
    names = [name for name in protocol.names if not (protocol.refine and name in protocol.refine.structures)]
    own = np.take(info.configuration.spacing, info.plans.transpose_backward)
    spacings = list(islice(spacings_that_keep(patients, names, own.tolist()), 2))
    narrow = width or min(MOST_WIDTH, info.width)
    designs = [(spacing, narrow) for spacing in spacings]
    if len(designs) == 1 and width is None and narrow < info.width:
        designs.append((spacings[0], min(2 * narrow, info.width)))
    candidates = []
    for suffix, (spacing, features) in zip(("Student", "LargerStudent"), designs, strict=False):
        # Students of one spacing share their data, and so the ensemble's beliefs.
        plans = lessons.dataset.plans_like(teacher, "Student" if spacing is designs[0][0] else suffix)
        candidates.append(student_plans(plans, spacing, features).changed(plans_name=info.plans.plans_name + suffix))
    return candidates
