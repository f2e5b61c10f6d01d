"""Full-size weights that find the organs, without a GPU: a narrow network is trained, and each channel then repeated.

The wide network computes the same logits as the narrow one, at the cost of any network of its size. Both have only
seen the two pelvis patients, so they serve for timing alone.
"""

import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import datasets
from nnunet_pelvic import paths
from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.model.folds import CHECKPOINT
from nnunet_pelvic.model.plans import CONFIGURATION, Architecture, Plans
from nnunet_pelvic.networks.architecture import narrowed
from nnunet_pelvic.networks.pelvic_unet import PelvicUNet
from nnunet_pelvic.networks.shuffle_attention import shuffled_places
from nnunet_pelvic.trainers.adoption import model_folder
from nnunet_pelvic.trainers.distill import WIDTH
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.run import Run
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


def _train_narrow(
    dataset: Dataset, plans: Plans, name: str, minutes: float, base: Path | None, **sizes: object
) -> Path:
    configuration = plans.configuration()
    architecture = Architecture.model_validate(narrowed(configuration.architecture.to_dict(), WIDTH))
    slim = plans.with_configurations({CONFIGURATION: configuration.changed(architecture=architecture, **sizes)})
    settings = {"minutes": minutes, "began": time.monotonic(), "device": None, "overwrite": False}
    return run_plans(dataset, slim.changed(plans_name=name), ["all"], Run(base=base), **settings)


def models(data: Path) -> tuple[Path, Path]:
    """The folders of the full-size model and of the narrow one. Those of an earlier run are kept."""
    dataset = Dataset(paths.raw_dataset(datasets.pelvis(data)))
    plans = dataset.plan("full")
    begun = _train_narrow(dataset, plans, "Cropped", MINUTES * CROPPED_SHARE, None, patch_size=CROP)
    narrow = _train_narrow(dataset, plans, "Narrow", MINUTES * (1 - CROPPED_SHARE), begun, batch_size=1)
    wide = model_folder("Widened", plans)
    if not wide.exists():
        checkpoint = read_checkpoint(narrow / "fold_all" / CHECKPOINT)
        arguments = plans.configuration().architecture.arch_kwargs
        shapes = PelvicUNet(1, len(dataset.info.protocol.names), **arguments).state_dict()
        checkpoint |= {"network_weights": widened(checkpoint["network_weights"], shapes), "optimizer_state": {}}
        checkpoint["init_args"]["plans"] = plans.to_dict()
        shutil.copytree(narrow, wide)
        torch.save(checkpoint, wide / "fold_all" / CHECKPOINT)
        write_json(wide / "plans.json", plans.to_dict())
    return wide, narrow
