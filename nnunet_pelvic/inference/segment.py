"""From a CT to each structure's logits."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Box, Grid, box_between
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference import stock
from nnunet_pelvic.model.islands import stray_voxels, wrong_columns
from nnunet_pelvic.model.levels import LANDMARK_SHARE
from nnunet_pelvic.model.tiling import Field, Prediction, Tiler
from nnunet_pelvic.model.trained import Model, Stage
from nnunet_pelvic.preprocessing import BODY_MARGIN_MM, REFINE_MARGIN_MM, preprocess


@dataclass(frozen=True)
class Settings:
    """Attributes:
    device: A torch device; by default a GPU if there is one.
    exact: Whether to do just what ``nnUNetv2_predict --disable_tta`` does: all its tiles, no INT8, islands kept.
    orientation: How the training images of another project's model were stored, if its reader ignores that.
    """

    device: str | None = None
    exact: bool = False
    orientation: str = "LPS"

    def __post_init__(self) -> None:
        if self.orientation not in stock.ORIENTATIONS:
            raise InputError(f"{self.orientation!r} is no orientation. Give one of {', '.join(stock.ORIENTATIONS)}.")


@dataclass(frozen=True)
class Sighting:
    """One structure as the network saw it.

    Attributes:
        field: Without islands; None if nothing came near to being found.
        islands_cc: The volume of the islands that were removed.
        problem: Why it could not be segmented in full, if so.
    """

    name: str
    field: Field | None
    islands_cc: float = 0.0
    problem: str | None = None


@dataclass(frozen=True)
class Segmenter:
    """One model, for any number of CTs."""

    model: Model
    settings: Settings = field(default_factory=Settings)

    @property
    def tile_length_mm(self) -> float:
        """How much of the patient's length the first stage sees at once."""
        info = self.model.coarse.info
        lengths = np.multiply(info.configuration.patch_size, info.configuration.spacing)
        return float(lengths[info.plans.transpose_backward[0]])

    def __call__(self, ct: Volume, body: Mask) -> Iterator[Sighting]:
        """Sightings, unions after their parts."""
        ct, protocol = ct.evened(), self.model.protocol
        coarse = self._predict(self.model.coarse, ct, body, body.on(ct.grid).padded_box(BODY_MARGIN_MM))
        if outputs := self.model.softmax_outputs:
            fields = map(coarse.field, range(len(set(outputs)) + 1))
            ahead = stock.margins([found.on(ct.grid) if found else None for found in fields], ct.grid)
            for name, output in zip(protocol.names, outputs, strict=True):
                yield Sighting(name, Field(margin) if (margin := ahead[output]) else None)
            return
        refined, fine = protocol.refine.structures if protocol.refine and self.model.fine else (), None
        if self.model.fine and (region := self._locate(coarse, ct.grid, body)):
            fine = self._predict(self.model.fine, ct, body, region, exact=True)
        for name in (spec.name for spec in protocol.parts_first if not spec.outline):
            if name not in refined:
                yield self._sighting(name, coarse, body)
            elif fine is None:
                yield Sighting(name, None, problem="was not contoured, because none of its landmarks was found")
            else:
                sighting = self._sighting(name, fine, body)
                if _runs_out(sighting, fine.grid, ct.grid):
                    sighting = replace(sighting, problem="reaches the edge of the refined region, so it may be cut off")
                yield sighting

    def prepare(self, stage: Stage, ct: Volume, box: Box) -> Volume:
        """What the stage's networks are given. nnU-Net's own preprocessor takes the whole CT in place of `box`."""
        configuration = stage.info.configuration
        if configuration.preprocessor_name != "PelvicPreprocessor":
            return stock.preprocess(stage.info, self.model.dataset_json, ct, self.settings.orientation)
        return preprocess(ct, box, configuration, stage.info.plans.intensities)

    def _predict(self, stage: Stage, ct: Volume, body: Mask, box: Box, *, exact: bool = False) -> Prediction:
        image, ensemble = self.prepare(stage, ct, box), stage.ensemble(self.settings.device, exact=self.settings.exact)
        # The short cuts are made for our trainers' networks, so other projects' get all of nnU-Net's tiles.
        everything = self.settings.exact or not stage.info.is_ours
        activation = stock.contenders if self.model.softmax_outputs else None
        tiler = Tiler(image, ensemble, None if everything else body.on(image.grid), activation)
        prediction = tiler.exact() if everything or exact else tiler.fast()
        prediction.nearest_axis = stock.nearest_axis(stage.info, ct.grid)
        return prediction

    def _sighting(self, name: str, prediction: Prediction, body: Mask) -> Sighting:
        found = prediction.field(self.model.protocol.names.index(name))
        if found is None or self.settings.exact or not self.model.removes_islands(name):
            return Sighting(name, found)
        logits, side = found.logits, self.model.protocol[name].side
        wrong = wrong_columns(logits.grid, side, body) if side else None
        stray = stray_voxels(logits.array > 0, logits.grid.spacing, wrong)
        logits.array[stray] *= -1
        if found.votes is not None:
            found.votes[stray] = 0
        return Sighting(name, found, np.count_nonzero(stray) * float(np.prod(logits.grid.spacing)) / 1000)

    def _locate(self, coarse: Prediction, grid: Grid, body: Mask) -> Box | None:
        """The box in which the landmarks place the refined structures."""
        profile, centres = self.model.profile, []
        if profile is None or profile.region_mm is None:
            return None
        for name, seen in profile.structures.items():
            if seen.to_region is not None and (found := self._sighting(name, coarse, body).field):
                landmark = found.mask()
                if not landmark.empty and landmark.volume_cc >= LANDMARK_SHARE * seen.volume_cc[0]:
                    centres.append(landmark.centre + seen.to_region)
        if not centres:
            return None
        middle = grid.to_index(np.median(centres, axis=0))
        half = (np.array(profile.region_mm[::-1]) + REFINE_MARGIN_MM) / 2 / grid.spacing
        start, stop = np.clip([np.floor(middle - half), np.ceil(middle + half) + 1], 0, grid.shape)
        return box_between(start, stop) if (start < stop).all() else None


def _runs_out(sighting: Sighting, region: Grid, scan: Grid) -> bool:
    """Whether the structure touches a face of `region` that is not also the end of the scan."""
    if sighting.field is None or (mask := sighting.field.mask().on(region)).empty:
        return False
    return any(
        (part.start == 0 < placed.start) or (part.stop == size and placed.stop < whole)
        for part, placed, size, whole in zip(mask.box, scan.box_around(region), region.shape, scan.shape, strict=True)
    )
