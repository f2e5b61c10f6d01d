"""Fingerprint, plan and preprocess the two pelvis patients at 3 x 1 x 1 mm, each from nothing."""

import shutil
import sys
from pathlib import Path

from benchmarks import datasets
from benchmarks.timing import PROGRAM, Cost, Row, time_command
from nnunet_pelvic import paths

AS_TRAIN_DOES = """
from nnunet_pelvic.paths import raw_dataset
from nnunet_pelvic.trainers.preparation import Dataset
dataset = Dataset(raw_dataset({}))
dataset.preprocess(dataset.plan("paper"))
"""


def run(data: Path, scratch: Path) -> list[Row]:
    number = datasets.pelvis(data)

    def afresh(*command: object) -> Cost:
        for folder in paths.dataset_folders("nnUNet_preprocessed", number):
            shutil.rmtree(folder)
        return time_command(*command)

    stock = PROGRAM.with_name("nnUNetv2_plan_and_preprocess"), "-d", number, "-c", "3d_fullres", "-np", 2, "-npfp", 2
    theirs, peer = afresh(*stock, "-overwrite_target_spacing", 3, 1, 1), "nnU-Net's default planner and preprocessor"
    planner = *stock, "-pl", "PelvicPlanner"
    return [
        Row("`nnUNetv2_plan_and_preprocess -pl PelvicPlanner`", afresh(*planner), peer, theirs),
        Row("the same with `-fpe PelvicFingerprint`", afresh(*planner, "-fpe", "PelvicFingerprint"), peer, theirs),
        Row("plan and preprocess in `train`", afresh(sys.executable, "-c", AS_TRAIN_DOES.format(number)), peer, theirs),
    ]
