"""DICOM to RTSTRUCT on a CPU, beside nnU-Net from NIfTI to NIfTI with the same weights.

How many tiles `contour` needs depends on what the network finds, so the weights are trained ones, from `stand_in`.
Five folds are five copies of its one network.
"""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import stand_in
from benchmarks.timing import PROGRAM, Cost, Row, time_command
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.model.package_file import MANIFEST, Manifest, member, write_package

PEER = "`nnUNetv2_predict --disable_tta`"
FOLDS = 5


def time_peer(patient: Path, model: Path, scratch: Path, device: str) -> Cost:
    (scratch / "images").mkdir()
    write_volume(find_cases(patient).cases[0].ct(), scratch / "images" / "patient_0000.nii.gz")
    program, files = (
        PROGRAM.with_name("nnUNetv2_predict_from_modelfolder"),
        ("-i", scratch / "images", "-o", scratch / "stock"),
    )
    return time_command(
        program, *files, "-m", model, "-f", "all", "--disable_tta", "-device", device, "-npp", 1, "-nps", 1
    )


def with_five_folds(package: Path, output: Path) -> Path:
    with zipfile.ZipFile(package) as archive:
        manifest = json.loads(archive.read(MANIFEST))
        forms = {suffix: archive.read(member("coarse", 0, suffix)) for suffix in ("xml", "bin")}
    manifest["stages"]["coarse"]["folds"] = [str(fold) for fold in range(FOLDS)]
    files = {member("coarse", fold, suffix): form for fold in range(FOLDS) for suffix, form in forms.items()}
    write_package(output, Manifest.model_validate(manifest), files)
    return output


def run(data: Path, scratch: Path) -> Iterator[Row]:
    patient, (teacher, student) = data / "pelvis-raystation-a", stand_in.models(data)

    def ours(model: Path) -> Cost:
        return time_command(
            PROGRAM, "contour", patient, "-m", model, "-o", scratch / f"{model.name}-out", "--device", "cpu"
        )

    def packaged(model: Path) -> Cost:
        time_command(PROGRAM, "package", model, "-o", scratch / f"{model.name}.zip")
        return ours(scratch / f"{model.name}.zip")

    one = time_peer(patient, teacher, scratch, "cpu")
    yield Row("`contour`, full size, package", packaged(teacher), PEER, one)
    yield Row("`contour`, student's size, package", packaged(student))
    yield Row("`contour`, full size, model folder", ours(teacher), PEER, one)
    five = with_five_folds(scratch / f"{teacher.name}.zip", scratch / "five.zip")
    yield Row("`contour`, full size, package of five folds", ours(five))
