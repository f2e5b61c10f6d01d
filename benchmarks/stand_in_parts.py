"""Weights in TotalSegmentator's folders and formats that find organs on a real pelvis, without its own being here.

One narrow network is trained at 6 mm on three patients. It becomes the four coarsest levels of each part, with its
channels repeated; the finer levels hand the image down and the result up. The parts of 1.5 mm have the true network,
patch and plans. Those of 3 and 6 mm have the true widths and outputs, on a patch of the same 192 mm.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import pelvises
from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.folds import CHECKPOINT
from nnunet_pelvic.model.orientation import ORIENTATIONS
from nnunet_pelvic.model.totalsegmentator import PARTS
from nnunet_pelvic.trainers.learner import training_precision
from nnunet_pelvic.trainers.muon import Muon

FOLDERS = {
    291: "Dataset291_TotalSegmentator_part1_organs_1559subj",
    292: "Dataset292_TotalSegmentator_part2_vertebrae_1532subj",
    293: "Dataset293_TotalSegmentator_part3_cardiac_1559subj",
    294: "Dataset294_TotalSegmentator_part4_muscles_1559subj",
    295: "Dataset295_TotalSegmentator_part5_ribs_1559subj",
    297: "Dataset297_TotalSegmentator_total_3mm_1559subj",
    298: "Dataset298_TotalSegmentator_total_6mm_1559subj",
}
INTENSITIES = {"mean": -370.0, "std": 436.6, "percentile_00_5": -1024.0, "percentile_99_5": 276.0}
COARSE_MM, COARSE_PATCH, COARSE_WIDTHS = 6.0, 32, (16, 32, 64, 64)
TRAINED = (291, 292, 294, 298)  # those that get a head of their own; 297 shares that of 298
STEPS, RATE = 1500, 0.005
CENTRE = functional.pad(torch.ones(1, 1, 1), [1] * 6)
NEVER = -30.0  # the logit of a class that was not trained


def _network(widths: tuple[int, ...], outputs: int) -> Any:
    strides = [1, *[2] * (len(widths) - 1)]
    layers: dict[str, Any] = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "nonlin": nn.LeakyReLU}
    return PlainConvUNet(1, len(widths), widths, nn.Conv3d, 3, strides, 2, outputs, 2, conv_bias=True, **layers)


def _own_classes(number: int) -> list[str]:
    return [name for name in pelvises.CLASSES if name in PARTS[number].classes]


def _patches(data: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """In RAS: the image, and the index of each voxel's class, from 1."""
    volumes = []
    for ct, masks in pelvises.labelled(data).values():
        labels = np.zeros(ct.grid.shape, np.float32)
        for value, name in enumerate(pelvises.CLASSES, 1):
            labels[masks[name]] = value
        image = np.clip(ct.array, INTENSITIES["percentile_00_5"], INTENSITIES["percentile_99_5"]) - INTENSITIES["mean"]
        _, flips = ct.grid.reorientation(ORIENTATIONS["RAS"])
        stack = np.flip([image / INTENSITIES["std"], labels], np.add(flips, 1)).astype(np.float32)
        smooth = functional.avg_pool3d(torch.from_numpy(stack[:1]), [round(3 / mm) for mm in ct.grid.spacing])
        places = np.argwhere(stack[1, ::2, ::2, ::2]) * 2 * ct.grid.spacing
        volumes.append(
            (smooth[None], torch.from_numpy(stack[1:])[None], np.multiply(ct.grid.shape, ct.grid.spacing), places)
        )
    random = np.random.default_rng(0)
    lattice = (np.moveaxis(np.indices([COARSE_PATCH] * 3), 0, -1) - COARSE_PATCH / 2) * COARSE_MM
    while True:
        image, labels, size_mm, places = volumes[random.choice(3, p=(0.4, 0.1, 0.5))]
        centre = (
            random.choice(places) + random.normal(0, 50, 3) if random.random() < 0.8 else random.random(3) * size_mm
        )
        centre = np.clip(centre, *np.sort([[70] * 3, size_mm - 70], axis=0))
        matrix = Rotation.from_rotvec(random.normal(0, 0.1, 3)).as_matrix() * random.uniform(0.85, 1.15, 3)
        at = torch.from_numpy(((lattice @ matrix + centre) / size_mm * 2 - 1)[None, ..., ::-1].astype(np.float32))
        found = functional.grid_sample(labels, at, "nearest", "border", align_corners=False)[0]
        yield functional.grid_sample(image, at, "bilinear", "border", align_corners=False), found[0].long()


