"""Stock nnU-Net without mirroring, on the patients of one of our datasets, and with the size of our small network."""

import json
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as api
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoMirroring import nnUNetTrainerNoMirroring
from nnunetv2.training.nnUNetTrainer.variants.optimizer.nnUNetTrainerAdam import nnUNetTrainerAdam
from scipy import ndimage

from nnunet_pelvic import paths
from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.image_files import read_volume, write_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.annotation import annotated_ranges
from nnunet_pelvic.structures.codes import decode
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.work import cores

RESIDUAL_BLOCKS = (1, 2, 2, 2)


class Adam(nnUNetTrainerNoMirroring):
    """With the optimiser of nnU-Net's own Adam variant."""

    configure_optimizers = nnUNetTrainerAdam.configure_optimizers


@dataclass(frozen=True)
class Peer:
    """Attributes:
    ignore: Whether unlabelled voxels in the body get nnU-Net's ignore label on slices where a structure is unknown.
    """

    trainer: type[nnUNetTrainer]
    learning_rate: float
    ignore: bool = False
    residual: bool = False


PEERS = {
    "SGD 0.01": Peer(nnUNetTrainerNoMirroring, 0.01),
    "Adam 0.01": Peer(Adam, 0.01),
    "Adam 0.003": Peer(Adam, 0.003),
    "Adam 0.003, ignore label": Peer(Adam, 0.003, ignore=True),
    "Adam 0.003, residual": Peer(Adam, 0.003, residual=True),
    "Adam 0.003, residual, ignore label": Peer(Adam, 0.003, ignore=True, residual=True),
}


def _painted(dataset: Dataset, case: str, ct: Volume, ignore: bool) -> Volume:
    """One label a voxel, from the contours that we train on."""
    info = dataset.info
    masks = decode(read_volume(dataset.raw / "labelsTr" / f"{case}.nii.gz"), info)
    painted = np.zeros(ct.grid.shape, np.uint8)
    if ignore:
        extents = {name: (mask.box[0].start, mask.box[0].stop - 1) for name, mask in masks.items() if not mask.empty}
        firsts, lasts = zip(*annotated_ranges(info.protocol, extents, info.cases[case].unknown).values(), strict=True)
        slices = np.arange(len(painted))
        is_unknown = (slices < max(firsts)) | (slices > min(lasts))
        painted[body_mask(ct).to_array() & is_unknown[:, None, None]] = len(masks) + 1
    for value, name in enumerate(info.protocol.names, 1):
        painted[masks[name].box][masks[name].voxels] = value
    return Volume(painted, ct.grid)


def prepare(dataset: Dataset, ignore: bool) -> dict:
    """Preprocess the patients, unless that is done. Returns the default planner's plans."""
    number = 50 + ignore
    raw = paths.root("nnUNet_raw") / f"Dataset{number:03d}_peer"
    file = paths.root("nnUNet_preprocessed") / raw.name / "nnUNetPlans.json"
    if not file.exists():
        names = ["background", *dataset.info.protocol.names, *["ignore"] * ignore]
        description = {"channel_names": {"0": "CT"}, "numTraining": len(dataset.info.cases), "file_ending": ".nii.gz"}
        write_json(raw / "dataset.json", description | {"labels": {name: names.index(name) for name in names}})
        for folder in ("imagesTr", "labelsTr"):
            (raw / folder).mkdir(exist_ok=True)
        for case in dataset.info.cases:
            ct = read_volume(dataset.raw / "imagesTr" / f"{case}_0000.nii.gz")
            write_volume(ct, raw / "imagesTr" / f"{case}_0000.nii.gz")
            write_volume(_painted(dataset, case, ct, ignore), raw / "labelsTr" / f"{case}.nii.gz")
        processes = min(cores(), 6)
        api.extract_fingerprint_dataset(number, num_processes=processes, verbose=False)
        api.plan_experiment_dataset(number)
        api.preprocess_dataset(number, configurations=["3d_fullres"], num_processes=[processes])
    return json.loads(file.read_bytes())


