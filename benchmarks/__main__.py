"""``python -m benchmarks DATA SCRATCH [JOB ..]``: each job beside its peer, as a Markdown table."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.datasets import use_folders_in

CPU_JOBS = [
    "startup",
    "readers",
    "masks",
    "rtstruct",
    "templates",
    "convert",
    "evaluate",
    "dvh",
    "preprocess",
    "training",
    "scaling",
    "contour",
    "totalsegmentator",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of unpacked data sets")
    parser.add_argument("scratch", type=Path, help="keeps datasets and models from run to run")
    parser.add_argument(
        "jobs", nargs="*", default=CPU_JOBS, help=f"gpu, full_size, or any of the default: {' '.join(CPU_JOBS)}"
    )
    arguments = parser.parse_args()
    scratch = arguments.scratch.absolute()
    scratch.mkdir(parents=True, exist_ok=True)
    use_folders_in(scratch)
    print("| Job | Ours | Peer | Theirs | Ratio |\n|---|---|---|---|---|")
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            for row in import_module(f"benchmarks.{job}").run(arguments.data.absolute(), Path(folder)):
                print(row, flush=True)
