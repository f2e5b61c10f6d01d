"""``python -m benchmarks.robustness DATA MODEL``: what noise and a tilt cost a head-and-neck model."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.variants import mean_dsc, score
from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.geometry.volume import AIR_HU, Mask, Volume
from nnunet_pelvic.inference.contour import Options

NOISE_HU = 50
TILT_DEGREES = 10
CONDITIONS = ("plain", "noisy", "tilted")


def read_cases(folder: Path) -> list[Case]:
    return [Case(source.name, source.ct(), tuple(source.structures())) for source in find_cases(folder).cases]


def noisy(case: Case) -> Case:
    noise = np.random.default_rng(0).normal(0, NOISE_HU, case.ct.grid.shape)
    return replace(case, ct=Volume(np.round(case.ct.array + noise).astype(np.int16), case.ct.grid))


def tilted(case: Case) -> Case:
    """Nodded about the left-right axis, and resampled linearly on the same grid."""
    grid = case.ct.grid
    spacing, middle = np.array(grid.spacing), (np.array(grid.shape) - 1) / 2
    matrix = Rotation.from_rotvec((0, 0, TILT_DEGREES), degrees=True).as_matrix() * spacing / spacing[:, None]

    def turned(array: np.ndarray, outside: float) -> np.ndarray:
        return ndimage.affine_transform(
            array, matrix, middle - matrix @ middle, output=np.float32, order=1, cval=outside
        )

    masks = (Mask.from_array(turned(one.shape.to_array().view(np.uint8), 0) > 0.5, grid) for one in case.structures)
    structures = tuple(Structure(one.name, mask) for one, mask in zip(case.structures, masks, strict=True))
    return Case(case.name, Volume(np.round(turned(case.ct.array, AIR_HU)).astype(np.int16), grid), structures)


def write_conditions(cases: list[Case], folder: Path) -> None:
    for case in cases:
        for condition, changed in zip(CONDITIONS, (case, noisy(case), tilted(case)), strict=True):
            write_mask_folder(changed, folder / condition / case.name)


def main(data: Path, model: Path, scratch: Path) -> None:
    write_conditions(read_cases(data / "head-neck-cohort" / "test"), scratch)
    for condition in CONDITIONS:
        dsc = mean_dsc(score(model, scratch / condition, scratch / f"{condition}-scores", Options()))
        print(f"{condition}: mean DSC {fmean(dsc.values()):.3f}", np.round(list(dsc.values()), 3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, arguments.model, Path(folder))
