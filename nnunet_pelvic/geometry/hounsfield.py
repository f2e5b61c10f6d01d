"""Whether an image is a CT in Hounsfield units, judged by where its air and its tissue lie."""

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import bounding_box
from nnunet_pelvic.geometry.volume import Volume

SAMPLED = (24, 96, 96)  # slices, rows and columns, at the least
RING = (0.8, 0.95)  # of the way from the middle of a slice to its edge: around the patient, inside the field of view

PADDING_BELOW_HU = -1300
AIR_BAND_HU = (-1100, -850)
AIR_BELOW_HU = -700
MATTER_ABOVE_HU = -550
LEAST_FAT_HU = -150  # the least of any soft tissue
SOFT_TISSUE_HU = (-200, 150)
BONE_HU = (450, 800)
DENSE_BONE_HU = (850, 1150)  # where soft tissue lies if the intercept is missing
ORGANS_HU = (20, 150)
METAL_ABOVE_HU = 3200
NORMALISED_SPREAD = 3  # a standard deviation below any CT's noise
NEAR_ZERO = 10
LEAST_TOP_HU = 600  # a CT that is clipped below this has lost its bone
NARROWEST_WINDOW_HU = 75
LEAST_STEP_HU = 500


def require_hounsfield(ct: Volume, source: object = "The image") -> None:
    """Refuse what is not a CT in HU. `source` names it."""
    cause = why_not_hounsfield(ct)
    if cause:
        raise InputError(
            f"{source} is not a CT in Hounsfield units (HU): {cause}. Export the CT itself, with its rescale slope "
            "and intercept applied, so that air is -1000 and water 0."
        )


def why_not_hounsfield(ct: Volume) -> str | None:
    """The evidence that an image is not a CT in HU, or None. Padding, blanking and tight crops are no evidence."""
    if ct.array.dtype.kind == "f" and not np.isfinite([ct.array.min(), ct.array.max()]).all():
        return "it has voxels that are not numbers"
    steps = np.maximum(np.floor_divide(ct.grid.shape, SAMPLED), 1)
    sample = ct.array[:: steps[0], :: steps[1], :: steps[2]].astype(np.float32)
    padded = sample < PADDING_BELOW_HU
    values = sample[~padded]
    if _lies_too_low(values, sample[padded]):
        return "its air lies far below -1000, as if the intercept or the slope had been applied twice"
    if _peaks_at_dense_bone(values) and not _lies_in_air(sample):
        return "its tissue lies near +1000 and no air near -1000 surrounds it, as if the intercept were missing"
    air = _misplaced_air(sample)
    if air is not None:
        return f"its air lies at {air:.0f}, not at -1000, as after a wrong slope or intercept"
    if _count(values, (-np.inf, AIR_BELOW_HU)) <= 0.005 * values.size:
        cause = _why_not_a_crop(values)
        if cause:
            return cause
    if values.max() < LEAST_TOP_HU and _is_clipped(values[values > MATTER_ABOVE_HU], values.max()):
        return f"its values are cut off at {values.max():g}, as by a display window"
    matter = np.count_nonzero(values > MATTER_ABOVE_HU)
    soft = _count(values, SOFT_TISSUE_HU)
    lighter = _count(values, (MATTER_ABOVE_HU, SOFT_TISSUE_HU[0]))  # in a patient, only the rims of air and lung
    lacks_soft_tissue = soft < 0.02 * matter or lighter > 1.5 * soft
    if matter > 0.002 * values.size and lacks_soft_tissue:
        return f"it has no soft tissue near 0, and its values run from {values.min():g} to {values.max():g}"
    return _step_between_slices(ct.array[:, :: 3 * steps[1], :: 3 * steps[2]].astype(np.float32))


def _step_between_slices(slices: NDArray) -> str | None:
    """Where air and tissue alike jump from one slice to the next, some slices have another intercept."""
    flat = slices.reshape(len(slices), -1)
    changes = np.diff(flat, axis=0)
    if np.mean(np.abs(changes) > LEAST_STEP_HU, axis=1).max(initial=0) < 0.5:  # spares the medians
        return None
    usual = np.median(changes, axis=1, keepdims=True)
    jumps = np.abs(usual[:, 0]) > LEAST_STEP_HU
    as_one = np.mean(np.abs(changes - usual) < 100, axis=1) > 0.7
    has_patient = flat.std(axis=1) > 200  # a blank slice may have any value
    found = np.flatnonzero(jumps & as_one & has_patient[:-1] & has_patient[1:])
    if not found.size:
        return None
    return f"its values jump by {usual[found[0], 0]:.0f} after slice {found[0] + 1}, as if the intercept changed there"


