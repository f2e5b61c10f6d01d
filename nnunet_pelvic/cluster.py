"""Runs jobs as a Slurm array, or side by side on this machine's GPUs, through submitit."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from nnunet_pelvic.errors import InputError

log = logging.getLogger(__name__)
R = TypeVar("R")

MAX_REQUEUES = 1000
LOCAL_LIMIT_MINUTES = 365 * 24 * 60


@dataclass(frozen=True)
class Slurm:
    """Attributes:
    minutes: Each job's time limit. A training job saves itself shortly before it, and is queued again.
    options: Any of ``sbatch``'s long options, without their dashes; they override the defaults.
    """

    minutes: int = 24 * 60
    options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_text(cls, minutes: int, options: Sequence[str]) -> Self:
        """`options` are written ``key=value``."""
        matches = [re.fullmatch(r"-*([a-z][a-z-]*)=(.+)", option) for option in options]
        if None in matches:
            raise InputError(f"{options[matches.index(None)]!r} is not an sbatch option. Write it like partition=gpu.")
        return cls(minutes, {match[1]: match[2] for match in matches if match})


def run_on_slurm(jobs: Sequence[Callable[[], R]], folder: Path, slurm: Slurm, *, gpu: bool) -> list[R]:
    """Submit one array and wait for it. `folder` must be on a file system that the nodes share."""
    import submitit

    options: dict[str, Any] = {"cpus-per-task": 4, "mem": "32G"} | ({"gpus-per-node": 1} if gpu else {})
    if {"gres", "gpus", "gpus-per-task"} & slurm.options.keys():
        options.pop("gpus-per-node", None)
    try:
        executor = submitit.SlurmExecutor(_checked(folder), max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(
            job_name="nnunet-pelvic",
            time=slurm.minutes,
            signal_delay_s=min(120, 15 * slurm.minutes),
            additional_parameters=options | dict(slurm.options),
        )
        submitted = executor.submit_array(list(jobs))
    except RuntimeError as error:
        raise InputError(
            f"Slurm took no job: {error}. Run this where sbatch works, and check --slurm-option."
        ) from error
    log.info("Waiting for Slurm jobs %s. Their logs are in %s.", ", ".join(job.job_id for job in submitted), folder)
    return _wait(submitted)


def run_on_gpus(jobs: Mapping[str, Callable[[], R]], folder: Path) -> list[R]:
    """One process for each entry, which sees only the GPU that its key names."""
    import submitit

    executor = submitit.LocalExecutor(_checked(folder))
    executor.update_parameters(timeout_min=LOCAL_LIMIT_MINUTES)
    submitted = [executor.submit(_on_gpu, gpu, job) for gpu, job in jobs.items()]
    log.info("Working on %d GPUs. The logs are in %s.", len(jobs), folder)
    try:
        return _wait(submitted)
    finally:
        for job in submitted:
            if not job.done():
                job.cancel()


def _on_gpu(gpu: str, job: Callable[[], R]) -> R:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    return job()


def _checked(folder: Path) -> Path:
    if "%" in str(folder):
        raise InputError(
            f"{folder} has a % in its path, which Slurm and submitit read as a pattern. Use another folder."
        )
    return folder


def _wait(submitted: Sequence[Any]) -> list[Any]:
    failed = [job for job in submitted if job.exception() is not None]
    if failed:
        cause = [line for line in str(failed[0].exception()).splitlines() if "Error" in line][-1:] or ["it was stopped"]
        logs = ", ".join(str(job.paths.stderr) for job in failed)
        raise InputError(
            f"{len(failed)} of {len(submitted)} jobs failed ({cause[0]}). Read {logs}, and run this again."
        )
    return [job.result() for job in submitted]
