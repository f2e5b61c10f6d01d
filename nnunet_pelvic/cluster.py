"""Runs jobs as a Slurm array, or side by side on this machine's GPUs, through submitit."""

import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from nnunet_pelvic.errors import InputError, name_some

log = logging.getLogger(__name__)
R = TypeVar("R")

MAX_REQUEUES = 1000
LOCAL_LIMIT_MINUTES = 365 * 24 * 60
LONGEST_POLL_SECONDS = 60

DEFAULTS = {"cpus-per-task": "4", "mem": "32G", "gpus-per-node": "1"}
RIVALS = {  # options that sbatch refuses beside a default, or that ask for the same thing
    "cpus-per-task": {"cpus-per-gpu"},
    "mem": {"mem-per-cpu", "mem-per-gpu"},
    "gpus-per-node": {"gres", "gpus", "gpus-per-task"},
}
RESERVED = {  # submitting, following and resuming the jobs depend on these
    "array", "clusters", "error", "job-name", "no-requeue", "nodes", "ntasks", "ntasks-per-node", "output", "parsable",
    "quiet", "signal", "test-only", "time", "wait", "wrap",
}  # fmt: skip


@dataclass(frozen=True)
class Slurm:
    """Attributes:
    minutes: Each job's time limit. A training job saves itself shortly before it, and is queued again.
    options: ``sbatch``'s long options, without their dashes; "" for one that takes no value. They override `DEFAULTS`.
    """

    minutes: int = 24 * 60
    options: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, value in self.options.items():
            if not re.fullmatch(r"[a-z][a-z-]+", key) or not value.isprintable():
                raise InputError(f"{f'{key}={value}'!r} is not an sbatch option. Write it like partition=gpu.")
            if key in RESERVED:
                remedy = "Use --slurm-minutes" if key == "time" else "Leave it out"
                raise InputError(f"The sbatch option {key} cannot be changed with --slurm-option. {remedy}.")

    @classmethod
    def from_text(cls, minutes: int, options: Sequence[str]) -> Self:
        """`options` are written ``key=value``, or ``key`` alone."""
        parts = (option.partition("=") for option in options)
        return cls(minutes, {key.strip().lstrip("-").replace("_", "-"): value.strip() for key, _, value in parts})

    def requests(self, *, gpu: bool) -> dict[str, str | bool]:
        """The options for ``sbatch``, defaults included."""
        defaults = {key: value for key, value in DEFAULTS.items() if not RIVALS[key] & self.options.keys()}
        if not gpu:
            defaults.pop("gpus-per-node", None)
        return {key: value or True for key, value in {"requeue": "", **defaults, **self.options}.items()}


def require_slurm(folder: Path) -> None:
    """Refuse if jobs cannot be submitted, or if earlier ones still work for `folder`. Call it before long work."""
    if missing := [program for program in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(program)]:
        raise InputError(f"{missing[0]} is not on the PATH. Run this on a Slurm login node, or leave --slurm out.")
    _check(folder)
    try:
        earlier = " ".join(array for array, name in _queue().items() if name == _job_name(folder))
    except subprocess.CalledProcessError as error:
        raise InputError(f"Slurm does not answer ({error.stderr.strip()}). Run this where squeue works.") from error
    if earlier:
        raise InputError(f"Slurm still has jobs for {folder.parent}. Wait for them, or run `scancel {earlier}`.")


def run_on_slurm(jobs: Sequence[Callable[[], R]], folder: Path, slurm: Slurm, *, gpu: bool) -> list[R]:
    """Submit one array and wait for it; Ctrl-C cancels it. `folder` must be on a file system that the nodes share."""
    import submitit

    require_slurm(folder)
    logs = _new_logs(folder)
    executor = submitit.SlurmExecutor(logs, max_num_timeout=MAX_REQUEUES)
    executor.update_parameters(
        job_name=_job_name(folder),
        time=slurm.minutes,
        signal_delay_s=min(120, 15 * slurm.minutes),
        wckey=None,
        # Since Slurm 22.05, srun does not inherit this from sbatch.
        setup=['[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'],
        additional_parameters=slurm.requests(gpu=gpu),
    )
    try:
        submitted = executor.submit_array(list(jobs))
    except RuntimeError as error:
        shutil.rmtree(logs)
        asked = " ".join(f"{key}={value}" for key, value in slurm.requests(gpu=gpu).items() if value is not True)
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Slurm took no job with {asked} ({cause}). Change that with --slurm-option.") from error
    array = submitted[0].job_id.partition("_")[0]
    log.info("Waiting for Slurm job %s. Its logs are in %s.", array, logs)
    try:
        _wait_for(array)
    except KeyboardInterrupt:
        subprocess.run(["scancel", array], check=False)
        raise
    logs.touch()  # makes NFS look at the folder again
    return _results(submitted)


