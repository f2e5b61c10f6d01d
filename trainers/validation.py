"""Scores a fold's held-out patients, each structure only on the slices where it was contoured."""

import copy
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import save_summary_json
from nnunetv2.inference.export_prediction import export_prediction_from_logits

from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.model.islands import GAINS_FILE, stray_voxels
from nnunet_pelvic.model.tiling import FLOOR_LOGIT, Tiler
from nnunet_pelvic.model.torch_backend import TorchEnsemble, for_prediction
from nnunet_pelvic.structures.annotation import Range, annotated_ranges
from nnunet_pelvic.structures.codes import decode
from nnunet_pelvic.trainers.data.cases import canonical_image


def overlap(found: Mask, truth: Mask, known: Range) -> dict[str, float]:
    """Counts under nnU-Net's names. `truth` must not be empty."""
    box = Mask.union([found, truth]).box
    slices = np.arange(box[0].start, box[0].stop)
    a, b = (mask.within(box)[(slices >= known[0]) & (slices <= known[1])] for mask in (found, truth))
    both, predicted, reference = (int(np.count_nonzero(voxels)) for voxels in (a & b, a, b))
    dice = 2 * both / (predicted + reference) if predicted + reference else np.nan
    return {"Dice": dice, "TP": both, "FP": predicted - both, "FN": reference - both}


def _export(
    trainer: Any, ensemble: TorchEnsemble, dataset: Any, case: str, target: Path, save_probabilities: bool
) -> None:
    plans, configuration = trainer.plans_manager, trainer.configuration_manager
    data, _, _, properties = dataset.load_case(case)
    image, body = canonical_image(data, properties, plans.transpose_backward)
    prediction = Tiler(image, ensemble, body.on(image.grid)).fast()
    logits = np.full((len(trainer.info.protocol.names), *image.grid.shape), FLOOR_LOGIT, np.float16)
    for output in map(trainer.info.protocol.names.index, trainer.names):
        if field := prediction.field(output):
            logits[output] = field.logits.on(image.grid, order=0, outside=FLOOR_LOGIT).array
    logits = logits.transpose(0, *(axis + 1 for axis in plans.transpose_forward))
    export_prediction_from_logits(
        logits,
        properties,
        configuration,
        plans,
        trainer.dataset_json,
        str(target),
        save_probabilities,
        torch.get_num_threads(),
    )


def validate(trainer: Any, *, save_probabilities: bool, deadline: float | None = None) -> dict[str, float]:
    """Write nnU-Net's ``validation`` folder, and what removing islands gains. Returns each structure's mean DSC.

    After the `deadline`, by `time.monotonic`, no further patient is begun.
    """
    info, folder = trainer.info, Path(trainer.output_folder, "validation")
    folder.mkdir(exist_ok=True)
    write_json(folder / "dataset.json", trainer.dataset_json)
    _, held_out = trainer.do_split()
    dataset = trainer.dataset_class(trainer.preprocessed_dataset_folder)
    patch, forward = trainer.configuration_manager.patch_size, trainer.plans_manager.transpose_forward
    ensemble = TorchEnsemble([for_prediction(copy.deepcopy(trainer.module))], patch, forward, trainer.device)
    per_case: list[dict[str, Any]] = []
    scores, gains = defaultdict(list), defaultdict(list)
    for case in held_out:
        if per_case and deadline is not None and time.monotonic() > deadline:
            trainer.print_to_log_file(f"Time is up: {len(per_case)} of {len(held_out)} held-out patients were scored.")
            break
        _export(trainer, ensemble, dataset, case, folder / case, save_probabilities)
        files = [
            where / f"{case}.nii.gz"
            for where in (folder, Path(trainer.preprocessed_dataset_folder_base, "gt_segmentations"))
        ]
        found, truth = (decode(read_volume(file), info) for file in files)
        extents = {name: (mask.box[0].start, mask.box[0].stop - 1) for name, mask in truth.items() if not mask.empty}
        ranges, metrics = annotated_ranges(info.protocol, extents, info.cases[case].unknown), {}
        for name in set(trainer.names) & set(extents) - set(info.cases[case].unknown):
            mask = found[name]
            metrics[tuple(info.region(name))] = plain = overlap(mask, truth[name], ranges[name])
            scores[name].append(plain["Dice"])
            if not mask.empty:
                kept = Mask.from_array(
                    mask.voxels & ~stray_voxels(mask.voxels, mask.grid.spacing), mask.grid, mask.start
                )
                gains[name].append(overlap(kept, truth[name], ranges[name])["Dice"] - plain["Dice"])
        per_case.append({"prediction_file": files[0].name, "reference_file": files[1].name, "metrics": metrics})
    means = {name: float(np.nanmean(scores[name])) for name in trainer.names if scores[name]}
    summary = {
        "metric_per_case": per_case,
        "mean": {tuple(info.region(name)): {"Dice": dice} for name, dice in means.items()},
        "foreground_mean": {"Dice": float(np.mean(list(means.values()))) if means else None},
    }
    save_summary_json(summary, str(folder / "summary.json"))
    write_json(folder / GAINS_FILE, {name: float(np.nansum(values)) for name, values in gains.items()})
    return means
