"""``python -m benchmarks.gpu``: every check and benchmark that needs a GPU, on phantoms, within ten minutes."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import contour, datasets, full_size, training
from benchmarks.timing import PROGRAM, Row, time_command
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.model.torch_backend import choose_device
from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.scratch import scratch_folder
from nnunet_pelvic.trainers.train import train

DATASET = 6
SPACING_MM = (3.0, 1.0, 1.0)
TESTS = ("model/test_devices.py", "model/test_tiling.py", "trainers/test_learner.py", "trainers/test_on_gpu.py")


def run(data: Path | None, scratch: Path) -> Iterator[Row]:
    choose_device("cuda")
    repository = Path(__file__).parents[1]
    tests = [sys.executable, "-m", "pytest", "-q", *(repository / "tests" / name for name in TESTS)]
    checks = [subprocess.Popen(command, stdout=sys.stderr, cwd=repository) for command in ([PROGRAM, "doctor"], tests)]
    patients = [
        write_export(phantom("pelvis", n, spacing_mm=SPACING_MM), scratch / "export" / str(n)) for n in range(2)
    ]
    convert(patients, DATASET, "pelvis", overwrite=True)
    if any([check.wait() for check in checks]):  # noqa: C419 (waits for both)
        raise SystemExit("A check failed: see above.")

    yield training.compare(DATASET, "full", "cuda")
    model = train(DATASET, folds=["all"], minutes=0.75)  # long enough to find the organs, which decides the tiles
    ours = time_command(PROGRAM, "contour", patients[0], "-m", model, "-o", scratch / "ours", "--force")
    yield Row("`contour`, full size, cuda", ours, contour.PEER, contour.time_peer(patients[0], model, scratch, "cuda"))
    yield from full_size.one_step("male-pelvis", 5, scratch)


if __name__ == "__main__":
    began = time.monotonic()
    with scratch_folder() as folder:
        datasets.use_folders_in(folder)
        for row in run(None, folder):
            print(row, flush=True)
    print(f"All checks passed, in {time.monotonic() - began:.0f} s.")
