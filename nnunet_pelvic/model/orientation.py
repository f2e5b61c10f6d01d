"""Which way a model's training images faced. It is known or asked for, and never assumed."""

from itertools import product

import numpy as np

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import CANONICAL_AXES
from nnunet_pelvic.model.trained import Model

# Where the array axes (slice, row, column) point, for each orientation code.
ORIENTATIONS = {
    code: np.array(CANONICAL_AXES) * [[1 if letter in "LPS" else -1] for letter in code[::-1]]
    for code in map("".join, product("LR", "PA", "SI"))
}


def require_orientation(code: str | None) -> None:
    if code is not None and code not in ORIENTATIONS:
        raise InputError(f"{code!r} is no orientation. Give one of {', '.join(ORIENTATIONS)}.")


def flipped_axes(code: str) -> list[int]:
    """Those in which images of this orientation differ from canonical ones."""
    return [axis for axis, letter in enumerate(code[::-1]) if letter not in "LPS"]


def orientation_of(model: Model, given: str | None = None) -> str:
    """How the model's training images were turned. Its reader says so, or its package, or else the user must."""
    require_orientation(given)
    reader = model.coarse.info.plans.image_reader_writer
    if model.is_totalsegmentator or reader.endswith("WithReorient"):
        return "RAS"
    if reader == "PelvicIO":
        return "LPS"
    if model.orientation and given and given != model.orientation:
        raise InputError(f"The model {model.name} was packaged for {model.orientation}. Leave --orientation out.")
    orientation = model.orientation or given
    if orientation is None:
        raise InputError(
            f"The model {model.name} read its training images just as they were stored ({reader}), so it does not say "
            "which way they faced, and a wrong guess would swap left and right. Give that with --orientation: LPS for "
            "images from DICOM through SimpleITK, LAS through dcm2niix, RAS for most public data sets."
        )
    return orientation
