"""Runs TotalSegmentator's networks as its own program does with ``--roi_subset``.

A network of 6 mm finds the classes. The CT is cropped around them, turned to RAS, and resampled linearly from its
first voxel to its last. Each part's classes compete, and a later part paints over an earlier one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_pelvic.geometry.grid import Box, Grid, box_between, shape3, triple
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference import stock
from nnunet_pelvic.inference.sighting import Sighting
from nnunet_pelvic.model.ensemble import Ensemble
from nnunet_pelvic.model.orientation import ORIENTATIONS
from nnunet_pelvic.model.prediction import FLOOR_LOGIT, Field, Prediction
from nnunet_pelvic.model.tiling import Tiler
from nnunet_pelvic.model.trained import SCOUT, Model, Stage
from nnunet_pelvic.preprocessing import BODY_MARGIN_MM

TILE_STEP = 0.8
CROP_MARGIN_MM = 20


@dataclass(frozen=True)
class InParts:
    """With `skips`, only the tiles in which the scout saw a part's classes are run."""

    model: Model
    ensemble: Callable[[Stage], Ensemble]
    skips: bool

    def __call__(self, ct: Volume, body: Mask) -> list[Sighting]:
        names = self.model.protocol.names
        scouted = self._scout(ct, names)
        cropped = ct.crop(self._box(scouted, ct.grid, body))
        image = self._resampled(cropped, self.model.coarse)
        fields: dict[str, Field | None] = {}
        for stage in (stage for name, stage in self.model.stages.items() if name != SCOUT):
            own = [name for name in names if name in stage.info.classes]
            tiler = self._tiler(stage, image, own)
            if self.skips:
                prediction = tiler.within(_needed(own, scouted, body, image.grid), range(len(own)))
            else:
                prediction = tiler.everywhere()
            taken = prediction.field(len(own))
            for earlier in filter(None, fields.values()):
                _paint_over(earlier, taken)
            fields |= {name: _field(prediction, output) for output, name in enumerate(own)}
        return [Sighting(name, fields[name]).seen_within(cropped.grid, ct.grid) for name in names]

    def _scout(self, ct: Volume, names: Sequence[str]) -> dict[str, Field]:
        """The classes that it found."""
        stage = self.model.parts.get(SCOUT)
        if stage is None:
            return {}
        prediction = self._tiler(stage, self._resampled(ct, stage), names).everywhere()
        fields = {name: _field(prediction, output) for output, name in enumerate(names)}
        return {name: field for name, field in fields.items() if field and not field.mask().empty}

    def _box(self, scouted: Mapping[str, Field], grid: Grid, body: Mask) -> Box:
        placed = filter(None, (field.on(grid) for field in scouted.values()))
        masks = [Mask.from_array(logits.array > 0, grid, start) for logits, start in placed]
        if all(mask.empty for mask in masks):
            return body.padded_box(BODY_MARGIN_MM) if self.skips else box_between((0, 0, 0), grid.shape)
        found = Mask.union(masks)
        margin = (CROP_MARGIN_MM / _as_in_nifti(grid)).astype(int)
        stop = np.add(found.start, found.voxels.shape) + margin
        return box_between(np.maximum(found.start - margin, 0), np.minimum(stop, grid.shape))

    def _resampled(self, ct: Volume, stage: Stage) -> Volume:
        ct = ct.reoriented(ORIENTATIONS["RAS"])
        old = np.array(ct.grid.shape)
        new = np.maximum(np.round(old * (_as_in_nifti(ct.grid) / stage.info.configuration.spacing)), 2)
        spacing = np.multiply(ct.grid.spacing, np.maximum(old - 1, 1) / (new - 1))
        grid = replace(ct.grid, shape=shape3(new), spacing=triple(spacing))
        return Volume(np.trunc(ct.on(grid, memory=self.ensemble(stage).memory()).array), grid)

    def _tiler(self, stage: Stage, image: Volume, names: Sequence[str]) -> Tiler:
        """Its outputs are those classes, and last, all that is not background."""
        standardised = Volume(stock.standardised(image.array, stage.info.plans.intensities), image.grid)
        activation = partial(_with_foreground, outputs=[stage.info.classes.index(name) + 1 for name in names])
        return Tiler(standardised, self.ensemble(stage), activation, TILE_STEP)


def _field(prediction: Prediction, output: int) -> Field | None:
    """TotalSegmentator gives each voxel of the CT the class of the nearest of its own."""
    found = prediction.field(output)
    return found and replace(found, nearest_axes=(0, 1, 2))


def _as_in_nifti(grid: Grid) -> NDArray:
    """The spacing in the 32 bits that TotalSegmentator reads, which decide how it rounds."""
    return np.array(grid.spacing, np.float32).astype(float)


def _with_foreground(logits: NDArray, outputs: Sequence[int]) -> NDArray:
    ahead = stock.leads(logits, [*outputs, 0])
    ahead[-1] *= -1
    return ahead


def _needed(names: Sequence[str], scouted: Mapping[str, Field], body: Mask, grid: Grid) -> Mask:
    """Where the scout saw these classes. If it missed one, that may be anywhere in the body."""
    if not set(names) <= scouted.keys():
        return body.on(grid)
    coarse = [scouted[name].logits for name in names]
    near = [Mask.from_array(ndimage.maximum_filter(logits.array > 0, 3), logits.grid) for logits in coarse]
    return Mask.union([mask.on(grid) for mask in near])


def _paint_over(earlier: Field, later: Field | None) -> None:
    if later:
        taken = later.logits.on(earlier.logits.grid, order=0, outside=FLOOR_LOGIT).array
        np.minimum(earlier.logits.array, -taken, out=earlier.logits.array)
