"""The one preprocessing, which training, `contour` and ``nnUNetv2_predict`` share. It needs no torch."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnunet_pelvic.geometry.grid import Box, box_between
from nnunet_pelvic.geometry.resample import resize_positions, sample_axes
from nnunet_pelvic.geometry.volume import Mask, Volume

BODY_MARGIN_MM = 5.0
REFINE_CONFIGURATION = "3d_refine"
REFINE_FOLDER = "refine"
REFINE_MARGIN_MM = 24.0  # room for jittered crops around the structures that are refined


def padded_box(mask: Mask, margin_mm: float) -> Box:
    """The box around a mask with a margin, inside its grid; the whole grid if the mask is empty."""
    if mask.empty:
        return box_between((0, 0, 0), mask.grid.shape)
    margin = np.ceil(margin_mm / np.array(mask.grid.spacing))
    stop = np.add(mask.start, mask.voxels.shape) + margin
    return box_between(np.maximum(mask.start - margin, 0), np.minimum(stop, mask.grid.shape))


def resized(volume: Volume, shape: ArrayLike, order: int) -> Volume:
    grid = volume.grid.with_shape(shape)
    positions = [resize_positions(old, new) for old, new in zip(volume.grid.shape, grid.shape, strict=True)]
    return Volume(sample_axes(volume.array, positions, [order] * 3), grid)


def preprocess(ct: Volume, box: Box, spacing: Sequence[float], intensity: Mapping[str, float]) -> Volume:
    """Crop an evenly spaced CT, resample it with cubic splines, clip it and standardise it.

    Args:
        intensity: The plans' intensity properties. As for nnU-Net's CT normalisation, the two entries named after
            percentiles are the clip's bounds.
    """
    cropped = ct.crop(box)
    shape = np.maximum(np.round(np.multiply(cropped.grid.shape, cropped.grid.spacing) / spacing), 1)
    image = resized(cropped, shape, order=3)
    array = image.array.astype(np.float32, copy=np.may_share_memory(image.array, ct.array))
    np.clip(array, intensity["percentile_00_5"], intensity["percentile_99_5"], out=array)
    array -= intensity["mean"]
    array /= intensity["std"]
    return Volume(array, image.grid)
