"""Runs jobs as a Slurm array, or side by side on this machine's GPUs, through submitit."""

import logging
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from nnunet_pelvic.errors import InputError, name_some

log = logging.getLogger(__name__)
R = TypeVar("R")

MAX_DAYS = 30  # that a job may run over all its restarts; a full-size fold takes five on one GPU
MAX_REQUEUES = 200
MAX_IDLE_RESTARTS = 3  # in a row, of a job that reaches its time limit with nothing to save
PROGRESS_LINE = re.compile(r"\bFold \w+\b.*")
LOCAL_LIMIT_MINUTES = 365 * 24 * 60
LONGEST_POLL_SECONDS = 30
LOG_TAIL_BYTES = 4096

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
        if self.minutes < 1:
            raise InputError(f"A time limit of {self.minutes} minutes is none. Give --slurm-minutes of 1 or more.")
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

    @property
    def most_requeues(self) -> int:
        return min(math.ceil(MAX_DAYS * 24 * 60 / self.minutes), MAX_REQUEUES)

    def requests(self, *, gpu: bool) -> dict[str, str | bool]:
        """The options for ``sbatch``, defaults included."""
        defaults = {key: value for key, value in DEFAULTS.items() if not RIVALS[key] & self.options.keys()}
        if not gpu:
            defaults.pop("gpus-per-node", None)
        return {key: value or True for key, value in {"requeue": "", **defaults, **self.options}.items()}


def require_slurm(folder: Path) -> None:
    """Refuse if jobs cannot be submitted, or if earlier ones still work for `folder`. Call it before long work."""
    for program in ("sbatch", "srun", "squeue", "scancel"):
        if not shutil.which(program):
            raise InputError(f"{program} is not on the PATH. Run this on a Slurm login node, or leave --slurm out.")
    _check(folder)
    try:
        earlier = " ".join(array for array, name in _queue().items() if name == _job_name(folder))
    except subprocess.CalledProcessError as error:
        raise InputError(f"Slurm does not answer ({error.stderr.strip()}). Run this where squeue works.") from error
    if earlier:
        raise InputError(f"Slurm still has jobs for {folder.parent}. Wait for them, or run `scancel {earlier}`.")


_saved_its_work = threading.Event()  # in a job: the time-limit signal came within `requeue_postponed`


@dataclass(frozen=True)
class _Resumable(Generic[R]):
    """A job that is queued again at its time limit, for as long as that gets it further."""

    job: Callable[[], R]
    idle_restarts: int = 0

    def __call__(self) -> R:
        return self.job()

    def checkpoint(self) -> Any:
        """submitit calls this at the signal, and queues what it returns."""
        from submitit.helpers import DelayedSubmission

        idle_restarts = 0 if _saved_its_work.is_set() else self.idle_restarts + 1
        if idle_restarts >= MAX_IDLE_RESTARTS:
            raise InputError(f"It reached its time limit {idle_restarts} times, to no avail. Raise --slurm-minutes")
        return DelayedSubmission(replace(self, idle_restarts=idle_restarts))


def run_on_slurm(
    jobs: Sequence[Callable[[], R]], folder: Path, slurm: Slurm, *, gpu: bool, resume: bool = False
) -> list[R]:
    """Submit one array and wait for it; Ctrl-C cancels it. `folder` must be on a file system that the nodes share.

    Args:
        resume: Whether the jobs save themselves at their time limit, through `requeue_postponed`, and can go on.
    """
    import submitit

    require_slurm(folder)
    logs = _new_logs(folder)
    executor = submitit.SlurmExecutor(logs, max_num_timeout=slurm.most_requeues)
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
        submitted = executor.submit_array([_Resumable(job) if resume else job for job in jobs])
    except RuntimeError as error:
        shutil.rmtree(logs)
        asked = " ".join(f"{key}={value}" for key, value in slurm.requests(gpu=gpu).items() if value is not True)
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Slurm took no job with {asked} ({cause}). Change that with --slurm-option.") from error
    array = submitted[0].job_id.partition("_")[0]
    log.info("Waiting for Slurm job %s. Its logs are in %s.", array, logs)
    try:
        _follow(logs, lambda: _has_ended(array))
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
        _follow(logs, lambda: all(lane.done() for lane in submitted))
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

    number = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
    caught = False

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
        _saved_its_work.set()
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


def _has_ended(array: str) -> bool:
    """submitit asks sacct, and so waits for ever for a killed job where Slurm keeps no accounts."""
    try:
        return array not in _queue()
    except subprocess.CalledProcessError as error:
        log.warning("Slurm does not answer (%s). Still waiting.", error.stderr.strip())
        return False


def _follow(logs: Path, have_ended: Callable[[], bool]) -> None:
    """Wait for the jobs, and repeat each one's latest line of progress."""
    began = time.monotonic()
    shown: dict[Path, str] = {}
    while True:
        time.sleep(min(0.5 + (time.monotonic() - began) / 20, LONGEST_POLL_SECONDS))
        ended = have_ended()
        for file in sorted(logs.glob("*_log.err")):
            line = _latest_progress(file)
            if line and line != shown.get(file):
                log.info("%s", line)
                shown[file] = line
        if ended:
            return


def _latest_progress(file: Path) -> str | None:
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - LOG_TAIL_BYTES, 0))
        lines = PROGRESS_LINE.findall(stream.read().decode(errors="replace"))
    return lines[-1].strip() if lines else None


def _failure(job: Any) -> str | None:
    if not job.paths.result_pickle.exists():
        return "it was cancelled, or ran out of memory or time"
    error = job.exception()
    if error is None:
        return None
    return next(reversed(re.findall(r"^[\w.]*?(\w*(?:Error|Exception)\b.*)", str(error), re.M)), "it raised an error")


def _results(ended: Sequence[Any]) -> list[Any]:
    causes = {job.paths.stderr: _failure(job) for job in ended}
    failed = {file: cause for file, cause in causes.items() if cause}
    if failed:
        cause = next(iter(failed.values())).removeprefix("InputError: ").rstrip(".")
        raise InputError(
            f"{len(failed)} of {len(ended)} jobs failed ({cause}). Read {name_some(failed)}, and run this again."
        )
    return [job.result() for job in ended]
