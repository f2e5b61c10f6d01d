"""The whole job on synthetic patients."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.results import Evaluation
from nnunet_pelvic.files import PARTIAL_PREFIX, exclusive
from nnunet_pelvic.inference.contour import contour
from nnunet_pelvic.paths import ROOTS
from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.trainers.train import train
from nnunet_pelvic.work import every

log = logging.getLogger(__name__)

TRAINING_PATIENTS, TEST_PATIENTS = 16, 4


def demo(output: Path | str, *, minutes: float = 4.0) -> Evaluation:
    """Export phantoms, convert them, train, contour unseen ones, and write ``output/report/report.html``.

    Everything is kept in `output`: the user's own nnU-Net folders are not touched.
    """
    output = Path(output).absolute()
    with exclusive(output):
        if output.exists() and any(not entry.name.startswith(PARTIAL_PREFIX) for entry in output.iterdir()):
            raise InputError(f"{output} is not empty. Choose another folder with -o, or delete it.")
        return _run(output, minutes)


def _run(output: Path, minutes: float) -> Evaluation:
    training, test = output / "export" / "train", output / "export" / "test"
    scans = output / "export" / "test-ct"  # the test patients without structure set, plan and dose

    def export(seed: int) -> None:
        name = f"phantom_{seed:02d}"
        folder = write_export(phantom("pelvis", seed), (training if seed < TRAINING_PATIENTS else test) / name)
        if seed >= TRAINING_PATIENTS:
            shutil.copytree(folder, scans / name, ignore=shutil.ignore_patterns("R*"))

    log.info("1/5 Writing %d synthetic patients as an Eclipse export.", TRAINING_PATIENTS + TEST_PATIENTS)
    every(export, range(TRAINING_PATIENTS + TEST_PATIENTS), "Exporting")
    with _nnunet_folders_in(output):
        log.info("2/5 Converting %d of them.", TRAINING_PATIENTS)
        convert(training, 1, "pelvis")
        log.info("3/5 Training a small Pelvic U-Net for %g minutes.", minutes)
        model = train(1, size="small", folds=["all"], minutes=minutes)
    log.info("4/5 Contouring the other %d from their CTs alone.", TEST_PATIENTS)
    contour(scans, model, output / "contours")
    log.info("5/5 Evaluating.")
    return evaluate(test, output / "contours", output / "report", title="Demo on synthetic patients")


@contextmanager
def _nnunet_folders_in(folder: Path) -> Iterator[None]:
    before: dict[str, str] = {name: os.environ.pop(name) for name in ROOTS if name in os.environ}
    os.environ.update({name: str(folder / name) for name in ROOTS})
    try:
        yield
    finally:
        for name in ROOTS:
            del os.environ[name]
        os.environ.update(before)
