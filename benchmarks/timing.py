"""Times a job beside its peer. Each benchmark module has ``run(data: Path, scratch: Path) -> list[Row]``."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PROGRAM = Path(shutil.which("nnunet-pelvic", path=Path(sys.executable).parent) or shutil.which("nnunet-pelvic") or "")
# A program's peak memory starts from that of the process that began it, so a small one begins it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_gb: float | None = None

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s" + (f", {self.peak_gb:.2f} GB" if self.peak_gb else "")


@dataclass(frozen=True)
class Row:
    job: str
    ours: Cost
    peer: str = ""
    theirs: Cost | None = None

    def __str__(self) -> str:
        ratio = f"{self.theirs.seconds / self.ours.seconds:.1f}x" if self.theirs else ""
        return f"| {self.job} | {self.ours} | {self.peer} | {self.theirs or ''} | {ratio} |"


def time_call(job: Callable[[], object], repeats: int = 3) -> Cost:
    """The best of several runs in this process."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return Cost(min(times))


def time_command(*command: object, repeats: int = 1) -> Cost:
    """The best of several runs of a program, start-up included, with the peak memory of its largest process."""
    costs = []
    for _ in range(repeats):
        done = subprocess.run([sys.executable, "-c", LAUNCHER, *map(str, command)], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr}")
        costs.append(Cost(*map(float, done.stdout.split())))
    return quickest(costs)


def quickest(costs: list[Cost]) -> Cost:
    return min(costs, key=lambda cost: cost.seconds)
