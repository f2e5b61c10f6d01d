"""Toy patients that a tiny network learns in seconds: two balls in a cavity, and a tube with an open top."""

from pathlib import Path

import numpy as np

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.protocol import Protocol

RECIPE = {"features": [8, 16, 16], "patch": [16, 24, 24], "epochs": 2, "steps_per_epoch": 70, "learning_rate": 0.02}


def toy_protocol(recipe: dict | None = None, **more) -> Protocol:
    structures = [
        {"name": "Ball_L"},
        {"name": "Ball_R"},
        {"name": "Balls", "union_of": ["Ball_L", "Ball_R"]},
        {"name": "Tube", "open_ends": ["superior"], "extend": True},
        {"name": "External", "outline": True},
    ]
    return Protocol.model_validate({"name": "toy", "structures": structures, "recipe": RECIPE | (recipe or {}), **more})


def toy_case(seed: int, *, without: tuple[str, ...] = (), slices: int = 28, scale: float = 1.0) -> Case:
    random = np.random.default_rng(seed)
    grid = Grid((slices, 40, 56), (3.0, 2.5 * scale, 2.5 * scale), (-70.0, -50.0, 10.0 * seed))
    z, y, x = np.indices(grid.shape) * np.array([3.0, 2.5, 2.5])[:, None, None, None]

    def ball(*centre: float) -> np.ndarray:
        cz, cy, cx = centre + random.uniform(-4, 4, 3)
        return (z - cz) ** 2 + (y - cy) ** 2 + (x - cx) ** 2 < (11.5 + seed % 4 * 2 / 3) ** 2

    body = ((y - 50) / 42) ** 2 + ((x - 70) / 62) ** 2 < 1
    tube = (y - 70) ** 2 + (x - 70 - random.uniform(-3, 3)) ** 2 < 9**2
    masks = {"Ball_L": ball(36, 42, 98), "Ball_R": ball(42, 42, 42), "Tube": tube & (z > 12), "PTV": ball(12, 30, 70)}
    hu = np.where(body, 0.0, -1000.0) + 400 * masks["Ball_L"] - 200 * masks["Ball_R"] + 180 * masks["Tube"]
    masks["Tube"] &= z < 55 + 3 * (seed % 3)
    ct = Volume((hu + random.normal(0, 10, grid.shape)).astype(np.int16), grid)
    drawn = (Structure(name, Mask.from_array(mask, grid)) for name, mask in masks.items() if name not in without)
    return Case(f"toy_{seed}", ct, tuple(drawn))


def write_toy_cohort(folder: Path, count: int = 4) -> Path:
    """The last patient's Ball_R was not contoured."""
    for seed in range(count):
        write_mask_folder(toy_case(seed, without=("Ball_R",) if seed == count - 1 else ()), folder / f"toy_{seed}")
    return folder


def dsc(a: Mask, b: Mask) -> float:
    first, second = a.to_array(), b.on(a.grid).to_array()
    return 2 * (first & second).sum() / (first.sum() + second.sum())
