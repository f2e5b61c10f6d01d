"""Plans, preprocesses and trains, in one call."""

import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

from nnunet_pelvic import paths
from nnunet_pelvic.cluster import Slurm, require_slurm, run_on_gpus, run_on_slurm
from nnunet_pelvic.errors import InputError, spoken
from nnunet_pelvic.files import exclusive, write_json
from nnunet_pelvic.model.folds import ALL, Effort, named, record_asked_folds
from nnunet_pelvic.model.plans import PLANS_FILE, Plans, read_json
from nnunet_pelvic.model.profile import FORMAT_VERSION as PROFILE_VERSION
from nnunet_pelvic.model.profile import PROFILE_FILE
from nnunet_pelvic.model.recipe import Size
from nnunet_pelvic.model.torch_backend import choose_device
from nnunet_pelvic.model.totalsegmentator import variant_named
from nnunet_pelvic.trainers.adoption import model_folder, recipe_for, stage_folder
from nnunet_pelvic.trainers.finishing import finishing_seconds, make_ready
from nnunet_pelvic.trainers.jobs import FoldJob, run_in_turn, trainer_for
from nnunet_pelvic.trainers.label_check import write_label_check
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.profiling import write_profile
from nnunet_pelvic.trainers.replacement import Destination, begin_replacement, finish_replacement, folds_to_replace
from nnunet_pelvic.trainers.run import Run
from nnunet_pelvic.trainers.transfer import read_base

log = logging.getLogger(__name__)


def train(
    dataset_id: int,
    *,
    size: Size | None = None,
    folds: Sequence[int | str] = (),
    minutes: float | None = None,
    base: Path | str | None = None,
    orientation: str | None = None,
    device: str | None = None,
    slurm: Slurm | None = None,
    overwrite: bool = False,
) -> Path:
    """Returns the model folder, ready for a CPU.

    Run again, it goes on where it stopped, and replaces folds that had a shorter run.

    Args:
        size: By default "full"; "paper" where an earlier release, whose default that was, began such a model.
        folds: Fold numbers, or "all" for one model on every case; by default, every fold of the dataset.
        minutes: How long all these folds may take; on Slurm, how long each one trains. The learning rate follows it.
        base: A model to fine-tune: one of ours, any of nnU-Net's for CT, or "totalsegmentator". Its network and
            preprocessing are kept, and so are the outputs that it shares. One of ours also keeps its size.
        orientation: How the training images of such a model were stored; needed if its reader ignores that.
        device: A torch device; by default the GPUs, which share out the folds.
        overwrite: Whether to train these folds again. They stay until their replacements are finished.
    """
    began = time.monotonic() - finishing_seconds(minutes)
    dataset = Dataset(paths.raw_dataset(dataset_id))
    chosen = _folds(folds, dataset)
    if base:
        base = Path(base) if variant_named(Path(base)) else Path(base).absolute()
        general = read_base(base, dataset.info.protocol)
        for note in general.notes:
            log.warning("%s: %s", base, note)
        plans = dataset.plans_like(general, "Tuned", size, orientation)
    else:
        plans = dataset.plan(size or _default_size(dataset))
    run = Run(base=Path(base) if base else None)
    model = run_plans(
        dataset, plans, chosen, run, minutes=minutes, began=began, device=device, slurm=slurm, overwrite=overwrite
    )
    label_check = dataset.preprocessed / f"{plans.plans_name}_label_check"
    if write_label_check(model, dataset.raw, dataset.info, label_check):
        log.info("The folds contradict some training contours, which may be wrong. See %s.", label_check)
    make_ready(model, minutes=minutes, device=device, slurm=slurm)
    return model


