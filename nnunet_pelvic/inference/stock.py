"""What it takes to follow nnU-Net's own preprocessing and export, for plans that name them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Grid, bounding_box, box_between, shape3
from nnunet_pelvic.geometry.memory import Memory
from nnunet_pelvic.geometry.resample import resize_positions, sample_axes
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.model.orientation import ORIENTATIONS
from nnunet_pelvic.model.prediction import FLOOR_LOGIT, Placed
from nnunet_pelvic.model.trained import StageInfo, require_torch
from nnunet_pelvic.plugin.properties import preprocessed_grid
from nnunet_pelvic.preprocessing import Intensities

DEFAULT_RESAMPLER = "resample_data_or_seg_to_shape"
DEFAULT_PREPROCESSING = {
    "preprocessor_name": "DefaultPreprocessor",
    "normalization_schemes": ["CTNormalization"],
    "resampling_fn_data": DEFAULT_RESAMPLER,
    "resampling_fn_data_kwargs": {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": None},
}
THICK_FACTOR = 3
CONTENDER_LOGIT = 4.0  # a class this close to the best one may win once both are interpolated


def standardised(array: NDArray, intensities: Intensities) -> NDArray[np.float32]:
    """nnU-Net's CT normalisation."""
    values = np.clip(array, intensities.percentile_00_5, intensities.percentile_99_5, dtype=np.float32)
    values -= intensities.mean
    values /= max(intensities.std, 1e-8)
    return values


def has_default_preprocessing(stage: StageInfo) -> bool:
    entries = stage.configuration.to_dict()
    return all(entries.get(key) == value for key, value in DEFAULT_PREPROCESSING.items())


def preprocess(stage: StageInfo, dataset_json: dict[str, Any], ct: Volume, orientation: str, memory: Memory) -> Volume:
    """nnU-Net's default is computed here, many times quicker and without torch. Any other is left to nnU-Net."""
    ct = ct.reoriented(ORIENTATIONS[orientation])
    if not has_default_preprocessing(stage):
        return _through_nnunet(stage, dataset_json, ct)
    cropped = ct.crop(bounding_box(ct.array))
    values = standardised(cropped.array, stage.plans.intensities)
    shape = np.round(np.divide(ct.grid.spacing, _planned_spacing(stage, ct.grid)) * values.shape)
    positions = [resize_positions(old, new) for old, new in zip(values.shape, shape3(shape), strict=True)]
    thick = _thick_axis(stage, ct.grid, None)
    if thick is not None:  # slices are picked first, since each is kept within its own range
        values = values.take(np.floor(positions[thick] + 0.5).astype(int).clip(0, values.shape[thick] - 1), thick)
        positions[thick] = np.arange(values.shape[thick], dtype=float)
    within = tuple(axis for axis in range(3) if axis != thick)
    limits = values.min(within, keepdims=True), values.max(within, keepdims=True)
    resampled = sample_axes(values, positions, [3, 3, 3], memory)
    return Volume(np.clip(resampled, *limits), cropped.grid.with_shape(shape))


def _through_nnunet(stage: StageInfo, dataset_json: dict[str, Any], ct: Volume) -> Volume:
    require_torch("this model's preprocessing")
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans = PlansManager(stage.plans.to_dict())
    configuration = plans.get_configuration(plans.available_configurations[0])
    data, _, properties = configuration.preprocessor_class(verbose=False).run_case_npy(
        ct.array[None], None, {"spacing": list(ct.grid.spacing)}, plans, configuration, dataset_json
    )
    grid = preprocessed_grid(ct.grid, properties, data.shape[1:], plans.transpose_backward)
    return Volume(data[0].transpose(plans.transpose_backward), grid)


def _planned_spacing(stage: StageInfo, grid: Grid) -> NDArray:
    """On the image's axes. A 2D network keeps the image's slices."""
    first = grid.spacing[stage.plans.transpose_forward[0]]
    return np.take([first, *stage.configuration.spacing][-3:], stage.plans.transpose_backward)


def _thick_axis(stage: StageInfo, grid: Grid, forced: object, *, planned_first: bool = False) -> int | None:
    """The axis that nnU-Net resamples apart from the others: the one coarsest, if it is over three times the finest."""
    if forced is False:
        return None
    spacings = [np.array(grid.spacing), _planned_spacing(stage, grid)]
    for spacing in reversed(spacings) if planned_first else spacings:
        if forced or spacing.max() / spacing.min() > THICK_FACTOR:
            return int(spacing.argmax()) if np.count_nonzero(spacing == spacing.max()) == 1 else None
    return None


def nearest_axes(stage: StageInfo, grid: Grid) -> tuple[int, ...]:
    """The axis along which nnU-Net takes the nearest logits instead of interpolating, as it does for thick slices."""
    options = stage.configuration.resampling_fn_probabilities_kwargs
    if stage.configuration.resampling_fn_probabilities != DEFAULT_RESAMPLER or options.get("order_z"):
        return ()
    thick = _thick_axis(stage, grid, options.get("force_separate_z"), planned_first=True)
    return () if thick is None else (thick,)


def leads(logits: NDArray, outputs: Sequence[int]) -> NDArray:
    """How far each of these competing outputs is ahead of its strongest rival."""
    best = logits[0].copy()
    second = np.full_like(best, -np.inf)
    lesser = np.empty_like(best)
    for plane in logits[1:]:
        np.maximum(second, np.minimum(best, plane, out=lesser), out=second)
        np.maximum(best, plane, out=best)
    ahead = logits[list(outputs)]
    for plane in ahead:
        plane -= np.where(plane == best, second, best)
    return ahead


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
