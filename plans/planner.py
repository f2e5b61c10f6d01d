"""Plans from a protocol's recipe; what the recipe leaves out is configured from the data."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from numpy.typing import NDArray

from nnunet_pelvic import paths
from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.plans import CONFIGURATION
from nnunet_pelvic.model.recipe import PLANS_VERSION, Size, resolve
from nnunet_pelvic.networks.architecture import describe
from nnunet_pelvic.plans.survey import Survey, refined_codes, survey_dataset
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION, REFINE_MARGIN_MM
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo

SMALL_BATCH = 2
SMALL_PATCH_VOXELS = 40 * 32 * 48
SMALL_PATCHES_ACROSS_ORGANS = 6  # by volume; beyond it, a small patch sees too little to tell where it is
PATCH_STEP = 8
CONTEXT_MM = 50.0
SOFT_TISSUE_HU = (-200.0, 300.0)
TAIL_SLOPE = 0.25  # beyond the window: bone and gas keep their partial-volume edges
# Resampling by less than this only blurs the image and shifts the labels, so it is skipped unless a spacing is given.
SPACING_TOLERANCE = 1.25


class PelvicPlanner(ExperimentPlanner):
    """Plans ``3d_fullres`` and, if the protocol refines structures, ``3d_refine``."""

    size: Size = "paper"
    survey: Survey | None = None

    def plan_experiment(self) -> dict[str, Any]:
        self.plans = self.make_plans()
        self.save_plans(self.plans)
        return self.plans

    def make_plans(self) -> dict[str, Any]:
        self.info = DatasetInfo.from_dataset_json(self.dataset_json, self.raw_dataset_folder)
        self.stated = self.info.protocol.recipe.at(self.size)
        self.recipe = resolve(self.info.protocol.recipe, self.size)
        survey = self.survey or survey_dataset(Path(self.raw_dataset_folder), self.info)
        organs = np.median(survey.organs_mm, axis=0)
        self.intensities = self._intensities(survey)
        given_spacing = self.overwrite_target_spacing or self.stated.spacing_mm
        spacing = np.array(given_spacing or self.determine_fullres_target_spacing())
        if self.size == "small":
            spacing = coarsened(spacing, organs, SMALL_PATCHES_ACROSS_ORGANS * SMALL_PATCH_VOXELS)
        body = np.maximum(np.median(survey.body_mm, axis=0), organs)
        configurations = {CONFIGURATION: self._configure(CONFIGURATION, spacing, body, organs, self.stated.patch)}
        if not given_spacing:
            configurations[CONFIGURATION]["spacing_tolerance"] = SPACING_TOLERANCE
        refine = self.info.protocol.refine
        if refine:
            region = survey.refined_mm.max(axis=0)
            fine = self._configure(REFINE_CONFIGURATION, np.array(refine.spacing_mm), region + REFINE_MARGIN_MM, region)
            configurations[REFINE_CONFIGURATION] = fine | {"refined_codes": refined_codes(self.info)}
        return {
            "dataset_name": self.dataset_name,
            "plans_name": self.plans_identifier,
            "original_median_spacing_after_transp": np.median(survey.spacings, axis=0).tolist(),
            "original_median_shape_after_transp": np.median(survey.shapes, axis=0).astype(int).tolist(),
            "image_reader_writer": "PelvicIO",
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "configurations": configurations,
            "experiment_planner_used": type(self).__name__,
            "label_manager": "OverlapLabelManager",
            "foreground_intensity_properties_per_channel": {"0": self.intensities},
            KEY: {"format_version": PLANS_VERSION, "digest": self.info.digest, "size": self.size},
        }

    def save_plans(self, plans: dict[str, Any]) -> None:
        """Unlike nnU-Net's, keeps no configuration of earlier plans: those belong to another orientation or crop."""
        base = paths.root("nnUNet_preprocessed") / self.dataset_name
        shutil.copyfile(Path(self.raw_dataset_folder, "dataset.json"), base / "dataset.json")
        write_json(base / f"{self.plans_identifier}.json", plans)

    def _intensities(self, survey: Survey) -> dict[str, float]:
        values = survey.intensities()
        if self.stated.clip_percentiles:
            low, high = map(survey.percentile, self.stated.clip_percentiles)
        else:
            low, high = self.stated.window_hu or default_window(survey)
            values |= {"mean": (low + high) / 2, "std": (high - low) / 2}
            # The middle of a stated window can be bone, so there the padding is its low end, as air is.
            values |= {"padding": -1.0} if self.stated.window_hu else {"tail_slope": TAIL_SLOPE}
        return values | {"percentile_00_5": low, "percentile_99_5": high}

    def _configure(
        self, name: str, spacing: NDArray, image_mm: NDArray, organs_mm: NDArray, patch: Any = None
    ) -> dict[str, Any]:
        shape = np.maximum(np.round(image_mm / spacing), PATCH_STEP)
        batch_size = SMALL_BATCH if self.size == "small" else self.stated.batch_size
        if self.size == "small" and (patch is None or np.prod(patch) > SMALL_PATCH_VOXELS):
            patch = small_patch(np.minimum((organs_mm + CONTEXT_MM) / spacing, shape), spacing)
        elif patch is None:
            stock = self.get_plans_for_configuration(spacing, shape, name, shape.prod() * len(self.dataset), {})
            patch, batch_size = stock["patch_size"], batch_size or stock["batch_size"]
        elif self.size != "paper":  # the rest of a larger patch would be padding in most patients
            patch = np.minimum(patch, shape).astype(int)
        features = self.recipe.features
        _, strides, kernels, patch, _ = get_pool_and_conv_props(
            spacing, patch, self.UNet_featuremap_min_edge_length, len(features) - 1
        )
        configuration = {
            "data_identifier": self.generate_data_identifier(name),
            "preprocessor_name": "PelvicPreprocessor",
            "batch_size": int(batch_size or self.UNet_min_batch_size),
            "patch_size": np.asarray(patch).tolist(),
            "median_image_size_in_voxels": shape.tolist(),
            "spacing": spacing.astype(float).tolist(),
            "normalization_schemes": ["CTNormalization"],
            "use_mask_for_norm": [False],
            "architecture": describe(self.recipe, features, kernels, strides, self.intensities.get("padding", 0.0)),
            "batch_dice": True,
        }
        for what, order in (("data", 3), ("seg", 0), ("probabilities", 1)):
            configuration[f"resampling_fn_{what}"] = "resample_separably"
            configuration[f"resampling_fn_{what}_kwargs"] = {"order": order}
        return configuration


