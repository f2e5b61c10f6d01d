"""Scores a fold's held-out patients, each structure only on the slices where it is known."""

import copy
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import save_summary_json
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from scipy.special import expit

from nnunet_pelvic import paths
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.grid import Grid, shape3
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.model.calibration import Outcome, Signals, soft_dsc, write_outcomes
from nnunet_pelvic.model.covering import Coverer
from nnunet_pelvic.model.islands import GAINS_FILE, stray_voxels
from nnunet_pelvic.model.levels import slice_heights
from nnunet_pelvic.model.plans import read_json
from nnunet_pelvic.model.prediction import FLOOR_LOGIT, Prediction
from nnunet_pelvic.model.profile import PROFILE_FILE, Profile
from nnunet_pelvic.model.provenance import DATASET_FILE
from nnunet_pelvic.model.rounds import Rounds
from nnunet_pelvic.model.torch_backend import TorchEnsemble, for_prediction
from nnunet_pelvic.plugin.properties import tissues_of
from nnunet_pelvic.scratch import scratch_folder
from nnunet_pelvic.structures.annotation import Range, annotated_ranges
from nnunet_pelvic.structures.codes import decode
from nnunet_pelvic.trainers.data.cases import canonical_image


def overlap(found: Mask, truth: Mask, known: Range, skipped: Collection[int] = ()) -> dict[str, float]:
    """Counts under nnU-Net's names. Where neither has a voxel, Dice is NaN."""
    box = Mask.union([found, truth]).box
    slices = np.arange(box[0].start, box[0].stop)
    is_scored = (slices >= known[0]) & (slices <= known[1]) & ~np.isin(slices, list(skipped))
    predicted = found.within(box)[is_scored]
    reference = truth.within(box)[is_scored]
    both = int(np.count_nonzero(predicted & reference))
    extra = int(np.count_nonzero(predicted)) - both
    missed = int(np.count_nonzero(reference)) - both
    dice = 2 * both / (2 * both + extra + missed) if both + extra + missed else np.nan
    return {"Dice": dice, "TP": both, "FP": extra, "FN": missed}


def _export(
    trainer: Any, ensemble: TorchEnsemble, dataset: Any, case: str, target: Path, save_probabilities: bool
) -> tuple[Prediction, dict[str, Any]]:
    """Returns the prediction, and the case's properties."""
    plans, configuration = trainer.plans_manager, trainer.configuration_manager
    data, _, _, properties = dataset.load_case(case)
    image, body = canonical_image(data, properties, plans.transpose_backward)
    strides = configuration.network_arch_init_kwargs["strides"]
    coverer = Coverer(
        image.grid.shape, ensemble.patch, step=shape3(np.take(np.prod(strides, axis=0), plans.transpose_backward))
    )
    outputs = frozenset(map(trainer.info.protocol.names.index, trainer.names))
    prediction = Rounds(image, ensemble, coverer, body.on(image.grid), outputs=outputs).run()
    logits = np.full((len(trainer.info.protocol.names), *image.grid.shape), FLOOR_LOGIT, np.float16)
    for output in outputs:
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
    return prediction, properties


@dataclass(frozen=True)
class _Scored:
    """Attributes:
    counts: Those of each structure that is known.
    gains: The Dice that it gains when its islands are removed.
    """

    file: str
    counts: dict[str, dict[str, float]]
    gains: dict[str, float]
    outcomes: list[Outcome]


def _score(trainer: Any, case: str, file: Path, prediction: Prediction, likeness: float) -> _Scored:
    info, recorded = trainer.info, trainer.info.cases[case]
    found = decode(read_volume(file), info)
    reference = Path(trainer.preprocessed_dataset_folder_base, paths.PREPROCESSED_LABELS, file.name)
    truth = decode(read_volume(reference), info)
    extents = {name: (mask.box[0].start, mask.box[0].stop - 1) for name, mask in truth.items() if not mask.empty}
    ranges = annotated_ranges(info.protocol, extents, recorded.unknown, recorded.absent)
    counts, gains, outcomes = {}, {}, []
    for name in trainer.names:
        is_contoured = name in extents and name not in recorded.unknown
        is_invented = name in recorded.absent and not found[name].empty
        if not (is_contoured or is_invented):
            continue
        mask, skipped = found[name], recorded.skipped.get(name, ())
        counts[name] = overlap(mask, truth[name], ranges[name], skipped)
        if not mask.empty:
            kept = Mask.from_array(mask.voxels & ~stray_voxels(mask.voxels, mask.grid.spacing), mask.grid, mask.start)
            gains[name] = overlap(kept, truth[name], ranges[name], skipped)["Dice"] - counts[name]["Dice"]
        scored, field = mask.between(*ranges[name]), prediction.field(info.protocol.names.index(name))
        if field and not scored.empty and np.isfinite(counts[name]["Dice"]):
            signals = Signals.of(
                info.protocol[name], scored, _soft_dsc(field.logits, mask.grid, ranges[name]), likeness
            )
            outcomes.append(Outcome(structure=name, dsc=counts[name]["Dice"], signals=signals))
    return _Scored(file.name, counts, gains, outcomes)