def shrunk(plans: dict, dataset: Dataset, residual: bool) -> dict:
    """With the patch, batch and widths of our small network."""
    ours, configuration = dataset.plan("small").configuration(), plans["configurations"]["3d_fullres"]
    features = ours.architecture.arch_kwargs["features_per_stage"]
    patch = np.take(ours.patch_size, plans["transpose_forward"])
    _, strides, kernels, patch, _ = get_pool_and_conv_props(configuration["spacing"], patch, 4, len(features) - 1)
    levels = len(strides)
    configuration |= {"patch_size": np.asarray(patch).tolist(), "batch_size": ours.batch_size, "batch_dice": True}
    arguments = configuration["architecture"]["arch_kwargs"]
    arguments |= {"n_stages": levels, "features_per_stage": features[:levels], "strides": strides}
    arguments |= {"kernel_sizes": kernels[:levels], "n_conv_per_stage": [2] * levels}
    arguments["n_conv_per_stage_decoder"] = [1 if residual else 2] * (levels - 1)  # as nnU-Net's own planners have it
    if residual:
        del arguments["n_conv_per_stage"]
        arguments["n_blocks_per_stage"] = RESIDUAL_BLOCKS[:levels]
        name = "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet"
        configuration["architecture"]["network_class_name"] = name
    return plans


def train(peer: Peer, plans: dict, device: torch.device, minutes: float, steps: int | None) -> nnUNetPredictor:
    """For so many steps if they are given. Otherwise all of the time goes to steps, and the decay follows the clock."""
    # On two cores, it makes more steps without loader processes. A GPU only stands in for those, so no compiling.
    os.environ.setdefault("nnUNet_n_proc_DA", "0")
    os.environ.setdefault("nnUNet_compile", "0")
    dataset_json = json.loads((paths.root("nnUNet_raw") / plans["dataset_name"] / "dataset.json").read_bytes())
    plans = plans | {"continue_training": False, "plans_name": f"Peer_{peer.learning_rate}_{peer.residual}"}
    trainer = peer.trainer(plans, "3d_fullres", "all", dataset_json, device)
    trainer.initial_lr = peer.learning_rate
    trainer.on_train_start()
    trainer.network.train()
    start, done, progress = time.monotonic(), 0, 0.0
    while progress < 1:
        trainer.lr_scheduler.step(math.floor(progress * trainer.num_epochs))
        trainer.train_step(next(trainer.dataloader_train))
        done += 1
        progress = done / steps if steps else (time.monotonic() - start) / (60 * minutes)
    trainer.on_train_end()
    print(f"{peer}: {done} steps")
    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(use_mirroring=False, device=trainer.device, allow_tqdm=False)
    managers, weights = (trainer.plans_manager, trainer.configuration_manager), [trainer.network.state_dict()]
    predictor.manual_initialization(trainer.network, *managers, weights, dataset_json, type(trainer).__name__, None)
    return predictor


def _largest_piece(voxels: np.ndarray) -> np.ndarray:
    pieces, count = ndimage.label(voxels, np.ones((3, 3, 3)))
    return pieces == 1 + np.argmax(np.bincount(pieces[voxels])[1:]) if count else voxels


def predict(predictor: nnUNetPredictor, patients: Path, names: tuple[str, ...], plain: Path, largest: Path) -> None:
    """Mask folders as predicted, and with each structure's largest piece alone, which is nnU-Net's post-processing."""
    for case in find_cases(patients).cases:
        ct = case.ct()
        image = ct.array[None].astype(np.float32)
        labels = predictor.predict_single_npy_array(image, {"spacing": list(ct.grid.spacing)})
        for folder, keep in ((plain, np.asarray), (largest, _largest_piece)):
            masks = (Mask.from_array(keep(labels == value), ct.grid) for value in range(1, len(names) + 1))
            write_mask_folder(Case(case.name, ct, tuple(map(Structure, names, masks))), folder / case.name)