class PelvicPlannerFull(PelvicPlanner):
    """What ``train`` plans by default."""

    size: Size = "full"


class PelvicPlannerSmall(PelvicPlanner):
    """What ``train --size small`` plans."""

    size: Size = "small"


def default_window(survey: Survey) -> tuple[float, float]:
    """From below fat to spongy bone, widened until it holds the middle half of the foreground, as lungs would need.

    nnU-Net's 0.5 and 99.5 percentiles span gas to teeth, which leaves soft tissues almost the same value.
    """
    return min(SOFT_TISSUE_HU[0], survey.percentile(25) - 100), max(SOFT_TISSUE_HU[1], survey.percentile(75))


def coarsened(spacing: NDArray, extent_mm: NDArray, voxels: int) -> NDArray:
    """`spacing` with its finest axes widened, in steps of 0.1 mm, until `extent_mm` holds at most `voxels`."""
    floor = np.floor(spacing.min() * 10)
    while np.prod(extent_mm / np.maximum(spacing, floor / 10)) > voxels:
        floor += 1
    return np.maximum(spacing, floor / 10)


def small_patch(wanted: NDArray, spacing: NDArray) -> NDArray:
    """`wanted` voxels, shortened where they are longest until they fit the budget. Width goes last: it tells sides."""
    patch = np.maximum(np.ceil(wanted / PATCH_STEP), 2) * PATCH_STEP
    while patch.prod() > SMALL_PATCH_VOXELS:
        patch[np.argmax(patch * spacing * (1, 1, 0.75) * (patch > 2 * PATCH_STEP))] -= PATCH_STEP
    return patch.astype(int)
