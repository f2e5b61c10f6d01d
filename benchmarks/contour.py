"""DICOM to RTSTRUCT on a CPU, beside nnU-Net from NIfTI to NIfTI with the same five folds, which `stand_in` makes.

The patient is new to them, and has no arms in the field. The student is distilled from them.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import pelvises, stand_in
from benchmarks.timing import PROGRAM, Cost, Row, time_command
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.trainers.distill import distill

PEER = "`nnUNetv2_predict --disable_tta`"
STUDENT_MINUTES = 8


def time_peer(patient: Path, model: Path, scratch: Path, device: str) -> Cost:
    (scratch / "images").mkdir()
    write_volume(find_cases(patient).cases[0].ct(), scratch / "images" / "patient_0000.nii.gz")
    program = PROGRAM.with_name("nnUNetv2_predict_from_modelfolder")
    files = "-i", scratch / "images", "-o", scratch / "stock", "-m", model
    folds = sorted(fold.name.removeprefix("fold_") for fold in model.glob("fold_*"))
    return time_command(program, *files, "-f", *folds, "--disable_tta", "-device", device, "-npp", 1, "-nps", 1)


def run(data: Path, scratch: Path) -> Iterator[Row]:
    patient = pelvises.new_pelvis(data, scratch.parent / "new-pelvis")
    teacher = stand_in.model(data, scratch.parent)
    student = distill(teacher, minutes=STUDENT_MINUTES).student

    def ours(model: Path) -> Cost:
        return time_command(PROGRAM, "contour", patient, "-m", model, "-o", scratch / model.name)

    theirs = time_peer(patient, teacher, scratch, "cpu")
    yield Row("`contour`, five full-size folds", ours(teacher), PEER, theirs)
    yield Row("`contour`, their student", ours(student))
