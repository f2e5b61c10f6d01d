"""Full-size weights that find the organs, without a GPU: a narrow network is trained, and each channel then repeated.

The wide network computes the same logits as the narrow one, at the cost of any network of its size. Both have only
seen the two pelvis patients, so they serve for timing alone.
"""

import copy
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import datasets
from nnunet_pelvic import paths
from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.folder import CHECKPOINT, read_checkpoint
from nnunet_pelvic.networks.architecture import narrowed
from nnunet_pelvic.networks.pelvic_unet import PelvicUNet
from nnunet_pelvic.networks.shuffle_attention import shuffled_places
from nnunet_pelvic.trainers.adoption import model_folder
from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.data.patches import Batch
from nnunet_pelvic.trainers.distill import WIDTH
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.train import run_plans

MINUTES = 8
CROP, CROPPED_SHARE = (32, 64, 96), 0.6  # this share of the time goes to smaller patches


def widened(narrow: Mapping[str, Tensor], wide: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of `narrow` in the shapes of `wide`."""
    result = {}
    for key, weights in narrow.items():
        for axis in (axis for axis, size in enumerate(weights.shape) if size != wide[key].shape[axis]):
            old, new = weights.shape[axis], wide[key].shape[axis]
            source = torch.arange(new) % old
            if axis and re.fullmatch(r"decoder\.stages\.\d\.0\.weight", key):  # upsampled, then shuffled channels
                width, place = old // 2, torch.arange(new // 2)
                source = torch.cat([place % width, width + shuffled_places(width)[place // 2 % width]])
            weights = weights.index_select(axis, source) * (old / new if axis else 1)
        result[key] = weights
    return result


def _learn_quickly(trainer: MaskedTrainer) -> None:
    def choose_next_size(batch: Batch) -> Batch:
        patches, early = trainer.dataloader_train, trainer.schedule.progress < CROPPED_SHARE
        patches.patch = np.array(CROP if early else trainer.configuration_manager.patch_size)
        patches.batch_size = 2 if early else 1
        return batch

    quick = {"optimiser": "muon", "entropy_weight": 10.0, "frozen_norm_share": 0.25}
    trainer.recipe = trainer.recipe.model_copy(update=quick)
    trainer.loss, (trainer.optimizer, _) = trainer._build_loss(), trainer.configure_optimizers()
    trainer.teach = choose_next_size


def models(data: Path) -> tuple[Path, Path]:
    """The folders of the full-size model and of the narrow one. Those of an earlier run are kept."""
    dataset = Dataset(paths.raw_dataset(datasets.pelvis(data)))
    plans = dataset.plan("paper")
    slim = copy.deepcopy(plans) | {"plans_name": "Narrow"}
    architecture = plans["configurations"]["3d_fullres"]["architecture"]
    slim["configurations"]["3d_fullres"]["architecture"] = narrowed(architecture, WIDTH)
    settings = {"minutes": MINUTES, "began": time.monotonic(), "device": None, "overwrite": False}
    narrow, wide = run_plans(dataset, slim, ["all"], _learn_quickly, **settings), model_folder("Widened", plans)
    if not wide.exists():
        checkpoint = read_checkpoint(narrow / "fold_all" / CHECKPOINT)
        shapes = PelvicUNet(1, len(dataset.info.protocol.names), **architecture["arch_kwargs"]).state_dict()
        checkpoint |= {"network_weights": widened(checkpoint["network_weights"], shapes), "optimizer_state": {}}
        shutil.copytree(narrow, wide)
        torch.save(checkpoint, wide / "fold_all" / CHECKPOINT)
        write_json(wide / "plans.json", plans)
    return wide, narrow
