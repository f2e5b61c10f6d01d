"""The GPU part. It leaves a full-size model and its student in the scratch folder, for the `contour` benchmark."""

from pathlib import Path

from benchmarks import contour, datasets, training
from benchmarks.timing import PROGRAM, Row, time_command


def run(data: Path, scratch: Path) -> list[Row]:
    rows = training.run(data, scratch, "cuda")
    time_command(PROGRAM, "train", "-d", datasets.pelvis(data), "--folds", "all", "--minutes", 2)
    teacher = contour.model_folder("PelvicPlans")
    time_command(PROGRAM, "distill", teacher, "--minutes", 1)
    patient = data / "pelvis-raystation-a"
    ours = time_command(PROGRAM, "contour", patient, "-m", teacher, "-o", scratch / "ours")
    return [
        *rows,
        Row("`contour`, full size, cuda", ours, contour.PEER, contour.time_peer(patient, teacher, scratch, "cuda")),
    ]
