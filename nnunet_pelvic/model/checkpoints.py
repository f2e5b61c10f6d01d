"""Reads nnU-Net's checkpoints without running anything in them, and refuses damaged ones."""

import datetime
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.folds import Effort
from nnunet_pelvic.model.recipe import resolve
from nnunet_pelvic.model.weights import are_finite
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo

UNREADABLE = (zipfile.BadZipFile, zlib.error, pickle.PickleError, RuntimeError, EOFError, OSError, ValueError, KeyError)
FORMAT_1_LEAST_SHARE = 0.5  # of its time, which a timed fold of format 1 spent on training at least


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Only tensors, plain values and NumPy's numbers are let through."""
    fold = path.parent.name.removeprefix("fold_")
    remedy = f"Copy it again, or train that fold again with `train --folds {fold} --overwrite`."
    scalar = np.float64().__reduce__()[0]
    numbers: list[Any] = [
        scalar,
        (scalar, "numpy.core.multiarray.scalar"),
        np.dtype,
        *(type(np.dtype(c)) for c in "?bhilqefd"),
    ]
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes a CRC for every tensor, but never checks one
            damaged = archive.testzip()
        if damaged:
            raise InputError(f"{path} is damaged: {damaged} does not match its CRC. {remedy}")
        with torch.serialization.safe_globals(numbers):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        weights = as_arrays(checkpoint["network_weights"])
    except PermissionError as error:
        raise InputError(f"{path} may not be read by this user. Change its permissions.") from error
    except UNREADABLE as error:
        raise InputError(f"{path} is damaged, or holds more than weights and numbers. {remedy}") from error
    if not are_finite(weights):
        raise InputError(f"{path} is damaged: some of its weights are not finite numbers. {remedy}")
    return checkpoint


def as_arrays(weights: Mapping[str, torch.Tensor]) -> dict[str, NDArray]:
    return {name: tensor.detach().numpy() for name, tensor in weights.items()}


def recorded_effort(checkpoint: Mapping[str, Any]) -> Effort:
    """A checkpoint of nnU-Net's own trainers counts as a full run, since they have no other kind."""
    arguments = checkpoint["init_args"]
    if "schedule" not in arguments:
        return Effort(recipe_steps=0)
    schedule = arguments["schedule"]
    if "total_steps" in schedule:
        return Effort(schedule["total_steps"], schedule["seconds"], schedule["steps"])
    return _effort_of_format_1(checkpoint)


def _effort_of_format_1(checkpoint: Mapping[str, Any]) -> Effort:
    """It does not hold what was asked for. A run whose progress did not follow its steps was timed."""
    arguments = checkpoint["init_args"]
    recipe = DatasetInfo.from_dataset_json(arguments["dataset_json"]).protocol.recipe
    recipe_steps = resolve(recipe, arguments["plans"][KEY]["size"], plans_version=1).steps
    steps = arguments["schedule"]["steps"]
    progress = arguments["schedule"]["progress"]
    if progress == steps / recipe_steps:
        return Effort(recipe_steps, None, steps)
    log = checkpoint["logging"]
    trained = sum(log["epoch_end_timestamps"]) - sum(log["epoch_start_timestamps"])
    return Effort(recipe_steps, trained / progress / FORMAT_1_LEAST_SHARE, steps)


def end_date(checkpoint: Mapping[str, Any], path: Path) -> datetime.date:
    ends = (checkpoint.get("logging") or {}).get("epoch_end_timestamps") or [path.stat().st_mtime]
    return datetime.datetime.fromtimestamp(ends[-1], datetime.UTC).date()


def last_dice(checkpoint: Mapping[str, Any]) -> float:
    scores = (checkpoint.get("logging") or {}).get("mean_fg_dice") or [0]
    return float(np.nan_to_num(scores[-1]))
