"""A dose in a NIfTI, NRRD or MHA file, which cannot say what its unit is."""

from pathlib import Path

import numpy as np

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.volume import Volume

UNITS_A_GRAY = {"gy": 1, "cgy": 100}
LEAST_GY, MOST_GY = 1.5, 100  # for the hottest voxel: a relative dose peaks just above 1, or just above 100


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
    if unit is None and not LEAST_GY <= most < MOST_GY:
        raise InputError(
            f"{path} reaches {most:g}, which is not what a course of treatment reaches in Gy: it may be relative, in "
            "cGy or unscaled. Save it in Gy, or state its unit to `dvh` with --dose-unit."
        )
    return Volume(np.maximum(values, 0) / divisor, volume.grid)
