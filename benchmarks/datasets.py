"""The raw datasets that the training and contouring benchmarks share, kept in the scratch folder."""

import os
from pathlib import Path

from nnunet_pelvic import paths
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.structures.loading import load_protocol

EXAMPLES = Path(__file__).parents[1] / "examples"
PROTOCOLS = {"pelvic-unet": EXAMPLES / "openkbp.toml", "resunet3d": EXAMPLES / "openkbp-resunet.toml"}
HEAD_NECK, PELVIS = 1, 2


def use_folders_in(scratch: Path) -> None:
    os.environ.update({name: str(scratch / name) for name in paths.ROOTS})


def head_neck_patients(data: Path) -> list[Path]:
    """The 101 that are for training."""
    return [data / "head-neck-cohort" / "train", data / "head-neck-more" / "train"]


def head_neck(data: Path) -> int:
    if not paths.dataset_folders("nnUNet_raw", HEAD_NECK):
        convert(head_neck_patients(data), HEAD_NECK, PROTOCOLS["pelvic-unet"])
    return HEAD_NECK


def pelvis(data: Path) -> int:
    """The two real pelvis patients, with the first paper's spacing, patch and network."""
    if not paths.dataset_folders("nnUNet_raw", PELVIS):
        protocol, paper = load_protocol(EXAMPLES / "pelvis-raystation.toml"), load_protocol("pelvis").recipe
        sizes = paper.model_dump(include={"spacing_mm", "patch", "features", "batch_size"})
        protocol = protocol.model_copy(update={"recipe": protocol.recipe.model_copy(update=sizes)})
        convert([data / "pelvis-raystation-a", data / "pelvis-raystation-b"], PELVIS, protocol)
    return PELVIS
