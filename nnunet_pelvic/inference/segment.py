"""From a CT to each structure's logits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nnunet_pelvic.geometry.grid import Box, Grid, box_between
from nnunet_pelvic.geometry.memory import HOST, Memory
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference import stock
from nnunet_pelvic.inference.in_parts import InParts
from nnunet_pelvic.inference.open_ends import Cut
from nnunet_pelvic.inference.sighting import Sighting
from nnunet_pelvic.model.covering import Coverer
from nnunet_pelvic.model.ensemble import Activation, Ensemble
from nnunet_pelvic.model.islands import stray_voxels, wrong_columns
from nnunet_pelvic.model.levels import LANDMARK_SHARE, OUTWARDS, slice_heights
from nnunet_pelvic.model.orientation import orientation_of, require_orientation
from nnunet_pelvic.model.prediction import Field, Prediction
from nnunet_pelvic.model.rounds import Rounds
from nnunet_pelvic.model.short_cuts import NO_SHORT_CUTS, ShortCuts
from nnunet_pelvic.model.tiling import Tiler
from nnunet_pelvic.model.trained import Model, Stage
from nnunet_pelvic.preprocessing import BODY_MARGIN_MM, REFINE_MARGIN_MM, preprocess

FindCuts = Callable[[Mapping[str, Mask]], Mapping[str, Sequence[Cut]]]
PAST_CUT_MM = 10.0  # the folds together may place a cut this much further out than the first one alone


@dataclass(frozen=True)
class Settings:
    """Attributes:
    device: A torch device; by default a GPU if there is one.
    exact: Whether to do just what ``nnUNetv2_predict --disable_tta`` does: all its tiles, no INT8, islands kept.
    orientation: How the training images of another project's model were stored; needed if its reader ignores that.
    """

    device: str | None = None
    exact: bool = False
    orientation: str | None = None

    def __post_init__(self) -> None:
        require_orientation(self.orientation)


@dataclass(frozen=True)
class Segmenter:
    """One model, for any number of CTs."""

    model: Model
    settings: Settings = field(default_factory=Settings)

    @property
    def short_cuts(self) -> ShortCuts:
        return NO_SHORT_CUTS if self.settings.exact else self.model.short_cuts

    @property
    def tile_length_mm(self) -> float:
        """How much of the patient's length the first stage sees at once."""
        info = self.model.coarse.info
        lengths = np.multiply(info.configuration.patch_size, info.configuration.spacing)
        return float(lengths[info.plans.transpose_backward[0]])

    def __call__(self, ct: Volume, body: Mask, cuts: FindCuts | None = None) -> Iterator[Sighting]:
        """Sightings, unions after their parts. `cuts` tells where open ends will be cut, which saves work."""
        ct = ct.evened()
        body = body.on(ct.grid)
        if self.model.is_totalsegmentator:
            skips = self.short_cuts.tiles != "all"
            return iter(InParts(self.model, self.ensemble, skips)(ct, body))
        if self.model.softmax_outputs:
            return self._competing(ct, body, self.model.softmax_outputs)
        return self._independent(ct, body, cuts)

    def _competing(self, ct: Volume, body: Mask, outputs: Sequence[int]) -> Iterator[Sighting]:
        names, box = self.model.protocol.names, body.padded_box(BODY_MARGIN_MM)
        if not self.settings.exact:
            prediction = self._predict(self.model.coarse, ct, body, box, partial(stock.leads, outputs=outputs))
            yield from (Sighting(name, prediction.field(index)) for index, name in enumerate(names))
            return
        # nnU-Net resamples every class before it picks one.
        prediction = self._predict(self.model.coarse, ct, body, box, stock.contenders)
        fields = map(prediction.field, range(len(set(outputs)) + 1))
        ahead = stock.margins([found.on(ct.grid) if found else None for found in fields], ct.grid)
        for name, margin in zip(names, map(ahead.__getitem__, outputs), strict=True):
            yield Sighting(name, Field(margin) if margin else None)

    def _independent(self, ct: Volume, body: Mask, cuts: FindCuts | None) -> Iterator[Sighting]:
        protocol, fine_stage = self.model.protocol, self.model.fine
        coarse = self._predict(self.model.coarse, ct, body, body.padded_box(BODY_MARGIN_MM), cuts=cuts)
        refined = protocol.refine.structures if protocol.refine and fine_stage else ()
        region = self._locate(coarse, ct.grid, body) if refined else None
        fine = self._predict(fine_stage, ct, body, region) if fine_stage and region else None
        for name in (spec.name for spec in protocol.parts_first if not spec.outline):
            if name not in refined:
                yield self._sighting(name, coarse, body)
            elif fine is None:
                yield Sighting(name, None, problem="was not contoured, because none of its landmarks was found")
            else:
                yield self._sighting(name, fine, body).seen_within(fine.grid, ct.grid)

    def prepare(self, stage: Stage, ct: Volume, box: Box, memory: Memory = HOST) -> Volume:
        """What the stage's networks are given. nnU-Net's own preprocessing takes the whole CT in place of `box`."""
        configuration = stage.info.configuration
        if configuration.preprocessor_name == "PelvicPreprocessor":
            return preprocess(ct, box, configuration, stage.info.plans.intensities, memory)
        orientation = orientation_of(self.model, self.settings.orientation)
        return stock.preprocess(stage.info, self.model.dataset_json, ct, orientation, memory)

    def ensemble(self, stage: Stage) -> Ensemble:
        return stage.ensemble(self.settings.device, exact=self.settings.exact)

    def _predict(
        self,
        stage: Stage,
        ct: Volume,
        body: Mask,
        box: Box,
        activation: Activation | None = None,
        cuts: FindCuts | None = None,
    ) -> Prediction:
        ensemble, short_cuts = self.ensemble(stage), self.short_cuts
        memory = ensemble.memory(2 * ct.array.size)
        image = self.prepare(stage, ct, box, memory)
        if short_cuts.tiles == "all":
            prediction = Tiler(image, ensemble, activation).everywhere()
        elif short_cuts.tiles == "needed" or stage is self.model.fine:
            prediction = Tiler(image, ensemble, activation).within(body.on(image.grid))
        else:
            prediction = Rounds(
                image,
                ensemble,
                Coverer(image.grid.shape, stage.info.patch, stage.info.tile_step, short_cuts.largest_tile),
                body.on(image.grid),
                outputs=self._expected_outputs(),
                settled=short_cuts.settled,
                activation=activation,
                delivered=partial(self._delivered, cuts) if cuts else None,
            ).run()
        prediction.nearest_axes = stock.nearest_axes(stage.info, ct.grid)
        prediction.memory = memory
        return prediction

    def _expected_outputs(self) -> frozenset[int]:
        """Those that every training patient had. Of another project's model that is not known, so all are."""
        profile, names = self.model.profile, self.model.protocol.names
        if profile is None:
            return frozenset(range(len(names)))
        return frozenset(names.index(name) for name, seen in profile.structures.items() if not seen.may_be_absent)

    def _delivered(self, cuts: FindCuts, masks: Mapping[int, Mask]) -> dict[int, tuple[float, float]]:
        names = self.model.protocol.names
        slices = {}
        for name, own in cuts({names[output]: mask for output, mask in masks.items()}).items():
            output = names.index(name)
            heights = slice_heights(masks[output].grid)
            is_kept = np.ones(len(heights), bool)
            for cut in own:
                is_kept &= OUTWARDS[cut.end] * (heights - cut.z_mm) <= PAST_CUT_MM
            if is_kept.any():
                slices[output] = tuple(np.flatnonzero(is_kept)[[0, -1]])
        return slices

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
