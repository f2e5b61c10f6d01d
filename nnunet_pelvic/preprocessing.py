"""The one preprocessing, which training, `contour` and ``nnUNetv2_predict`` share. It needs no torch."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict

from nnunet_pelvic.geometry.grid import Box
from nnunet_pelvic.geometry.memory import HOST, Memory
from nnunet_pelvic.geometry.resample import resize_positions, sample_axes
from nnunet_pelvic.geometry.volume import Volume

BODY_MARGIN_MM = 5.0
TAIL_ENDS_HU = (-1000, 2000)
REFINE_CONFIGURATION = "3d_refine"
REFINE_FOLDER = "refine"
REFINE_MARGIN_MM = 24.0  # room for jittered crops around the structures that are refined


class PlansPart(BaseModel):
    """A part of nnU-Net's plans. Keys that are not named here are kept."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def to_dict(self) -> dict[str, Any]:
        """As nnU-Net takes it: the keys that were given, and no default."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    def changed(self, **values: object) -> Self:
        return self.model_copy(update=values)


class Sampling(PlansPart):
    """What a configuration says of the voxels that its network is given.

    Attributes:
        spacing_tolerance: An axis within this factor of `spacing` is left as it is.
        refined_codes: For the fine stage, the label values that its training crops are centred on.
    """

    spacing: tuple[float, ...]
    spacing_tolerance: float = 1.0
    refined_codes: tuple[int, ...] = ()


class Intensities(PlansPart):
    """In HU. As for nnU-Net's CT normalisation, the two entries named after percentiles are the clip's bounds.

    Attributes:
        tail_slope: Above zero, values beyond the bounds are compressed by this factor instead of clipped.
        padding: The standardised value that nnU-Net's padding with zeros is to stand for. The network adds it back.
    """

    mean: float
    std: float
    percentile_00_5: float
    percentile_99_5: float
    tail_slope: float = 0.0
    padding: float = 0.0


def resized(volume: Volume, shape: ArrayLike, order: int, memory: Memory = HOST) -> Volume:
    grid = volume.grid.with_shape(shape)
    positions = [resize_positions(old, new) for old, new in zip(volume.grid.shape, grid.shape, strict=True)]
    return Volume(sample_axes(volume.array, positions, [order] * 3, memory), grid)


def preprocess(ct: Volume, box: Box, sampling: Sampling, intensities: Intensities, memory: Memory = HOST) -> Volume:
    """Crop an evenly spaced CT, resample it with cubic splines, clip it and standardise it."""
    cropped = ct.crop(box)
    zoom = np.divide(cropped.grid.spacing, sampling.spacing)
    zoom[np.maximum(zoom, 1 / zoom) <= sampling.spacing_tolerance] = 1
    image = resized(cropped, np.maximum(np.round(zoom * cropped.grid.shape), 1), 3, memory)
    array = image.array.astype(np.float32, copy=np.may_share_memory(image.array, ct.array))
    for plane in array:
        clipped = np.clip(plane, intensities.percentile_00_5, intensities.percentile_99_5)
        plane[:] = clipped + intensities.tail_slope * (np.clip(plane, *TAIL_ENDS_HU) - clipped)
    array -= intensities.mean
    array /= intensities.std
    array -= intensities.padding
    return Volume(array, image.grid)
