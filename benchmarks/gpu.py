"""The GPU part. It leaves a full-size model and its student in the scratch folder, for the `contour` benchmark."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import contour, datasets, training
from benchmarks.timing import PROGRAM, Row, time_command


def run(data: Path, scratch: Path) -> Iterator[Row]:
    yield from training.run(data, scratch, "cuda")
    time_command(PROGRAM, "train", "-d", datasets.pelvis(data), "--folds", "all", "--minutes", 1.5)
    teacher = contour.model_folder("PelvicPlans")
    time_command(PROGRAM, "distill", teacher, "--minutes", 1)
    patient = data / "pelvis-raystation-a"
    ours = time_command(PROGRAM, "contour", patient, "-m", teacher, "-o", scratch / "ours")
    yield Row("`contour`, full size, cuda", ours, contour.PEER, contour.time_peer(patient, teacher, scratch, "cuda"))
