"""`contour -m totalsegmentator` beside the real ``TotalSegmentator`` command, on the weights of `stand_in_parts`.

The peer runs from an environment of its own: the one whose program ``TOTALSEGMENTATOR`` names, or one that is made in
the scratch folder. It gets its quickest settings for these organs: ``--roi_subset``, NIfTI in, and one label file out.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import nibabel
import numpy as np
import tomli_w

from benchmarks import pelvises, stand_in_parts
from benchmarks.timing import PROGRAM, Cost, Row, time_command
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.geometry.image_files import read_volume, write_volume
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.model.totalsegmentator import CLASSES

PEER = "`TotalSegmentator --roi_subset`"
LEAST_CC = 20
SLICES = 93
RIGHT_HIP = np.s_[8:70, 190:380, 100:350]  # for the two runs that only test the orientation


def peer_program(scratch: Path) -> Path:
    if "TOTALSEGMENTATOR" in os.environ:
        return Path(os.environ["TOTALSEGMENTATOR"])
    programs = scratch / "totalsegmentator-env" / ("Scripts" if os.name == "nt" else "bin")
    if not programs.exists():
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
        subprocess.run([programs / "python", "-m", "pip", "install", "-q", "totalsegmentator==2.18.0"], check=True)
    return programs / "TotalSegmentator"


def write_inputs(patient: Path, folder: Path) -> dict[str, Path]:
    """As a scanner stores a supine patient and a prone one, and as most public data is stored."""
    ct = find_cases(patient).cases[0].ct()
    files = {name: folder / f"{name}.nii.gz" for name in ("RAS", "prone", "supine")}
    write_volume(ct, files["supine"])
    write_volume(ct.crop(RIGHT_HIP), files["RAS"])
    pelvis = nibabel.load(files["RAS"])
    nibabel.save(pelvis.as_reoriented([[0, -1], [1, -1], [2, -1]]), files["prone"])  # and feet first
    nibabel.save(nibabel.as_closest_canonical(pelvis), files["RAS"])
    return files


def agreement(theirs: Path, ours: Path, ct: Path) -> str:
    """The least DSC of any organ that is large enough to count."""
    labels, grid = read_volume(theirs), read_volume(ct).grid
    drawn = {structure.name: structure.shape for structure in find_cases(ours).cases[0].structures()}
    scores = {}
    for name in pelvises.CLASSES:
        reference = Mask.from_array(labels.array == CLASSES.index(name) + 1, grid)
        if reference.volume_cc > LEAST_CC:
            first, second = reference.to_array(), drawn[name].on(grid).to_array()
            scores[name] = 2 * np.count_nonzero(first & second) / (first.sum() + second.sum())
    worst = min(scores, key=scores.__getitem__)
    return f"DSC {np.mean(list(scores.values())):.4f} over {len(scores)} organs, least {scores[worst]:.4f} ({worst})"


def run(data: Path, scratch: Path) -> Iterator[Row]:
    kept = scratch.parent
    stand_in_parts.lay_out(data, kept / "totalsegmentator-home")
    program, patient = peer_program(kept), pelvises.new_pelvis(data, scratch / "pelvis", SLICES)
    template = scratch / "classes.toml"
    template.write_text(tomli_w.dumps({"structures": [{"name": name} for name in pelvises.CLASSES]}))

    def ours(source: Path, output: str, *options: object) -> Cost:
        return time_command(PROGRAM, "contour", source, "-m", "totalsegmentator", "-o", scratch / output, *options)

    with patch.dict(os.environ, TOTALSEG_HOME_DIR=str(kept / "totalsegmentator-home")):
        other = data / "abdomen-pelvis-3mm" / "ct.nii.gz"
        yield Row("first use, on another patient: compiling and checking", ours(other, "first"))
        for name, file in write_inputs(patient, scratch).items():
            labels = scratch / f"{name}-theirs.nii.gz"
            settings = "--ml", "--device", "cpu", "--nr_thr_resamp", 2, "--roi_subset", *pelvises.CLASSES
            theirs = time_command(program, "-i", file, "-o", labels, *settings)
            if name == "supine":
                yield Row("`contour -m totalsegmentator`, DICOM to RTSTRUCT", ours(patient, "timed"), PEER, theirs)
            for path, options in (("default", ()), ("--exact", ("--exact",))):
                cost = ours(file, f"{name}{path}", "-t", template, *options)
                yield Row(f"{name}, {path}: {agreement(labels, scratch / f'{name}{path}', file)}", cost, PEER, theirs)