def _loss(logits: Tensor, classes: list[str], labels: Tensor) -> Tensor:
    table = torch.tensor([0, *(classes.index(name) + 1 if name in classes else 0 for name in pelvises.CLASSES)])
    truth = table[labels].flatten() == torch.arange(1, len(logits))[:, None]
    belief = logits.softmax(0).flatten(1)[1:]
    dice = (2 * (belief * truth).sum(1) + 1) / (belief.sum(1) + truth.sum(1) + 1)
    return 5 * functional.cross_entropy(logits[None], table[labels][None]) - dice[truth.any(1)].sum() / len(classes)


def _trained(data: Path) -> tuple[Any, dict[int, slice]]:
    """Its head reads normalised features, which further norms leave as they are. Also each part's outputs."""
    sizes = np.cumsum([0, *(len(_own_classes(number)) + 1 for number in TRAINED)])
    heads = dict(zip(TRAINED, map(slice, sizes[:-1], sizes[1:]), strict=True))
    torch.manual_seed(0)
    network = _network(COARSE_WIDTHS, int(sizes[-1]))
    last = network.decoder.stages[-1].convs[-1]
    last.all_modules[-1] = nn.Identity()
    last.norm.requires_grad_(False)
    network.decoder.seg_layers[-1].bias.data[sizes[:-1]] += 4
    precision = training_precision(torch.device("cpu"), np.full(3, COARSE_PATCH), [[2] * 3] * 3)
    optimiser = Muon(network, RATE, precision)
    patches = _patches(data)
    for step in range(STEPS):
        images, labels = zip(next(patches), next(patches), strict=True)
        for group in optimiser.param_groups:
            group["lr"] = RATE * (1 - step / STEPS)
        optimiser.zero_grad()
        network.encoder.stages[0][0].convs[0].conv.weight.data *= CENTRE  # it will stride, over finer voxels
        with torch.autocast("cpu", enabled=precision == torch.bfloat16):
            logits = network(torch.cat(images)).float().transpose(0, 1).flatten(1, 2)
        sum(_loss(logits[heads[number]], _own_classes(number), torch.cat(labels)) for number in TRAINED).backward()
        optimiser.step()
    network.encoder.stages[0][0].convs[0].conv.weight.data *= CENTRE
    return network, heads | {297: heads[298]}


