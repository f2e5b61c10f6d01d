"""What it takes to follow nnU-Net's own preprocessing and export, for plans that name them."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import CANONICAL_AXES, Grid, box_between
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.model.tiling import FLOOR_LOGIT, Placed
from nnunet_pelvic.model.trained import StageInfo
from nnunet_pelvic.plugin.properties import preprocessed_grid

# Where the array axes (slice, row, column) point, for each orientation code.
ORIENTATIONS = {
    code: np.array(CANONICAL_AXES) * [[1 if letter in "LPS" else -1] for letter in code[::-1]]
    for code in map("".join, product("LR", "PA", "SI"))
}
CONTENDER_LOGIT = 4.0  # a class this close to the best one may win once both are interpolated


def known_orientation(stage: StageInfo) -> str | None:
    """How the model's reader turns images; None if it takes them as they are stored."""
    reader = stage.plans.image_reader_writer
    return "LPS" if reader == "PelvicIO" else "RAS" if reader.endswith("WithReorient") else None


def preprocess(stage: StageInfo, dataset_json: dict[str, Any], ct: Volume, orientation: str) -> Volume:
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans = PlansManager(stage.plans.to_dict())
    configuration = plans.get_configuration(plans.available_configurations[0])
    ct = ct.reoriented(ORIENTATIONS[known_orientation(stage) or orientation])
    data, _, properties = configuration.preprocessor_class(verbose=False).run_case_npy(
        ct.array[None], None, {"spacing": list(ct.grid.spacing)}, plans, configuration, dataset_json
    )
    grid = preprocessed_grid(ct.grid, properties, data.shape[1:], plans.transpose_backward)
    return Volume(data[0].transpose(plans.transpose_backward), grid)


def nearest_axis(stage: StageInfo, grid: Grid) -> int | None:
    """The axis along which nnU-Net takes the nearest logits instead of interpolating, as it does for thick slices."""
    if stage.configuration.resampling_fn_probabilities != "resample_data_or_seg_to_shape":
        return None
    from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis

    forward = stage.plans.transpose_forward
    options = stage.configuration.resampling_fn_probabilities_kwargs
    original = np.take(grid.spacing, forward).tolist()
    planned = [original[0], *stage.configuration.spacing][-3:]
    separate, axis = determine_do_sep_z_and_axis(options.get("force_separate_z"), planned, original)
    return forward[axis] if separate and not options.get("order_z") else None


def contenders(logits: NDArray) -> NDArray:
    """Competing outputs, shifted voxel by voxel so that those near the best are positive. No ranking changes."""
    return logits - (logits.max(axis=0) - CONTENDER_LOGIT)


def margins(classes: Sequence[Placed | None], grid: Grid) -> list[Volume | None]:
    """How far each class is ahead of its strongest rival, in its own box of `grid`."""
    best, second = np.full((2, *grid.shape), FLOOR_LOGIT, np.float32)
    boxes = [placed and box_between(placed[1], np.add(placed[1], placed[0].grid.shape)) for placed in classes]
    for placed, box in zip(classes, boxes, strict=True):
        if placed and box:
            second[box] = np.maximum(second[box], np.minimum(best[box], placed[0].array))
            best[box] = np.maximum(best[box], placed[0].array)
    ahead: list[Volume | None] = [None] * len(classes)
    for index, (placed, box) in enumerate(zip(classes, boxes, strict=True)):
        if placed and box:
            own = placed[0]
            ahead[index] = Volume(own.array - np.where(own.array == best[box], second[box], best[box]), own.grid)
    return ahead
