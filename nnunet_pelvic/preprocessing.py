"""The one preprocessing, which training, `contour` and ``nnUNetv2_predict`` share. It needs no torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnunet_pelvic.geometry.grid import Box
from nnunet_pelvic.geometry.resample import resize_positions, sample_axes
from nnunet_pelvic.geometry.volume import Volume

BODY_MARGIN_MM = 5.0
TAIL_ENDS_HU = (-1000, 2000)
REFINE_CONFIGURATION = "3d_refine"
REFINE_FOLDER = "refine"
REFINE_MARGIN_MM = 24.0  # room for jittered crops around the structures that are refined


def resized(volume: Volume, shape: ArrayLike, order: int) -> Volume:
    grid = volume.grid.with_shape(shape)
    positions = [resize_positions(old, new) for old, new in zip(volume.grid.shape, grid.shape, strict=True)]
    return Volume(sample_axes(volume.array, positions, [order] * 3), grid)


def preprocess(ct: Volume, box: Box, configuration: Mapping[str, Any], intensity: Mapping[str, float]) -> Volume:
    """Crop an evenly spaced CT, resample it with cubic splines, clip it and standardise it.

    Args:
        configuration: From the plans. An axis within a factor ``spacing_tolerance`` of ``spacing`` is left as it is.
        intensity: The plans' intensity properties. As for nnU-Net's CT normalisation, the two entries named after
            percentiles are the clip's bounds. With a ``tail_slope``, values beyond them are compressed instead.
    """
    cropped = ct.crop(box)
    zoom = np.divide(cropped.grid.spacing, configuration["spacing"])
    zoom[np.maximum(zoom, 1 / zoom) <= configuration.get("spacing_tolerance", 1)] = 1
    image = resized(cropped, np.maximum(np.round(zoom * cropped.grid.shape), 1), order=3)
    array = image.array.astype(np.float32, copy=np.may_share_memory(image.array, ct.array))
    for plane in array:
        clipped = np.clip(plane, intensity["percentile_00_5"], intensity["percentile_99_5"])
        plane[:] = clipped + intensity.get("tail_slope", 0) * (np.clip(plane, *TAIL_ENDS_HU) - clipped)
    array -= intensity["mean"]
    array /= intensity["std"]
    return Volume(array, image.grid)