def run_plans(
    dataset: Dataset,
    plans: Plans,
    folds: Sequence[str],
    run: Run,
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
    trainer = trainer_for(plans)
    target = Destination(model_folder(trainer.__name__, plans), plans, dataset.json)
    plans = target.plans_with_earlier_scans()
    if slurm:
        require_slurm(target.folder / "jobs")
    gpus = [] if slurm else _gpus(device)
    if slurm or gpus:
        device = device or "cuda"  # a job that was given a GPU must fail, not turn to the CPU, if it cannot use it

    # Finished folds keep their share, so that the folds of one command are alike however often it is stopped.
    turns = 1 if slurm else _turns(len(folds) * len(plans.configurations), gpus)
    seconds = None if minutes is None else 60 * minutes / turns
    asked = Effort(recipe_for(plans, dataset.info, trainer.network_name).steps, seconds)

    with ExitStack() as locks:
        for fold in _folds_to_lock(target, folds):
            locks.enter_context(exclusive(target.folder / f"fold_{fold}"))
        replaced = folds_to_replace(target, folds, asked, overwrite=overwrite)
        jobs = []
        for fold in folds:
            model = begin_replacement(target, fold, asked) if fold in replaced else target.folder
            fold_run = replace(run, model=model, seconds=seconds)
            for name in plans.configurations:
                jobs.append(FoldJob(plans, dataset.preprocessed, name, _for_nnunet(fold), device, fold_run))
        jobs = [job for job in jobs if not job.finished]
        kept = [fold for fold in folds if fold not in replaced and all(str(job.fold) != fold for job in jobs)]
        if kept:
            log.warning(spoken(f"Already trained, and kept: {named(kept)}. Pass --overwrite to train those again."))

        record_asked_folds(target.folder, folds)
        if jobs:
            if plans.ours.size != "small" and minutes is None and not slurm and not gpus:
                log.warning("There is no GPU, and a full-size network takes months on a CPU. Consider `--size small`.")
            dataset.preprocess(plans)
            left = None if minutes is None else 60 * minutes - (time.monotonic() - began)
            _run_jobs(jobs, target.folder / "jobs", gpus, slurm, left)
        for fold in replaced:
            finish_replacement(target, fold)
        _bring_up_to_date(dataset, plans, target.folder)
    return target.folder


def _default_size(dataset: Dataset) -> Size:
    earlier = dataset.plans_of_model("paper")
    is_from_earlier_release = earlier is not None and earlier.ours.format_version == 1
    if is_from_earlier_release and dataset.plans_of_model("full") is None:
        log.info("Going on with the model of size paper that is there. For a new one, ask for the size full.")
        return "paper"
    return "full"


def _folds(given: Sequence[int | str], dataset: Dataset) -> list[str]:
    numbered = [str(fold) for fold in dataset.folds]
    if not given and len(numbered) < 2:
        log.warning("One patient cannot be split into folds, so one model is trained on all of the data.")
        return [ALL]
    chosen = list(dict.fromkeys(map(str, given))) or numbered
    for fold in chosen:
        if fold not in (*numbered, ALL):
            raise InputError(f"{dataset.raw} has no fold {fold}. Choose from {', '.join([*numbered, ALL])}.")
    return chosen


def _for_nnunet(fold: str) -> int | str:
    return fold if fold == ALL else int(fold)


def _folds_to_lock(target: Destination, folds: Sequence[str]) -> list[str]:
    """With other plans the data is made anew, so no other fold may be training on it."""
    if not target.holds_other_model:
        return sorted(folds)
    begun = [found.name.removeprefix("fold_") for found in target.folder.glob("fold_*/")]
    return sorted({*folds, *begun})


def _turns(jobs: int, gpus: Sequence[str]) -> int:
    """How many jobs run one after another."""
    return math.ceil(jobs / max(len(gpus), 1))


def _run_jobs(
    jobs: Sequence[FoldJob], logs: Path, gpus: Sequence[str], slurm: Slurm | None, left: float | None
) -> None:
    """`left` is what remains of the call's time, in seconds."""
    if slurm:
        run_on_slurm(jobs, logs, slurm, gpu=jobs[0].device != "cpu", resume=True)
        return
    if left is not None:
        left = min(left, _turns(len(jobs), gpus) * (jobs[0].run.seconds or 0))
    lanes = min(len(gpus), len(jobs))
    if lanes > 1:
        run_on_gpus({gpus[lane]: partial(run_in_turn, jobs[lane::lanes], left) for lane in range(lanes)}, logs)
    else:
        run_in_turn(jobs, left)


def _bring_up_to_date(dataset: Dataset, plans: Plans, model: Path) -> None:
    """Give a model from an earlier release the digests of its scans, and a profile in today's format."""
    for name in plans.configurations:
        folder = stage_folder(model, name)
        stored = Plans.read(folder / PLANS_FILE)
        origin = stored.ours.with_scans_of(plans.ours)
        if origin != stored.ours:
            write_json(folder / PLANS_FILE, stored.changed(origin=origin).to_dict())
    profile = model / PROFILE_FILE
    if profile.exists() and read_json(profile)["format_version"] >= PROFILE_VERSION:
        return
    log.info("Bringing the profile of %s up to date.", model)
    dataset.preprocess(plans)
    data = str(dataset.preprocessed / plans.configuration().data_identifier)
    write_profile(model, infer_dataset_class(data)(data), dataset.json, plans.transpose_backward)


def _gpus(device: str | None) -> list[str]:
    """The GPUs to share out, as CUDA_VISIBLE_DEVICES names them."""
    chosen = choose_device(device)
    if chosen.type != "cuda":
        return []
    if chosen.index:
        raise InputError(f"nnU-Net trains on the first visible GPU, not on {device}. Set CUDA_VISIBLE_DEVICES instead.")
    alone = ":" in (device or "") or os.name == "nt"  # submitit needs POSIX signals
    count = 1 if alone else torch.cuda.device_count()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
