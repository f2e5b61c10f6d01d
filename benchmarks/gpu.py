"""The GPU part."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import contour, datasets, training
from benchmarks.timing import PROGRAM, Row, time_command
from nnunet_pelvic.trainers.train import train


def run(data: Path, scratch: Path) -> Iterator[Row]:
    yield from training.run(data, scratch, "cuda")
    teacher = train(datasets.pelvis(data), folds=["all"], minutes=1.5)
    patient = data / "pelvis-raystation-a"
    ours = time_command(PROGRAM, "contour", patient, "-m", teacher, "-o", scratch / "ours")
    yield Row("`contour`, full size, cuda", ours, contour.PEER, contour.time_peer(patient, teacher, scratch, "cuda"))