def _soft_dsc(logits: Volume, stored: Grid, known: Range) -> float:
    """On the slices of `stored` that are known."""
    slices = np.interp(slice_heights(logits.grid), slice_heights(stored), np.arange(stored.shape[0])).round()
    values = logits.array[(slices >= known[0]) & (slices <= known[1])]
    return soft_dsc(expit(values), values > 0)


def _score_all(
    trainer: Any, cases: Sequence[str], folder: Path, deadline: float | None, *, save_probabilities: bool = False
) -> Iterator[_Scored]:
    """Predict the cases into `folder`. After the `deadline`, by `time.monotonic`, no further one is begun."""
    dataset = trainer.open_dataset()
    network = copy.deepcopy(trainer.network)
    network.decoder.deep_supervision = False
    patch, forward = trainer.configuration_manager.patch_size, trainer.plans_manager.transpose_forward
    ensemble = TorchEnsemble([for_prediction(network)], patch, forward, trainer.device)
    site = Profile.model_validate(read_json(trainer.model_folder / PROFILE_FILE)).site
    for done, case in enumerate(cases):
        if done and deadline is not None and time.monotonic() > deadline:
            trainer.print_to_log_file(f"Time is up: {done} of {len(cases)} held-out patients were scored.")
            return
        prediction, properties = _export(trainer, ensemble, dataset, case, folder / case, save_probabilities)
        likeness = site.find(tissues_of(properties)).score if site else 0.0
        yield _score(trainer, case, folder / f"{case}.nii.gz", prediction, likeness)


def calibrate(trainer: Any, withheld: Sequence[str], deadline: float | None) -> None:
    """Record how the network does on patients that it has not trained on yet."""
    with scratch_folder() as folder:
        outcomes = [outcome for case in _score_all(trainer, withheld, folder, deadline) for outcome in case.outcomes]
    write_outcomes(Path(trainer.output_folder), outcomes)


def validate(trainer: Any, *, save_probabilities: bool) -> dict[str, float]:
    """Write nnU-Net's ``validation`` folder, and what removing islands gains. Returns each structure's mean DSC.

    A contour of an absent organ scores 0. After the run's deadline, no further patient is begun.
    """
    info, folder, deadline = trainer.info, Path(trainer.output_folder, "validation"), trainer.run.deadline
    folder.mkdir(exist_ok=True)
    write_json(folder / DATASET_FILE, trainer.dataset_json)
    _, held_out = trainer.do_split()
    cases = list(_score_all(trainer, held_out, folder, deadline, save_probabilities=save_probabilities))
    per_case = []
    scores, all_gains = defaultdict(list), defaultdict(list)
    for case in cases:
        for name, counts in case.counts.items():
            scores[name].append(counts["Dice"])
        for name, gain in case.gains.items():
            all_gains[name].append(gain)
        metrics = {tuple(info.region(name)): counts for name, counts in case.counts.items()}
        per_case.append({"prediction_file": case.file, "reference_file": case.file, "metrics": metrics})
    write_outcomes(folder.parent, [outcome for case in cases for outcome in case.outcomes])
    means = {name: float(np.nanmean(scores[name])) for name in trainer.names if scores[name]}
    summary = {
        "metric_per_case": per_case,
        "mean": {tuple(info.region(name)): {"Dice": dice} for name, dice in means.items()},
        "foreground_mean": {"Dice": float(np.mean(list(means.values()))) if means else None},
    }
    write_json(folder / GAINS_FILE, {name: float(np.nansum(values)) for name, values in all_gains.items()})
    save_summary_json(summary, str(folder / "summary.json"))
    return means
