"""The whole `masks` command against plastimatch: a pelvis CT and its 16 structures to NIfTI files."""

from pathlib import Path

from benchmarks.timing import PROGRAM, Row, time_command


def run(data: Path, scratch: Path) -> list[Row]:
    export, theirs = data / "pelvis-raystation-a", scratch / "plastimatch"
    ours = time_command(PROGRAM, "masks", export, "-o", scratch / "masks", "--overwrite", repeats=3)
    outputs = ["--output-img", theirs / "ct.nii.gz", "--output-prefix", theirs / "masks", "--prefix-format", "nii.gz"]
    peer = time_command("plastimatch", "convert", "--input", export, *outputs, repeats=3)
    return [Row("`masks`, 16 structures", ours, "plastimatch", peer)]
