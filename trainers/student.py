"""What a student is made of: its plans, and its teacher's beliefs on its own voxels."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import expit, logit

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.model.plans import CONFIGURATION, Architecture, Configuration, Plans
from nnunet_pelvic.model.prediction import Field
from nnunet_pelvic.model.recipe import resolve
from nnunet_pelvic.networks.architecture import describe
from nnunet_pelvic.plans.planner import SMALL_BATCH, SMALL_PATCH_VOXELS
from nnunet_pelvic.structures.recipe import Recipe

Fields = Mapping[str, Field | None]  # one patient's, by structure

VOXELS_MM = (4.0, 3.0, 2.0, 1.5)  # that are tried, where the teacher's are finer
LEAST_GAIN = 1.5  # times fewer voxels, or it is not worth trying
LEAST_KEPT = 0.975  # DSC of each of the teacher's structures, once it has been through the coarser voxels
MOST_PATCH_VOXELS = 3 * SMALL_PATCH_VOXELS
WIDTHS = (1, 2, 4, 8, 10)  # of its levels, as multiples of the first
LEAST_EDGE = 4  # of its coarsest level
LEAST_BELIEF = 0.02


def beliefs_on(field: Field | None, grid: Grid) -> NDArray[np.float32]:
    """The share of each voxel that the structure is believed to fill."""
    if field is None:
        return np.zeros(grid.shape, np.float32)
    logits = field.logits.reoriented()
    box = np.maximum(2 * np.round(np.divide(grid.spacing, logits.grid.spacing) / 2 - 0.25) + 1, 1).astype(int)
    shares = ndimage.uniform_filter(expit(logits.array), box.tolist(), mode="nearest")
    return Volume(shares, logits.grid).on(grid).array


def _kept(fields: Sequence[Field], spacing: NDArray) -> float:
    both = sizes = 0.0
    for field in fields:
        fine = field.logits.reoriented()
        coarse = fine.grid.with_shape(
            np.maximum(np.round(np.multiply(fine.grid.shape, fine.grid.spacing) / spacing), 1)
        )
        logits = logit(beliefs_on(field, coarse).clip(LEAST_BELIEF, 1 - LEAST_BELIEF))
        before, after = fine.array > 0, Volume(logits, coarse).on(fine.grid).array > 0
        both += np.count_nonzero(before & after)
        sizes += np.count_nonzero(before) + np.count_nonzero(after)
    return 2 * both / sizes if sizes else 1.0


def spacings_that_keep(patients: Sequence[Fields], names: Sequence[str], own: Sequence[float]) -> Iterator[NDArray]:
    """From the coarsest that holds the shapes of these structures, down to the teacher's `own`."""
    for size in VOXELS_MM:
        spacing = np.maximum(own, size)
        if spacing.prod() < LEAST_GAIN * math.prod(own):
            break
        by_structure = (list(filter(None, (fields[name] for fields in patients))) for name in names)
        if all(_kept(fields, spacing) >= LEAST_KEPT for fields in by_structure):
            yield spacing
    yield np.array(own)


def student_plans(teachers: Plans, spacing: NDArray, width: int) -> Plans:
    """A Pelvic U-Net without attention, whose result then hardly depends on the size of a tile.

    Only the first stage takes `spacing`.
    """
    configurations = {}
    for name in teachers.configurations:
        own = teachers.configuration(name)
        on_axes = np.take(spacing, teachers.transpose_forward) if name == CONFIGURATION else np.array(own.spacing)
        configurations[name] = _plain(own, on_axes, width, teachers.intensities.padding)
    return teachers.with_configurations(configurations)


def _plain(teacher: Configuration, spacing: NDArray, width: int, padding: float) -> Configuration:
    first = teacher.architecture.arch_kwargs["features_per_stage"][0]
    if not 2 <= width <= first or width % 2:
        raise InputError(f"A width of {width} does not narrow this network. Give an even number from 2 to {first}.")
    patch = np.multiply(teacher.patch_size, teacher.spacing) / spacing
    while patch.prod() > MOST_PATCH_VOXELS:
        patch[np.argmax(patch * spacing)] *= 0.95
    _, strides, kernels, patch, _ = get_pool_and_conv_props(
        spacing, patch.round().astype(int), LEAST_EDGE, len(WIDTHS) - 1
    )
    design = resolve(Recipe.model_validate({"shuffle_attention": False}), "full")
    architecture = describe(design, [width * factor for factor in WIDTHS], kernels, strides, padding)
    return teacher.changed(
        architecture=Architecture.model_validate(architecture),
        spacing=tuple(spacing.tolist()),
        patch_size=tuple(np.asarray(patch).tolist()),
        batch_size=SMALL_BATCH,
    )
