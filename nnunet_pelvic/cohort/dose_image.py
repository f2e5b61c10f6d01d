"""A dose in a NIfTI, NRRD or MHA file, which seldom says what its unit is."""

import re
from pathlib import Path

import numpy as np

from nnunet_pelvic.cohort.legend import read_legend
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.image_files import image_stem, read_header, read_volume, write_volume
from nnunet_pelvic.geometry.volume import Volume

UNITS_A_GRAY = {"gy": 1, "cgy": 100}
# For the hottest voxel. A relative dose peaks near 1 or near 100, on either side; 80 Gy with 10% to spare is below.
LEAST_GY, MOST_GY = 1.5, 90
DOSE_NAME = re.compile(r"dose([\W_]+(gy|cgy|percent|pct|relative))?", re.IGNORECASE)
RELATIVE = {"percent", "pct", "%", "relative"}
UNIT_KEYS = ("units", "DoseUnits", "3004|0002")  # where converters leave RTDOSE's Dose Units


def is_dose_file(file: Path) -> bool:
    """Whether it is named as a mask folder's dose is."""
    return bool(DOSE_NAME.fullmatch(image_stem(file) or ""))


def write_dose_image(dose: Volume, path: Path) -> None:
    values = dose.array.astype(np.float32, copy=False)
    write_volume(Volume(values, dose.grid), path, _description(float(values.max())))


def _description(peak: float) -> str:
    """It names the peak, so that it no longer holds once another program has rescaled the file."""
    return f"Dose in Gy, up to {peak:.6g}"


def read_dose_image(path: Path, unit: str | None = None) -> Volume:
    """The dose in Gy. If neither `unit` nor the file states a unit, its values must be those of a course in Gy."""
    if unit is not None and unit.lower() not in UNITS_A_GRAY:
        raise InputError(f"{unit!r} is not a unit of absolute dose. Give Gy or cGy.")
    volume = read_volume(path)
    values = volume.array.astype(np.float32, copy=False)
    least = float(values.min())
    peak = float(values.max())
    if not np.isfinite([least, peak]).all():
        raise InputError(f"{path} holds values that are not numbers. Export the dose again, with 0 where it has none.")
    is_mask = peak == 1 and np.isin(values, (0, 1)).all()
    if peak <= 0 or least < -0.05 * peak or is_mask:
        raise InputError(f"{path} is not a dose: its values run from {least:g} to {peak:g}. Give the dose, in Gy.")
    unit = unit or _stated_unit(path, peak)
    if unit is None and not LEAST_GY <= peak < MOST_GY:
        raise InputError(
            f"{path} reaches {peak:g}, which is not what a course of treatment reaches in Gy: it may be relative (in "
            "percent), in cGy or unscaled. Save it in Gy. If it is absolute, state its unit: name it dose_Gy or "
            "dose_cGy, or give `dvh` --dose-unit."
        )
    return Volume(np.maximum(values, 0) / UNITS_A_GRAY[(unit or "gy").lower()], volume.grid)


def _stated_unit(path: Path, peak: float) -> str | None:
    """The unit that the file's name or header gives, or Gy if this program wrote it."""
    texts = read_header(path).texts
    if texts.get("description") == _description(peak):
        return "gy"
    name = (image_stem(path) or "").lower()
    stated = " ".join([texts.get("description", ""), *(texts.get(key, "") for key in UNIT_KEYS)]).lower()
    if RELATIVE & {*re.findall(r"[a-z]+|%", f"{name} {stated}")}:
        raise InputError(f"{path} says that it is a relative dose, in percent. Export the absolute dose, in Gy.")
    named = re.search(r"(?<![0-9])[\W_](c?gy)$", name)  # "dose_70_gy" gives the prescription
    if named:
        return named[1]
    if "cgy" in stated:
        return "cgy"
    if read_legend(path.parent).lists(path, path.parent):
        return "gy"
    return None
