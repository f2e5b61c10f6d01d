"""Times a job beside its peer. Each benchmark module has ``run(data: Path, scratch: Path) -> list[Row]``."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PROGRAM = Path(shutil.which("nnunet-pelvic", path=Path(sys.executable).parent) or shutil.which("nnunet-pelvic") or "")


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
        with tempfile.TemporaryFile("w+") as output:
            start = time.perf_counter()
            process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output)
            _, status, usage = os.wait4(process.pid, 0)
            costs.append(Cost(time.perf_counter() - start, usage.ru_maxrss / 2**20))
            if status:
                output.seek(0)
                raise RuntimeError(f"{command} failed:\n{output.read()}")
    return min(costs, key=lambda cost: cost.seconds)
