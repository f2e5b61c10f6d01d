"""Makes a model folder ready for the CPU, once: at the end of training, or when it is first used."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.inference.proving import Check, Scan, compiled_and_proven
from nnunet_pelvic.inference.segment import Settings
from nnunet_pelvic.model.compiled import is_available
from nnunet_pelvic.model.orientation import orientation_of
from nnunet_pelvic.model.plans import read_json
from nnunet_pelvic.model.provenance import DATASET_FILE, same_dataset
from nnunet_pelvic.model.shelf import from_shelf, shelve, writable_place
from nnunet_pelvic.model.trained import Model, has_torch, runs_on_cpu
from nnunet_pelvic.structures.dataset_info import DatasetInfo

log = logging.getLogger(__name__)

LIGHT_SECONDS = 20.0  # for checking a small network


def can_be_compiled(model: Model) -> bool:
    return is_available() and has_torch() and not model.coarse.info.is_flat


def compiled(model: Model, check: Check, settings: Settings) -> Model:
    if not model.is_heavy:
        check = replace(check, seconds=min(check.seconds, LIGHT_SECONDS))
    return compiled_and_proven(model, check, settings)


def made_ready(model: Model, check: Check, settings: Settings) -> Model:
    """The model as it is if it has been checked, is a package, or its compiled form could not be kept."""
    if not is_due(model, len(check.scans)) or not check.scans:
        return model
    file = writable_place(model.shelf)
    if file is None:
        log.warning(
            "%s runs slowly, since its compiled form may not be written to %s.", model.name, model.shelf[-1].parent
        )
        return model
    log.info("Compiling %s for the CPU, and checking its short cuts. This is done once.", model.name)
    try:
        ready = compiled(model, check, settings)
    except RuntimeError as error:  # as OpenVINO and NNCF raise for a layer that they lack
        log.warning("%s cannot be compiled, and runs slowly: %s", model.name, str(error).strip().partition("\n")[0])
        return model
    if not ready.proof:
        return model
    try:
        shelve(ready, file)
    except OSError as error:
        log.warning("The compiled model could not be kept in %s (%s).", file.parent, error.strerror)
    return ready


def is_due(model: Model, patients: int = 0) -> bool:
    """A model that was checked on the only patient there was gets INT8 once there are two."""
    if not model.shelf or not can_be_compiled(model):
        return False
    return model.proof is None or (model.needs_calibration and model.proof.offered < 2 <= patients)


def needs_compiling(model: Model, patients: int, settings: Settings) -> bool:
    return not settings.exact and is_due(model, patients) and runs_on_cpu(settings.device)


def ready_for_use(model: Model, scans: Sequence[Scan], settings: Settings) -> Model:
    """For a run on the CPU. It is checked on its own dataset if that is here, and otherwise on `scans`."""
    orientation_of(model, settings.orientation)
    if not needs_compiling(model, len(scans), settings):
        return model
    latest = from_shelf(model.shelf, lambda: model)  # another call may have compiled it since it was opened
    own = dataset_scans(model)
    check = Check(own, least=1, force=True) if len(own) > 1 else Check(scans, least=1)
    return made_ready(latest, check, settings)


def dataset_scans(model: Model) -> list[Scan]:
    """Those of the model's dataset, if it is here: held-out patients first, and so that any first few span the rest."""
    raw = paths.root("nnUNet_raw") / model.coarse.info.plans.dataset_name
    file = raw / DATASET_FILE
    if not model.profile or not file.exists() or not same_dataset(read_json(file), model.dataset_json):
        return []
    cases = DatasetInfo.from_dataset_json(model.dataset_json).cases
    images = {name: raw / paths.image_file(name) for name in cases}
    kinds: dict[tuple[bool, str, str], list[Path]] = {}
    validated = _validated_on(raw, model.coarse.info.folds)
    for name, case in cases.items():
        if images[name].exists() and set(model.protocol.names) - {*case.absent}:
            kinds.setdefault((name not in validated, case.position or "", case.sex or ""), []).append(images[name])
    held_out = raw / paths.HELD_OUT
    scans: list[Scan] = [case.ct for case in find_cases(held_out).cases] if held_out.exists() else []
    for is_trained_on in (False, True):
        groups = [_spanning(kinds[kind]) for kind in sorted(kinds) if kind[0] == is_trained_on]
        scans += [partial(read_volume, image) for turn in zip_longest(*groups) for image in turn if image]
    return scans


def _validated_on(raw: Path, folds: Sequence[str]) -> set[str]:
    """The cases that one of these folds did not train on. Fold all keeps the first fold's back until its last steps."""
    splits = json.loads((raw / paths.SPLITS).read_bytes())
    numbers = [int(fold) if fold.isdecimal() else 0 for fold in folds]
    return {name for number, split in enumerate(splits) if number in numbers for name in split["val"]}


def _spanning(images: Sequence[Path]) -> list[Path]:
    """The median, the smallest, the largest, and then those between. A file's size stands for its patient's."""
    ranked = sorted(images, key=lambda image: (image.stat().st_size, image.name))
    shares = [0.5, 0, 1, *(part / parts for parts in (4, 8) for part in range(1, parts, 2))]
    return list(dict.fromkeys([*(ranked[round(share * (len(ranked) - 1))] for share in shares), *ranked]))
