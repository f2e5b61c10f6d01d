"""Random deformations, as the positions at which a patch samples its case. They run on the training device."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nnunet_pelvic.model.recipe import ResolvedRecipe

# The papers give ranges but no probabilities; the first three are nnU-Net's.
P_ROTATION, P_SCALE, P_GAMMA, P_ELASTIC, P_MIRROR = 0.2, 0.2, 0.3, 0.5, 0.5
MIRROR_AXES = {"superior-inferior": 0, "left-right": 2}
CONTROL_POINT_MM = 40.0
EXTENSION_SLICES = 8
EXTENSION_WARP_MM = 4.0  # standard deviation on the last appended slice
WARP_LIMIT = 2.5  # in standard deviations


def _random_warp(random: np.random.Generator, extent_mm: NDArray, deviation: NDArray) -> NDArray:
    """Displacements in voxels, ``(3, ...)``, on a coarse lattice."""
    lattice = np.ceil(extent_mm / CONTROL_POINT_MM).astype(int) + 1
    return np.clip(random.normal(size=(3, *lattice)), -WARP_LIMIT, WARP_LIMIT) * deviation[:, None, None, None]


@dataclass(frozen=True)
class Deformation:
    """Maps a patch's voxels to its case's: `matrix` about the centre, then `elastic`.

    Attributes:
        extension: The slices that pseudo scan extension appends below and above the scan.
        drift: The in-plane warp that the copies of the end slice undergo, step by step.
    """

    matrix: NDArray
    elastic: NDArray | None
    extension: tuple[int, int]
    drift: NDArray | None
    gamma: float

    @classmethod
    def draw(
        cls,
        random: np.random.Generator,
        recipe: ResolvedRecipe | None,
        patch: NDArray,
        spacing: NDArray,
        ends: tuple[bool, bool],
    ) -> Self:
        """`ends` says where the scan is to be extended. Without a recipe, nothing is changed."""
        if recipe is None:
            return cls(np.eye(3), None, (0, 0), None, 1.0)

        def sometimes(probability: float, limits: tuple[float, float] | None, otherwise: float) -> float:
            return random.uniform(*limits) if limits and random.random() < probability else otherwise

        turn = math.radians(recipe.rotation_degrees or 0)
        angle, scale = sometimes(P_ROTATION, (-turn, turn), 0), sometimes(P_SCALE, recipe.scale, 1)
        matrix = np.eye(3)
        matrix[1:, 1:] = scale * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        matrix = matrix * spacing / spacing[:, None]
        for name in recipe.mirror or ():
            matrix[:, MIRROR_AXES[name]] *= -1 if random.random() < P_MIRROR else 1
        elastic = drift = None
        if recipe.elastic_mm and random.random() < P_ELASTIC:
            elastic = _random_warp(random, patch * spacing, recipe.elastic_mm / spacing)
        if any(ends):
            drift = _random_warp(random, patch * spacing * (0, 1, 1), EXTENSION_WARP_MM / spacing * (0, 1, 1))
        extension = EXTENSION_SLICES * ends[0], EXTENSION_SLICES * ends[1]
        return cls(matrix, elastic, extension, drift, sometimes(P_GAMMA, recipe.gamma, 1))

    def reach(self, patch: NDArray) -> NDArray:
        """How far from its centre the patch can sample, in voxels along each axis."""
        warps = [np.abs(warp).max(axis=(1, 2, 3)) for warp in (self.elastic, self.drift) if warp is not None]
        return np.abs(self.matrix) @ ((patch - 1) / 2) + sum(warps)

    def positions(self, patch: NDArray, centre: NDArray, slices: int, device: torch.device) -> Tensor:
        """Continuous indices ``(3, *patch)`` into a case that has this many slices."""

        def smooth(warp: NDArray) -> Tensor:
            lattice = torch.from_numpy(warp.astype(np.float32)).to(device, non_blocking=True)
            return functional.interpolate(lattice[None], patch.tolist(), mode="trilinear", align_corners=True)[0]

        z, y, x = (torch.arange(size, device=device) - (size - 1) / 2 for size in patch.tolist())
        rows = zip(self.matrix.tolist(), centre.tolist(), strict=True)
        at = torch.stack([(a * z + middle)[:, None, None] + (b * y[:, None] + c * x) for (a, b, c), middle in rows])
        if self.elastic is not None:
            at += smooth(self.elastic)
        if self.drift is not None:
            past = at[0] - at[0].clamp(0, slices - 1)
            past *= (past > -self.extension[0] - 0.5) & (past < self.extension[1] + 0.5)
            at += smooth(self.drift) * past.abs() / EXTENSION_SLICES
            at[0] -= past
        return at

    def adjust(self, image: Tensor) -> Tensor:
        """Gamma correction over the patch's own range, keeping its mean and standard deviation."""
        if self.gamma == 1:
            return image
        low, high = torch.aminmax(image)
        curved = ((image - low) / (high - low + 1e-7)) ** self.gamma
        return (curved - curved.mean()) / (curved.std() + 1e-7) * image.std() + image.mean()
