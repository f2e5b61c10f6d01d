"""A dose in a NIfTI, NRRD or MHA file, which seldom says what its unit is."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.legend import read_legend
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.image_files import image_stem, read_image_header, read_volume, write_volume
from nnunet_pelvic.geometry.volume import Volume

UNITS_A_GRAY = {"gy": 1, "cgy": 100}
# For the hottest voxel. A relative dose peaks near 1 or near 100, on either side; 80 Gy with 10% to spare is below.
LEAST_GY, MOST_GY = 1.5, 90
DOSE_NAME = re.compile(r"dose([\W_]+(gy|cgy|percent|pct|relative))?", re.IGNORECASE)
RELATIVE = {"percent", "pct", "%", "relative"}
# From 30 to 89 Gy, or as many cGy. Smaller numbers are mostly margins, years or counts.
PRESCRIBED = re.compile(r"PTV.*?(?<![\d.,])([3-8]\d)(?:[.,p]?(\d\d?))?(?![\d.,]|\W*(mm|%|f[xr]|#))", re.IGNORECASE)
MOST_COVERAGE = 1.15  # a PTV's D95 over its prescription; in percent it is 1.2 or more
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


def read_dose_image(path: Path, unit: str | None = None, structures: Iterable[Structure] = ()) -> Volume:
    """The dose in Gy. If neither `unit` nor the file states a unit, its values must be those of a course in Gy.

    Args:
        structures: The patient's. They are looked at only if the unit is not stated.
    """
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
    dose = Volume(np.maximum(values, 0) / UNITS_A_GRAY[(unit or "gy").lower()], volume.grid)
    if unit is not None:
        return dose
    doubt = _above_prescription(dose, structures)
    if not LEAST_GY <= peak < MOST_GY:
        doubt = f"reaches {peak:g}, which is not what a course of treatment reaches in Gy"
    if doubt:
        raise InputError(
            f"{path} {doubt}: it may be relative (in percent), in cGy or unscaled. Save it in Gy. If it is absolute, "
            "state its unit: name it dose_Gy or dose_cGy, or give `dvh` --dose-unit."
        )
    return dose


def prescription_gy(name: str) -> float | None:
    """What a name such as PTV70, PTV_5040 or PTV2_50.4Gy gives."""
    match = PRESCRIBED.search(name)
    return float(f"{match[1]}.{match[2] or 0}") if match else None


def _above_prescription(dose: Volume, structures: Iterable[Structure]) -> str | None:
    """How the dose exceeds the highest prescription that a PTV's name gives, over nearly all of that PTV."""
    targets = [(prescription_gy(roi.name), roi) for roi in structures if not roi.shape.empty]
    highest = max((gray for gray, _ in targets if gray), default=None)
    covered = []
    for gray, roi in targets:
        if gray and gray == highest:
            mask = roi.shape.on(dose.grid)
            covered += dose.array[mask.box][mask.voxels].tolist()
    if highest is None or not covered:
        return None
    d95 = np.percentile(covered, 5)
    if d95 <= MOST_COVERAGE * highest:
        return None
    return f"gives {d95:.3g} or more to 95% of a PTV that is named after {highest:g} Gy"


def _stated_unit(path: Path, peak: float) -> str | None:
    """The unit that the file's name or header gives, or Gy if this program wrote it."""
    texts = read_image_header(path).texts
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
