"""``python -m benchmarks.stand_in DATA SCRATCH``: five full-size folds of the protocol ``pelvis``, without a GPU.

The last line is the model folder. Each fold is trained by itself, from its own random start, but only in the four
coarse levels of the paper's network and with an eighth of their channels. Those are then repeated, and the two fine
levels hand the image down and the result up. So a fold costs what any network of its size costs, and its contours
fill a pelvis. It has seen three patients, and serves for timing alone.
"""

import argparse
import logging
import os
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import datasets, pelvises
from nnunet_pelvic import paths
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.model.folds import CHECKPOINT
from nnunet_pelvic.model.plans import CONFIGURATION, PLANS_FILE, Plans
from nnunet_pelvic.networks.pelvic_unet import PelvicUNet
from nnunet_pelvic.networks.shuffle_attention import shuffled_places
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.trainers.adoption import model_folder
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.run import Run
from nnunet_pelvic.trainers.train import run_plans, train

NUMBER = 3
EPOCHS = 3
FINE_LEVELS = 2
NARROWING = 8
OFFSET = 3.0  # keeps the image above zero, where a Leaky ReLU changes nothing


def coarse_plans(plans: Plans) -> Plans:
    """The same part of the body in a patch, on the voxels that the third level works on."""
    full = plans.configuration()
    levels = full.architecture.arch_kwargs
    pooling = np.prod(levels["strides"][: FINE_LEVELS + 1], axis=0)
    arguments = levels | {
        "features_per_stage": [width // NARROWING for width in levels["features_per_stage"][FINE_LEVELS:]],
        "kernel_sizes": levels["kernel_sizes"][FINE_LEVELS:],
        "strides": [[1, 1, 1], *levels["strides"][FINE_LEVELS + 1 :]],
        "attention_groups": levels["attention_groups"] // NARROWING,
    }
    coarse = full.changed(
        architecture=full.architecture.changed(arch_kwargs=arguments),
        spacing=tuple((full.spacing * pooling).tolist()),
        patch_size=tuple((full.patch_size // pooling).tolist()),
        data_identifier=f"Coarse_{CONFIGURATION}",
    )
    return plans.with_configurations({CONFIGURATION: coarse}).changed(plans_name="Coarse")


def _widened(key: str, weights: Tensor, shape: torch.Size) -> Tensor:
    for axis in (axis for axis, size in enumerate(weights.shape) if size != shape[axis]):
        old, new = weights.shape[axis], shape[axis]
        source = torch.arange(new) % old
        if axis and re.fullmatch(r"decoder\.stages\.\d\.0\.weight", key):  # upsampled, then shuffled channels
            width, place = old // 2, torch.arange(new // 2)
            source = torch.cat([place % width, width + shuffled_places(width)[place // 2 % width]])
        weights = weights.index_select(axis, source) * (old / new if axis else 1)
    return weights


@torch.no_grad()
def embedded(coarse: Mapping[str, Tensor], network: PelvicUNet) -> dict[str, Tensor]:
    """The weights with which `network` computes what the coarse network does."""
    fine_blocks = [*network.encoder[:FINE_LEVELS], *network.decoder.stages[-FINE_LEVELS:]]
    for layer in (layer for block in fine_blocks for layer in block.modules() if isinstance(layer, torch.nn.Conv3d)):
        torch.nn.init.dirac_(layer.weight)
    weights = network.state_dict()
    # Max pooling of the image and of its negative gives the middle of each block's range.
    signs = torch.tensor([1.0, -1.0]).repeat(len(weights["encoder.0.1.0.bias"]) // 2)
    weights["encoder.0.1.0.weight"][:, 0, 0, 1, 1] = signs
    weights["encoder.0.1.0.bias"].fill_(OFFSET)
    last_head = max(key for key in coarse if "seg_layers" in key).rpartition(".")[0]
    for key, values in coarse.items():
        level = re.match(r"encoder\.(\d)", key)
        place = key.replace(level[0], f"encoder.{int(level[1]) + FINE_LEVELS}") if level else key
        if key == "encoder.0.1.0.weight":
            halves = torch.zeros(1, weights[place].shape[1], 1, 1, 1)
            halves[0, : len(signs), 0, 0, 0] = signs / len(signs)
            values = values * halves
        weights[place].copy_(_widened(key, values, weights[place].shape))
    head = network.decoder.seg_layers[-1]
    head.weight.copy_(_widened("head", coarse[f"{last_head}.weight"], head.weight.shape))
    head.bias.copy_(coarse[f"{last_head}.bias"])
    return weights


def model(data: Path, scratch: Path) -> Path:
    """What an earlier run finished is kept."""
    if not paths.dataset_folders("nnUNet_raw", NUMBER):
        for case in pelvises.training_cases(data):
            write_mask_folder(case, scratch / "stand-in-patients" / case.name, overwrite=True)
        pelvis = load_protocol("pelvis")
        recipe = pelvis.recipe.model_copy(update={"epochs": EPOCHS})
        convert(scratch / "stand-in-patients", NUMBER, pelvis.model_copy(update={"recipe": recipe}))
    dataset = Dataset(paths.raw_dataset(NUMBER))
    plans = dataset.plan("full")
    folder = model_folder("PelvicSATrainer", plans)
    if not folder.exists():
        torch.manual_seed(0)
        folds = [str(fold) for fold in dataset.folds]
        settings = {"minutes": None, "began": time.monotonic(), "device": None, "overwrite": False}
        coarse = run_plans(dataset, coarse_plans(plans), folds, Run(), **settings)
        partial = shutil.copytree(coarse, scratch / "stand-in-partial", dirs_exist_ok=True)
        for fold in folds:
            checkpoint = read_checkpoint(coarse / f"fold_{fold}" / CHECKPOINT)
            network = PelvicUNet(1, len(dataset.info.protocol.names), **plans.configuration().architecture.arch_kwargs)
            checkpoint |= {"network_weights": embedded(checkpoint["network_weights"], network), "optimizer_state": {}}
            checkpoint["init_args"]["plans"] = plans.to_dict()
            torch.save(checkpoint, partial / f"fold_{fold}" / CHECKPOINT)
        write_json(partial / PLANS_FILE, plans.to_dict())
        partial.rename(folder)
    return train(NUMBER)  # which finds the folds finished, and compiles them


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    arguments = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the program does
    logging.basicConfig(format="%(message)s")
    logging.getLogger("nnunet_pelvic").setLevel(logging.INFO)
    datasets.use_folders_in(arguments.scratch.absolute())
    print(model(arguments.data, arguments.scratch.absolute()))
