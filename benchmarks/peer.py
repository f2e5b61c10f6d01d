"""Stock nnU-Net without mirroring on the head-and-neck cohort, held to a time and to the size of our small network."""

import json
import math
import os
import time
from pathlib import Path

import cc3d
import numpy as np
import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as api
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoMirroring import nnUNetTrainerNoMirroring
from nnunetv2.training.nnUNetTrainer.variants.optimizer.nnUNetTrainerAdam import nnUNetTrainerAdam

from nnunet_pelvic import paths
from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.matching import protocol_masks
from nnunet_pelvic.structures.protocol import Protocol

DATASET, NAME = 50, "Dataset050_peer"


class Adam(nnUNetTrainerNoMirroring):
    """With the optimiser of nnU-Net's own Adam variant."""

    configure_optimizers = nnUNetTrainerAdam.configure_optimizers


TRAINERS = {"default optimiser": nnUNetTrainerNoMirroring, "Adam": Adam}


def prepare(patients: Path, protocol: Protocol, ours: dict) -> dict:
    """One label a voxel, and the default planner's plans with the patch, batch and widths of `ours`."""
    raw, cases = paths.root("nnUNet_raw") / NAME, find_cases(patients).cases
    labels = {name: value for value, name in enumerate(("background", *protocol.names))}
    write_json(
        raw / "dataset.json",
        {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": len(cases), "file_ending": ".nii.gz"},
    )
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(exist_ok=True)
    for case in cases:
        ct = case.ct()
        painted = np.zeros(ct.grid.shape, np.uint8)
        for name, mask in protocol_masks(case.structures(), protocol, ct.grid).masks.items():
            painted[mask.box][mask.voxels] = labels[name]
        write_volume(ct, raw / "imagesTr" / f"{case.name}_0000.nii.gz")
        write_volume(Volume(painted, ct.grid), raw / "labelsTr" / f"{case.name}.nii.gz")
    api.extract_fingerprint_dataset(DATASET, num_processes=2, verbose=False)
    plans, _ = api.plan_experiment_dataset(DATASET)
    configuration, features = (
        plans["configurations"]["3d_fullres"],
        ours["architecture"]["arch_kwargs"]["features_per_stage"],
    )
    patch = np.take(ours["patch_size"], plans["transpose_forward"])
    _, strides, kernels, patch, _ = get_pool_and_conv_props(configuration["spacing"], patch, 4, len(features) - 1)
    levels = len(strides)
    configuration |= {"patch_size": np.asarray(patch).tolist(), "batch_size": ours["batch_size"], "batch_dice": True}
    configuration["architecture"]["arch_kwargs"] |= {
        "n_stages": levels,
        "features_per_stage": features[:levels],
        "strides": strides,
        "kernel_sizes": kernels[:levels],
        "n_conv_per_stage": [2] * levels,
        "n_conv_per_stage_decoder": [2] * (levels - 1),
    }
    file = paths.root("nnUNet_preprocessed") / NAME / "nnUNetPlans.json"
    write_json(file, plans)
    api.preprocess_dataset(DATASET, configurations=["3d_fullres"], num_processes=[2])
    return json.loads(file.read_bytes())


def train(plans: dict, optimiser: str, minutes: float, device: str = "cpu") -> nnUNetPredictor:
    """All of the time goes to training steps, with nnU-Net's decay following the clock."""
    os.environ.setdefault("nnUNet_n_proc_DA", "0")  # on two cores, it makes more steps without loader processes
    dataset_json = json.loads((paths.root("nnUNet_raw") / NAME / "dataset.json").read_bytes())
    trainer = TRAINERS[optimiser](
        plans | {"continue_training": False}, "3d_fullres", "all", dataset_json, torch.device(device)
    )
    trainer.on_train_start()
    trainer.network.train()
    start, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / (60 * minutes)) < 1:
        trainer.lr_scheduler.step(math.floor(progress * trainer.num_epochs))
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()
    print(f"nnU-Net, {optimiser}: {steps} steps")
    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(
        use_mirroring=False, perform_everything_on_device=False, device=trainer.device, allow_tqdm=False
    )
    managers, weights = (trainer.plans_manager, trainer.configuration_manager), [trainer.network.state_dict()]
    predictor.manual_initialization(trainer.network, *managers, weights, dataset_json, type(trainer).__name__, None)
    return predictor


def predict(predictor: nnUNetPredictor, patients: Path, names: tuple[str, ...], plain: Path, largest: Path) -> None:
    """Mask folders as predicted, and with each structure's largest piece alone, which is nnU-Net's post-processing."""
    for case in find_cases(patients).cases:
        ct = case.ct()
        labels = predictor.predict_single_npy_array(
            ct.array[None].astype(np.float32), {"spacing": list(ct.grid.spacing)}
        )
        for folder, keep in ((plain, np.asarray), (largest, lambda voxels: cc3d.largest_k(voxels, 1))):
            masks = (Mask.from_array(keep(labels == value), ct.grid) for value in range(1, len(names) + 1))
            write_mask_folder(Case(case.name, ct, tuple(map(Structure, names, masks))), folder / case.name)