def _count(values: NDArray, band: tuple[float, float]) -> int:
    return int(np.count_nonzero((values >= band[0]) & (values < band[1])))


def _lies_in_air(sample: NDArray) -> bool:
    """Whether there is air around the patient, inside the field of view and inside any frame that pads it."""
    dense = sample[(sample >= DENSE_BONE_HU[0]) & (sample < DENSE_BONE_HU[1])]
    has_texture = len(np.unique(dense.round())) > 150  # in a drawn phantom, the flat frame is the air itself
    if has_texture:
        sample = sample[bounding_box(sample != sample[0, 0, 0])]
    around = sample[:, _ring(sample.shape[1:])]
    around = around[around >= PADDING_BELOW_HU]
    return _count(around, (-np.inf, AIR_BELOW_HU)) > 0.1 * around.size


def _ring(shape: tuple[int, ...]) -> NDArray[np.bool_]:
    radius = np.hypot(np.linspace(-1, 1, shape[0])[:, None], np.linspace(-1, 1, shape[1]))
    return (radius >= RING[0]) & (radius <= RING[1])


def _lies_too_low(values: NDArray, padding: NDArray) -> bool:
    """Whether what looks like padding is the air. Padding is one value, and beside it soft tissue is a peak."""
    if padding.size <= 0.05 * values.size:
        return False
    soft = _count(values, SOFT_TISSUE_HU)
    if soft <= 0.8 * _count(values, (MATTER_ABOVE_HU, SOFT_TISSUE_HU[0])):
        return True
    varying = np.count_nonzero(np.abs(padding - np.median(padding)) > 2)
    return bool(varying > 0.5 * padding.size and varying > 0.2 * values.size)


def _misplaced_air(sample: NDArray) -> float | None:
    """The value of a flat background that stands in for the air, if the image has no true air to speak of."""
    light = sample[sample < MATTER_ABOVE_HU]
    air = _count(light, AIR_BAND_HU)
    if light.size < 0.1 * sample.size or air > 0.1 * light.size:
        return None
    level = float(np.median(light))
    background = _count(light, (level - 30, level + 30))
    if background < 0.5 * light.size or air > 0.1 * background:
        return None
    fades_into_skin = _count(light, (level + 30, AIR_BAND_HU[0])) > air  # padding ends abruptly
    if level < PADDING_BELOW_HU and not fades_into_skin:
        return None
    return level


def _peaks_at_dense_bone(values: NDArray) -> bool:
    """In a patient, the denser the bone, the less there is of it."""
    dense = _count(values, DENSE_BONE_HU)
    return dense > 0.01 * values.size and dense > 2 * _count(values, BONE_HU)


def _is_clipped(values: NDArray, end: float) -> bool:
    """Whether values run up to an end of their range, and pile up there."""
    distances = np.abs(values - end)
    if distances.max(initial=0) < NARROWEST_WINDOW_HU:
        return False
    piled = np.count_nonzero(distances == 0)
    approaching = distances[(distances > 0) & (distances <= 20)]
    return bool(len(np.unique(approaching)) >= 10 and piled > max(0.01 * values.size, approaching.size))


def _why_not_a_crop(values: NDArray) -> str | None:
    """An image without air can only be a box cut from inside a patient."""
    lowest = values.min()
    if lowest == values.max():
        return None
    span = f"its values run from {lowest:g} to {values.max():g}"
    if values.std() < NORMALISED_SPREAD and abs(values.mean()) < NEAR_ZERO:
        return f"{span}, as those of a normalised image, a PET or a mask do"
    has_fat = _count(values, (-np.inf, -NEAR_ZERO)) > 0.001 * values.size
    is_organ = _count(values, ORGANS_HU) > 0.75 * values.size
    if not has_fat and not is_organ:
        return f"{span}, with neither air nor fat, as those of an MR, a PET or a windowed picture do"
    if _count(values, (METAL_ABOVE_HU, np.inf)) > max(0.02 * values.size, _count(values, (-np.inf, LEAST_FAT_HU / 2))):
        return f"{span}, with no air and much that is denser than any bone, as those of a PET or an MR do"
    if _is_clipped(values, lowest):
        return f"its values are cut off at {lowest:g}, as by a display window"
    floor = np.quantile(values, 0.05)
    if floor < LEAST_FAT_HU and _count(values, (floor - 20, floor + 20)) > 0.15 * values.size:
        return f"its background lies at {floor:.0f}, not at -1000, as after a display window or a wrong scale"
    return None