def run_on_gpus(jobs: Mapping[str, Callable[[], R]], folder: Path) -> list[R]:
    """One process for each entry, which sees only the GPU that its key names."""
    import submitit

    _check(folder)
    logs, submitted = _new_logs(folder), []
    log.info("Working on %d GPUs. The logs are in %s.", len(jobs), logs)
    try:
        for gpu, job in jobs.items():
            # Set before Python starts, since CUDA reads it only once, and loading the job may start CUDA.
            python = shlex.join(["env", f"CUDA_VISIBLE_DEVICES={gpu}", sys.executable])
            executor = submitit.LocalExecutor(logs, python=python)
            executor.update_parameters(timeout_min=LOCAL_LIMIT_MINUTES)
            submitted.append(executor.submit(job))
        for lane in submitted:
            lane.wait()
    finally:
        for lane in submitted:
            lane.cancel()
    return _results(submitted)


@contextmanager
def requeue_postponed(notify: Callable[[], None]) -> Iterator[None]:
    """In this block, the time-limit signal only calls `notify`. The job is queued again when the block ends.

    submitit would otherwise stop the job wherever the signal finds it, such as halfway through an optimiser step.
    """
    if os.environ.get("SUBMITIT_EXECUTOR") != "slurm":
        yield
        return
    import submitit

    number, caught = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"], False

    def catch(*_: object) -> None:
        nonlocal caught
        caught = True
        notify()

    requeue = signal.signal(number, catch)
    try:
        yield
    finally:
        signal.signal(number, requeue)
    if caught:
        signal.raise_signal(number)


def _check(folder: Path) -> None:
    if re.search(r"[%\\\x00-\x1f]", folder.absolute().as_posix()):
        raise InputError(
            f"{str(folder)!r} has a %, a backslash or a line break in its path, which Slurm and submitit misread. "
            "Use another folder."
        )


def _new_logs(folder: Path) -> Path:
    """A folder for each run, since job numbers come round again, and an old result would pass for a new one."""
    folder.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder))


def _job_name(folder: Path) -> str:
    return f"nnunet-pelvic-{zlib.crc32(bytes(folder.resolve())):08x}"


def _queue() -> dict[str, str]:
    """The names of this user's unfinished jobs, by array number."""
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--me", "--all", "--noheader", "--format=%F %j"]
    listed = subprocess.run(command, env=unfiltered, capture_output=True, text=True, errors="replace", check=True)
    return dict(line.partition(" ")[::2] for line in listed.stdout.splitlines())


def _wait_for(array: str) -> None:
    """submitit asks sacct, and so waits for ever for a killed job where Slurm keeps no accounts."""
    began = time.monotonic()
    while True:
        time.sleep(min(0.5 + (time.monotonic() - began) / 20, LONGEST_POLL_SECONDS))
        try:
            if array not in _queue():
                return
        except subprocess.CalledProcessError as error:
            log.warning("Slurm does not answer (%s). Still waiting.", error.stderr.strip())


def _failure(job: Any) -> str | None:
    if not job.paths.result_pickle.exists():
        return "it was cancelled, or ran out of memory or time"
    if (error := job.exception()) is None:
        return None
    return next(reversed(re.findall(r"^[\w.]*?(\w*(?:Error|Exception)\b.*)", str(error), re.M)), "it raised an error")


def _results(ended: Sequence[Any]) -> list[Any]:
    if failed := {job.paths.stderr: cause for job in ended if (cause := _failure(job))}:
        cause = next(iter(failed.values())).removeprefix("InputError: ").rstrip(".")
        raise InputError(
            f"{len(failed)} of {len(ended)} jobs failed ({cause}). Read {name_some(failed)}, and run this again."
        )
    return [job.result() for job in ended]
