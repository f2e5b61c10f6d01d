"""nnU-Net's three folders: the environment's where set, otherwise under ``~/nnunet-pelvic``.

Also the names of the files in a dataset.
"""

import os
from pathlib import Path
from typing import Literal

from nnunet_pelvic.errors import InputError

Root = Literal["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"]
ROOTS: tuple[Root, ...] = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")

SPLITS = "splits_final.json"
HELD_OUT = "held_out"  # the test patients as mask folders
TRAINING_IMAGES, TRAINING_LABELS = "imagesTr", "labelsTr"
TEST_IMAGES, TEST_LABELS = "imagesTs", "labelsTs"
PREPROCESSED_LABELS = "gt_segmentations"
REFERENCE_LABELS = (TRAINING_LABELS, TEST_LABELS, PREPROCESSED_LABELS)
CHANNEL = "_0000"  # nnU-Net's mark of a case's first image
IMAGE_ENDING = f"{CHANNEL}.nii.gz"


def image_file(case: str, *, test: bool = False) -> str:
    """A case's CT, from the folder of its raw dataset."""
    return f"{TEST_IMAGES if test else TRAINING_IMAGES}/{case}{IMAGE_ENDING}"


def label_file(case: str, *, test: bool = False) -> str:
    return f"{TEST_LABELS if test else TRAINING_LABELS}/{case}.nii.gz"


def root(name: Root) -> Path:
    return Path(os.environ.get(name) or Path.home() / "nnunet-pelvic" / name).expanduser().absolute()


def dataset_folders(name: Root, dataset_id: int) -> list[Path]:
    """The folders under one root that carry this dataset number."""
    if not 0 <= dataset_id <= 999:
        raise InputError(f"Dataset number {dataset_id} is outside nnU-Net's range. Choose one from 0 to 999.")
    return sorted(root(name).glob(f"Dataset{dataset_id:03d}_*"))


def raw_dataset(dataset_id: int) -> Path:
    """The one raw dataset with this number."""
    found = dataset_folders("nnUNet_raw", dataset_id)
    if len(found) != 1:
        cause = "several datasets" if found else "no dataset"
        remedy = "Keep one of them" if found else f"Run `nnunet-pelvic convert EXPORT -d {dataset_id}` first"
        raise InputError(f"{root('nnUNet_raw')} holds {cause} with number {dataset_id}. {remedy}.")
    return found[0]