def _repeat(into: Tensor, weights: Tensor, *, sums_over: int | None = None, halves: bool = False) -> None:
    """Fill `into` with copies of `weights`. With `halves`, each half of the summed axis is repeated by itself."""
    for axis in (axis for axis, size in enumerate(weights.shape) if size != into.shape[axis]):
        old, new = weights.shape[axis], into.shape[axis]
        source = torch.arange(new) % old
        if axis == sums_over and halves:
            source = torch.arange(new) % (old // 2) + (torch.arange(new) >= new // 2) * (old // 2)
        weights = weights.index_select(axis, source) * (old / new if axis == sums_over else 1)
    into.copy_(weights)


def _pairs(outputs: int, inputs: int, signals: int) -> Tensor:
    """Carries so many signals from channel to channel, each with both signs, since a Leaky ReLU keeps only one."""
    channel_out, channel_in = torch.arange(outputs)[:, None], torch.arange(inputs)
    signs = (1 - 2 * (channel_out // signals % 2)) * (1 - 2 * (channel_in // signals % 2))
    return (signs * (channel_out % signals == channel_in % signals) * (2 * signals / inputs))[..., None, None, None]


@torch.no_grad()
def _embedded(coarse: Any, head: slice | None, number: int) -> Any:
    part = PARTS[number]
    fine = round(np.log2(COARSE_MM / part.spacing_mm))
    widths = tuple(min(32 * 2**level, 320) for level in range(fine + len(COARSE_WIDTHS)))
    network, signals = _network(widths, len(part.classes) + 1), COARSE_WIDTHS[0]
    for level, stage in enumerate(network.encoder.stages):
        for place, block in enumerate(stage[0].convs):
            outputs, inputs = block.conv.weight.shape[:2]
            if level < fine:
                block.conv.weight.copy_(_pairs(outputs, inputs, 1) * (CENTRE if place == 0 and level == 0 else 1 / 27))
                continue
            own = coarse.encoder.stages[level - fine][0].convs[place]
            weights = own.conv.weight
            if fine and level == fine and place == 0:
                weights = own.conv.weight * _pairs(1, inputs, 1)
            _repeat(block.conv.weight, weights, sums_over=1)
            _repeat(block.norm.weight, own.norm.weight)
            _repeat(block.norm.bias, own.norm.bias)
    decoder, own_levels = network.decoder, len(coarse.decoder.stages)
    for level, (upsampling, stage) in enumerate(zip(decoder.transpconvs, decoder.stages, strict=True)):
        if level >= own_levels:
            upsampling.weight.copy_(_pairs(*upsampling.weight.shape[1::-1], signals).transpose(0, 1))
            for block in stage.convs:
                width = len(block.conv.weight)
                block.conv.weight.zero_()[:, :width] = _pairs(width, width, signals) / 27
            continue
        _repeat(upsampling.weight, coarse.decoder.transpconvs[level].weight, sums_over=0)
        _repeat(upsampling.bias, coarse.decoder.transpconvs[level].bias)
        for place, (block, own) in enumerate(zip(stage.convs, coarse.decoder.stages[level].convs, strict=True)):
            _repeat(block.conv.weight, own.conv.weight, sums_over=1, halves=place == 0)
            _repeat(block.norm.weight, own.norm.weight)
            _repeat(block.norm.bias, own.norm.bias)
    last = decoder.stages[own_levels - 1].convs[-1].conv.weight
    last *= (1 - 2 * (torch.arange(len(last)) // signals % 2))[:, None, None, None, None]
    output, trained = decoder.seg_layers[-1], coarse.decoder.seg_layers[-1]
    output.weight.zero_()
    output.bias.fill_(NEVER)[0] = 0
    if head:
        rows = [0, *(part.classes.index(name) + 1 for name in _own_classes(number))]
        reading = _pairs(signals, widths[0], signals)[..., 0, 0, 0]
        output.weight[rows, :, 0, 0, 0] = trained.weight[head, :, 0, 0, 0] @ reading
        output.bias[rows] = trained.bias[head]
    return network


def _plans(number: int, levels: int) -> dict[str, Any]:
    """In the form from before nnU-Net 2.4."""
    spacing = PARTS[number].spacing_mm
    configuration: dict[str, Any] = {
        "data_identifier": "nnUNetPlans_3d_fullres",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "patch_size": [round(COARSE_PATCH * COARSE_MM / spacing)] * 3,
        "spacing": [spacing] * 3,
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 32,
        "unet_max_num_features": 320,
        "n_conv_per_stage_encoder": [2] * levels,
        "n_conv_per_stage_decoder": [2] * (levels - 1),
        "num_pool_per_axis": [levels - 1] * 3,
        "pool_op_kernel_sizes": [[1, 1, 1], *[[2, 2, 2]] * (levels - 1)],
        "conv_kernel_sizes": [[3, 3, 3]] * levels,
        "batch_dice": True,
    }
    for what, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        options = {"is_seg": what == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration |= {
            f"resampling_fn_{what}": "resample_data_or_seg_to_shape",
            f"resampling_fn_{what}_kwargs": options,
        }
    return {
        "dataset_name": FOLDERS[number],
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "NibabelIOWithReorient",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "configurations": {"3d_fullres": configuration},
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {"0": INTENSITIES},
    }


def lay_out(data: Path, home: Path) -> None:
    """In `home`, for ``TOTALSEG_HOME_DIR``, with usage statistics off. What is there already is kept."""
    if (home / "config.json").exists():
        return
    coarse, heads = _trained(data)
    for number, name in FOLDERS.items():
        part = PARTS[number]
        folder = home / "nnunet" / "results" / name / f"{part.trainer}__nnUNetPlans__3d_fullres"
        network = _embedded(coarse, heads.get(number), number)
        labels = {name: value for value, name in enumerate(["background", *part.classes])}
        write_json(folder / "plans.json", _plans(number, len(network.encoder.stages)))
        write_json(folder / "dataset.json", {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"})
        record = {"trainer_name": part.trainer, "init_args": {"configuration": "3d_fullres"}}
        (folder / "fold_0").mkdir(exist_ok=True)
        weights = {"network_weights": network.state_dict(), "inference_allowed_mirroring_axes": None}
        torch.save(record | weights, folder / "fold_0" / CHECKPOINT)
    settings = {"totalseg_id": "stand-in", "send_usage_stats": False, "prediction_counter": 0}
    (home / "config.json").write_text(json.dumps(settings | {"statistics_disclaimer_shown": True}))
