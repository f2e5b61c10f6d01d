"""Whether time and memory stay in proportion: ten times the slices, and ten times the patients.

The model has the `head-neck` protocol's 19 structures and both stages. It is hardly trained, which is the worst case:
its structures are scattered over the whole scan.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.timing import PROGRAM, Row, time_command
from nnunet_pelvic.case import Case
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import AIR_HU, Volume
from nnunet_pelvic.inference.package import package
from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.trainers.train import train

DATASET = 6


def run(data: Path, scratch: Path) -> list[Row]:
    for seed in range(2):
        write_mask_folder(phantom("head-neck", seed), scratch / "train" / f"phantom_{seed}")
    convert(scratch / "train", DATASET, "head-neck")
    package(train(DATASET, size="small", folds=["all"], minutes=2), scratch / "model.zip", int8=False)

    head = phantom("head-neck", 2)
    plane = Grid((100, 512, 512), (head.ct.grid.planes[-1] / 100, 0.7, 0.7), head.ct.grid.origin)
    short = head.ct.on(plane, outside=AIR_HU).array.astype(np.int16)
    for count in (1, 10):
        ct = Volume(np.tile(short, (count, 1, 1)), replace(plane, shape=(100 * count, 512, 512)))
        write_export(Case("long", ct), scratch / f"{100 * count} slices", structures=False)
        for seed in range(count):
            write_export(phantom("head-neck", 3 + seed), scratch / f"{count} patients" / f"p{seed}", structures=False)
    return [
        Row(
            f"`contour`, {name}",
            time_command(
                PROGRAM, "contour", scratch / name, "-m", scratch / "model.zip", "-o", scratch / "out" / name, "--force"
            ),
        )
        for name in ("100 slices", "1000 slices", "1 patients", "10 patients")
    ]
