"""From a CT to each structure's logits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import CANONICAL_AXES, Box, Grid, bounding_box, box_between
from nnunet_pelvic.geometry.volume import AIR_HU, Mask, Volume
from nnunet_pelvic.inference.islands import stray_voxels
from nnunet_pelvic.inference.model import Model, Stage
from nnunet_pelvic.inference.tiling import FLOOR_LOGIT, Field, Prediction, Tiler
from nnunet_pelvic.plugin.preprocessing import BODY_MARGIN_MM, REFINE_MARGIN_MM, padded_box, preprocess
from nnunet_pelvic.plugin.properties import preprocessed_grid

LANDMARK_SHARE = 0.5  # of its least volume in training; less than that is no guide
NNUNET_ANISOTROPY = 3  # past this ratio of spacings, nnU-Net does not interpolate logits between slices
# Where the array axes (slice, row, column) of an image in each NIfTI-style orientation point.
ORIENTATIONS = {
    x + y + z: np.array(CANONICAL_AXES)
    * np.array([[1 if z == "S" else -1], [1 if y == "P" else -1], [1 if x == "L" else -1]])
    for x, y, z in product("LR", "PA", "SI")
}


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
        if self.orientation not in ORIENTATIONS:
            raise InputError(f"{self.orientation!r} is not an orientation. Give one of {', '.join(ORIENTATIONS)}.")


@dataclass(frozen=True)
class Finding:
    """One structure as the network saw it.

    Attributes:
        field: On the network's grid, without islands; None if nothing came near to being found.
        islands_cc: The volume of the islands that were removed.
        problem: Why it could not be segmented in full, if so.
    """

    name: str
    field: Field | None
    islands_cc: float = 0.0
    problem: str | None = None
    between_slices: bool = True

    def logits_on(self, grid: Grid) -> tuple[Volume, list[int]] | None:
        """Logits in a box of `grid` around the structure, and where the box begins; None if it has no voxel."""
        if self.field is None or not (inside := bounding_box(self.field.logits.array > 0))[0].stop:
            return None
        logits = self.field.logits
        around = box_between(np.maximum([part.start - 1 for part in inside], 0), [part.stop + 1 for part in inside])
        logits = logits.crop(around).reoriented()
        box = grid.box_around(logits.grid, margin=1)
        if any(part.start == part.stop for part in box):
            return None
        target = grid.crop(box)
        if not self.between_slices:
            planes = target.planes + (np.subtract(target.origin, logits.grid.origin) @ logits.grid.axes[0])
            logits = logits.on(Grid.from_planes(planes, logits.grid), order=0, outside=FLOOR_LOGIT)
        return logits.on(target, outside=FLOOR_LOGIT), [part.start for part in box]


@dataclass
class Segmenter:
    """One model, for any number of CTs. `tiles` counts the passes through a network."""

    model: Model
    settings: Settings = field(default_factory=Settings)
    tiles: int = 0

    def __call__(self, ct: Volume, body: Mask) -> Iterator[Finding]:
        """Findings, unions after their parts, made one at a time so that memory holds only one."""
        ct = ct.on(ct.grid.even(), outside=AIR_HU)
        protocol = self.model.protocol
        predictions: dict[str, Prediction | None] = dict.fromkeys(
            protocol.names, self._predict(self.model.coarse, ct, body, padded_box(body.on(ct.grid), BODY_MARGIN_MM))
        )
        if self.model.fine and protocol.refine:
            region = self._locate(ct.grid, partial(self._finding, predictions=predictions))
            fine = self._predict(self.model.fine, ct, body, region, exact=True) if region else None
            predictions |= dict.fromkeys(protocol.refine.structures, fine)
        for name in (spec.name for spec in protocol.parts_first if not spec.outline):
            finding, prediction = self._finding(name, predictions), predictions[name]
            if (
                prediction
                and protocol.refine
                and name in protocol.refine.structures
                and _runs_out(finding, prediction.grid, ct.grid)
            ):
                finding = replace(finding, problem="reaches the edge of the refined region, so it may be cut off")
            yield finding

    def _finding(self, name: str, predictions: dict[str, Prediction | None]) -> Finding:
        protocol, prediction = self.model.protocol, predictions[name]
        if prediction is None:
            return Finding(name, None, problem="was not contoured, because none of its landmarks was found")
        found, islands_cc = prediction.field(protocol.names.index(name)), 0.0
        if found and self.model.removes_islands(name) and not self.settings.exact:
            logits = found.logits
            stray = stray_voxels(logits.array > 0, logits.grid.spacing)
            logits.array[stray] *= -1
            if found.votes is not None:
                found.votes[stray] = 0
            islands_cc = np.count_nonzero(stray) * float(np.prod(logits.grid.spacing)) / 1000
        return Finding(name, found, islands_cc, between_slices=prediction.between_slices)

    def _locate(self, grid: Grid, find: Callable[[str], Finding]) -> Box | None:
        """The box in which the landmarks place the refined structures."""
        profile, centres = self.model.profile, []
        if profile is None or profile.region_mm is None:
            return None
        for name, seen in profile.structures.items():
            if seen.to_region is not None and (found := find(name).field):
                landmark = Mask.from_array(found.logits.array > 0, found.logits.grid)
                if not landmark.empty and landmark.volume_cc >= LANDMARK_SHARE * seen.volume_cc[0]:
                    centres.append(landmark.centre + seen.to_region)
        if not centres:
            return None
        middle = grid.to_index(np.median(centres, axis=0))
        half = (np.array(profile.region_mm[::-1]) + REFINE_MARGIN_MM) / 2 / grid.spacing
        start, stop = np.clip([np.floor(middle - half), np.ceil(middle + half) + 1], 0, grid.shape)
        return box_between(start, stop) if (start < stop).all() else None

    def prepare(self, stage: Stage, ct: Volume, box: Box) -> Volume:
        """What the stage's networks are given. nnU-Net's own preprocessor takes the whole CT in place of `box`."""
        plans, configuration = stage.info.plans, stage.info.configuration
        if configuration["preprocessor_name"] != "PelvicPreprocessor":
            return self._stock_preprocess(stage, ct)
        return preprocess(ct, box, configuration["spacing"], plans["foreground_intensity_properties_per_channel"]["0"])

    def _predict(self, stage: Stage, ct: Volume, body: Mask, box: Box, *, exact: bool = False) -> Prediction:
        image, ensemble = self.prepare(stage, ct, box), stage.ensemble(self.settings.device, exact=self.settings.exact)
        # Another project's network was never taught that air and the couch hold nothing, so all of the image is run.
        everything = self.settings.exact or not stage.info.is_ours
        outputs = self.model.softmax_outputs
        activation = np.asarray if outputs is None else partial(_margins, outputs=outputs)
        tiler = Tiler(image, ensemble, None if everything else body.on(image.grid), activation)
        prediction = tiler.exact() if everything or exact else tiler.fast()
        if stage.info.configuration["resampling_fn_probabilities"] != "resample_separably":
            spacings = np.array([ct.grid.spacing, image.grid.spacing])
            prediction.between_slices = not (spacings[:, 0] > NNUNET_ANISOTROPY * spacings.min(axis=1)).any()
        self.tiles += prediction.tiles
        return prediction

    def _stock_preprocess(self, stage: Stage, ct: Volume) -> Volume:
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        plans, reader = PlansManager(stage.info.plans), stage.info.plans["image_reader_writer"]
        configuration = plans.get_configuration(plans.available_configurations[0])
        orientation = (
            "LPS" if reader == "PelvicIO" else "RAS" if reader.endswith("WithReorient") else self.settings.orientation
        )
        ct = ct.reoriented(ORIENTATIONS[orientation])
        data, _, properties = configuration.preprocessor_class(verbose=False).run_case_npy(
            ct.array[None], None, {"spacing": list(ct.grid.spacing)}, plans, configuration, self.model.dataset_json
        )
        grid = preprocessed_grid(ct.grid, properties, data.shape[1:], plans.transpose_backward)
        return Volume(data[0].transpose(plans.transpose_backward), grid)


def _margins(logits: NDArray, outputs: list[int]) -> NDArray:
    """How far each of `outputs` is ahead of its strongest rival."""
    best, second = np.full((2, *logits.shape[1:]), -np.inf, np.float32)
    for channel in logits:
        np.maximum(second, np.minimum(best, channel), out=second)
        np.maximum(best, channel, out=best)
    return np.stack([logits[i] - np.where(logits[i] == best, second, best) for i in outputs])


def _runs_out(finding: Finding, region: Grid, scan: Grid) -> bool:
    """Whether the structure touches a face of `region` that is not also the end of the scan."""
    if (
        finding.field is None
        or (mask := Mask.from_array(finding.field.logits.array > 0, finding.field.logits.grid).on(region)).empty
    ):
        return False
    return any(
        (part.start == 0 < placed.start) or (part.stop == size and placed.stop < whole)
        for part, placed, size, whole in zip(mask.box, scan.box_around(region), region.shape, scan.shape, strict=True)
    )
