"""Compiles a model for the CPU, and finds the quickest way to run it that still gives its exact contours."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.hounsfield import require_hounsfield
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.one_model import with_one_model
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.segment import Segmenter, Settings
from nnunet_pelvic.inference.trimming import belongs_in_body
from nnunet_pelvic.inference.watching import Watched, Watching
from nnunet_pelvic.model import int8
from nnunet_pelvic.model.compiled import Graph, on_this_processor
from nnunet_pelvic.model.short_cuts import NO_SHORT_CUTS, Precision, Proof, ShortCuts, Trial
from nnunet_pelvic.model.trained import SCOUT, Compiled, Model, Stage, runs_on_cpu

log = logging.getLogger(__name__)

Scan = Callable[[], Volume]
Graphs = Mapping[str, Sequence[Graph]]  # by stage

# The DSC against a clinician that short cuts may be expected to lose.
MEAN_LOSS, WORST_LOSS = 0.003, 0.01
LEAST_AGREEMENT = 0.9  # however poor the model is
ASSUMED_DSC = 0.97  # of a structure that was never scored on held-out patients
LEAST_VOXELS = 100  # of the network's, over all patients; a smaller structure says nothing
CHECK_SECONDS = 300.0
MOST_PATIENTS = 8
CALIBRATING_PATIENTS = 3
SETTLED = 0.01
TILE_FEATURES = 180e6  # voxels times first-level features, of the largest fitted tile in INT8: about 1.7 GB


@dataclass(frozen=True)
class Check:
    """What to check on.

    Attributes:
        scans: The first few are checked, and the last few calibrate INT8.
        seconds: The time for the exact contours, unless `least` patients take longer.
        force: Whether the scans are known to be of the model's site. Otherwise any that is not is passed over.
        int8: Whether to try INT8; by default where it gains much.
    """

    scans: Sequence[Scan]
    seconds: float = CHECK_SECONDS
    least: int = 2
    force: bool = False
    int8: bool | None = None


def compiled_and_proven(model: Model, check: Check, settings: Settings) -> Model:
    """Without a patient to check on, it is in float, and takes no short cut that it did not take before."""
    from nnunet_pelvic.model.compiling import float_graphs  # which needs torch

    runs_on_cpu(settings.device)  # a device that cannot be used is refused here, and not taken for a bad scan
    graphs = {name: float_graphs(stage) for name, stage in model.stages.items()}
    tries_int8 = model.is_heavy and (_gains_from_int8(model) if check.int8 is None else check.int8)
    on_cpu = replace(settings, device="cpu", exact=False)
    plain = _running(model, {}, "float32", NO_SHORT_CUTS)
    queue = list(check.scans)
    references = _references(
        Segmenter(plain, replace(settings, exact=False)), queue, check, spare=tries_int8 and model.needs_calibration
    )
    del plain  # and the networks that it has loaded
    if not references:
        return replace(_running(model, graphs, "float32", model.short_cuts), checked_short_cuts=None)
    forms: dict[Precision, Graphs] = {"bfloat16": graphs, "float32": graphs}
    calibrated_on = 0
    if tries_int8 and not model.needs_calibration:
        heavy = [name for name, stage in model.stages.items() if _takes_fewer_bits(name, stage)]
        forms["int8"] = graphs | {name: int8.self_scaling(graphs[name]) for name in heavy}
    elif tries_int8:
        checked = {scan_digest(patient.ct) for patient, _ in references}
        tiles, calibrated_on = _calibration_tiles(model, graphs, queue[::-1], checked, check, on_cpu)
        if calibrated_on:
            forms["int8"] = graphs | {name: int8.calibrated(graphs[name], tiles[name]) for name in tiles}
    trials = []
    chosen = _running(model, graphs, "float32", NO_SHORT_CUTS)
    for precision, short_cuts in _ladder(model):
        if precision not in forms:
            continue
        candidate = _running(model, forms[precision], precision, short_cuts)
        trials.append(_trial(Segmenter(candidate, on_cpu), precision, references))
        log.info("%s.", trials[-1])
        if trials[-1].passed:
            chosen = candidate
            break
    unseen = sum(bool(model.trained_on) and scan_digest(p.ct) not in model.trained_on for p, _ in references)
    proof = Proof(
        patients=len(references),
        offered=len(check.scans),
        unseen=unseen,
        calibrated_on=calibrated_on,
        trials=tuple(trials),
    )
    return replace(chosen, proof=proof)


def _gains_from_int8(model: Model) -> bool:
    """With InstanceNorm, it is only a fifth quicker than bfloat16, and its errors are ten times as large."""
    return model.needs_calibration or on_this_processor("bfloat16") != "bfloat16"


def _running(model: Model, graphs: Graphs, precision: Precision, short_cuts: ShortCuts) -> Model:
    """A stage without graphs runs in torch. Only a heavy one takes fewer bits, and the scout never."""
    stages = {}
    for name, stage in model.stages.items():
        own = precision if _takes_fewer_bits(name, stage) else "float32"
        stages[name] = replace(stage, compiled=Compiled(graphs[name].__getitem__, own) if name in graphs else None)
    return replace(model.with_stages(stages), checked_short_cuts=short_cuts, proof=None)


def _takes_fewer_bits(name: str, stage: Stage) -> bool:
    return stage.info.is_heavy and name != SCOUT


def _ladder(model: Model) -> Iterator[tuple[Precision, ShortCuts]]:
    """From the quickest way to the slowest."""
    precisions: list[Precision] = ["float32"]
    if model.is_heavy:
        precisions = list(dict.fromkeys(["int8", on_this_processor("bfloat16"), "float32"]))
    if not all(map(belongs_in_body, model.protocol.learnt)) and not model.coarse.info.is_ours:
        yield from ((precision, NO_SHORT_CUTS) for precision in precisions[:-1])
        return
    for precision in precisions:
        if not model.is_totalsegmentator:
            largest = int(TILE_FEATURES / model.coarse.info.width / {"int8": 1, "bfloat16": 1.5}.get(precision, 2.5))
            settled = SETTLED if len(model.coarse.info.folds) > 2 else 0.0
            if not model.coarse.info.configuration.architecture.has_instance_norm:
                yield precision, ShortCuts(tiles="fitted", largest_tile=largest, settled=settled)
            yield precision, ShortCuts(tiles="planned")
        if not model.coarse.info.is_ours or precision == "float32":
            yield precision, ShortCuts(tiles="needed")


def _masks(patient: Patient, segmenter: Segmenter, *, force: bool) -> dict[str, Mask]:
    drawn, _ = with_one_model(patient, segmenter, smooth=False, force=force)
    return {name: drawn[name].mask for name in drawn}


def _found(patient: Patient, segmenter: Segmenter, *, force: bool) -> dict[str, Mask]:
    masks = _masks(patient, segmenter, force=force)
    if all(mask.empty for mask in masks.values()):
        raise InputError("It shows none of the model's structures.")
    return masks


def _read(scan: Scan) -> Patient:
    ct = scan()
    require_hounsfield(ct)
    return Patient(ct)


def _references(
    exact: Segmenter, queue: list[Scan], check: Check, *, spare: bool
) -> list[tuple[Patient, dict[str, Mask]]]:
    """The first patients, which leave `queue`, and their exact contours. With `spare`, one is left in it."""
    references: list[tuple[Patient, dict[str, Mask]]] = []
    began = time.monotonic()
    while len(queue) > (spare and bool(references)) and len(references) < MOST_PATIENTS:
        if len(references) >= check.least:
            with_one_more = (time.monotonic() - began) * (1 + 1 / len(references))
            if with_one_more > check.seconds:
                break
        try:
            patient = _read(queue.pop(0))
            references.append((patient, _found(patient, exact, force=check.force)))
        except InputError as error:
            log.debug("A scan is left out of the check. %s", error)
    return references


def _trial(segmenter: Segmenter, precision: Precision, references: Sequence[tuple[Patient, dict[str, Mask]]]) -> Trial:
    """A short cut's errors are independent of the model's own, so the two add up as the sides of a right angle."""
    model = segmenter.model
    shared_cc, total_cc = (dict.fromkeys(model.protocol.names, 0.0) for _ in range(2))
    for patient, exact in references:
        for name, mask in _masks(patient, segmenter, force=True).items():
            sum_cc = mask.volume_cc + exact[name].volume_cc
            shared_cc[name] += sum_cc - Mask.union([mask, exact[name]]).volume_cc
            total_cc[name] += sum_cc
    least_cc = LEAST_VOXELS * min(math.prod(stage.info.configuration.spacing) for stage in model.stages.values()) / 1000
    agreement = {name: 2 * shared_cc[name] / total for name, total in total_cc.items() if total > least_cc}
    held_out = {name: dsc for stage in model.stages.values() for name, dsc in stage.info.held_out.items()}
    usual = {name: seen.dsc for name, seen in model.calibration.structures.items()} if model.calibration else {}
    skill = model.coarse.info.skill if model.coarse.info.is_ours else 0  # no model does better on new patients
    assumed = min(ASSUMED_DSC, skill or 1)
    errors = {name: 1 - (usual | held_out).get(name, assumed) for name in agreement}
    loss = {name: math.hypot(error, 1 - agreement[name]) - error for name, error in errors.items()}
    losses = list(loss.values())
    is_close = bool(agreement) and min(agreement.values()) >= LEAST_AGREEMENT
    return Trial(
        short_cuts=model.short_cuts,
        precision=precision,
        agreement={name: round(dsc, 4) for name, dsc in agreement.items()},
        loss={name: round(dsc, 4) for name, dsc in loss.items()},
        passed=is_close and bool(np.mean(losses) <= MEAN_LOSS) and max(losses) <= WORST_LOSS,
    )


def _calibration_tiles(
    model: Model, graphs: Graphs, scans: Sequence[Scan], checked: set[str], check: Check, settings: Settings
) -> tuple[dict[str, list[NDArray]], int]:
    """For each heavy stage, tiles of patients other than the `checked` ones; and how many those patients are."""
    running = _running(model, graphs, "bfloat16", ShortCuts(tiles="planned"))
    stages = {name: stage for name, stage in running.stages.items() if _takes_fewer_bits(name, stage)}
    watched = {stage: Watched(stage.ensemble("cpu")) for stage in stages.values()}
    tiles: dict[str, list[NDArray]] = {name: [] for name in stages}
    count = 0
    for scan in scans:
        try:
            patient = _read(scan)
            if scan_digest(patient.ct) in checked:
                continue
            _found(patient, Watching(running, settings, watched), force=check.force)
        except InputError as error:
            log.debug("A scan is left out of the calibration. %s", error)
            for ensemble in watched.values():
                ensemble.seen.clear()
            continue
        for name, stage in stages.items():
            tiles[name] += watched[stage].most_varied()
        count += 1
        if count == CALIBRATING_PATIENTS:
            break
    return tiles, count if all(tiles.values()) else 0
