"""A dose in a NIfTI, NRRD or MHA file, which cannot say what its unit is."""

import logging
from pathlib import Path

import numpy as np

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.volume import Volume

log = logging.getLogger(__name__)

UNITS_A_GRAY = {"gy": 1, "cgy": 100}
DOUBTFUL_GY, MOST_GY = 100, 150  # the hottest voxel of an external-beam course is below both


def read_dose_image(path: Path, unit: str | None = None) -> Volume:
    """The dose in Gy. Unless `unit` is stated it is taken as gray, and values that cannot be gray are refused."""
    if not (divisor := UNITS_A_GRAY.get((unit or "Gy").lower())):
        raise InputError(f"{unit!r} is not a unit of absolute dose. Give Gy or cGy.")
    volume = read_volume(path)
    values = volume.array.astype(np.float32, copy=False)
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise InputError(f"{path} holds values that are not numbers. Export the dose again, with 0 where it has none.")
    if most <= 0 or least < -0.05 * most or (most == 1 and np.isin(values, (0, 1)).all()):
        raise InputError(f"{path} is not a dose: its values run from {least:g} to {most:g}. Give the dose, in Gy.")
    if unit is None and most > MOST_GY:
        raise InputError(
            f"{path} reaches {most:g}, too much for a dose in Gy: it may be in cGy, in per cent or unscaled. "
            "Save it in Gy, or state its unit to `dvh` with --dose-unit."
        )
    if unit is None and (most >= DOUBTFUL_GY or most < 1.5):
        log.warning("The dose image reaches %g, as a relative dose might. It is read as gray: check that it is.", most)
    return Volume(np.maximum(values, 0) / divisor, volume.grid)
