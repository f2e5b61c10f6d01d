"""Random changes to a patch: where it samples its case, and its intensities. They run on the training device."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from nnunet_pelvic.model.recipe import ResolvedRecipe
from nnunet_pelvic.preprocessing import TAIL_ENDS_HU, Intensities

# The papers give ranges but no probabilities; that of gamma is nnU-Net's.
P_GAMMA = 0.3
P_ELASTIC = 0.5
P_MIRROR = 0.5
P_NOISE = 0.3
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
    """Maps a patch's voxels to its case's: `matrix` about the centre, then `elastic`. By default nothing moves.

    Attributes:
        extension: The slices that pseudo scan extension appends below and above the scan.
        drift: The in-plane warp that the copies of the end slice undergo, step by step.
    """

    matrix: NDArray = field(default_factory=lambda: np.eye(3))
    elastic: NDArray | None = None
    extension: tuple[int, int] = (0, 0)
    drift: NDArray | None = None

    @classmethod
    def draw(
        cls,
        random: np.random.Generator,
        recipe: ResolvedRecipe,
        patch: NDArray,
        spacing: NDArray,
        ends: tuple[bool, bool],
    ) -> Self:
        """`ends` says whether the scan is to be extended below, and above."""
        matrix = np.eye(3)
        if random.random() < recipe.deformed_share:
            limits = np.array([recipe.rotation_degrees, recipe.tilt_degrees, recipe.tilt_degrees])
            matrix = Rotation.from_rotvec(random.uniform(-limits, limits), degrees=True).as_matrix()
        if random.random() < recipe.deformed_share:
            scaled = slice(None) if recipe.tilt_degrees else slice(1, None)  # without tilt, all stays in the slice
            matrix[:, scaled] *= random.uniform(*recipe.scale)
        for name in recipe.mirror:
            if random.random() < P_MIRROR:
                matrix[:, MIRROR_AXES[name]] *= -1
        elastic = drift = None
        if recipe.elastic_mm and random.random() < P_ELASTIC:
            elastic = _random_warp(random, patch * spacing, recipe.elastic_mm / spacing)
        if any(ends):
            drift = _random_warp(random, patch * spacing * (0, 1, 1), EXTENSION_WARP_MM / spacing * (0, 1, 1))
        extension = EXTENSION_SLICES * ends[0], EXTENSION_SLICES * ends[1]
        return cls(matrix * spacing / spacing[:, None], elastic, extension, drift)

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


@dataclass(frozen=True)
class Appearance:
    """By default nothing changes.

    Attributes:
        noise_hu: The standard deviation of added white noise.
    """

    gamma: float = 1.0
    noise_hu: float = 0.0

    @classmethod
    def draw(cls, random: np.random.Generator, recipe: ResolvedRecipe) -> Self:
        gamma = random.uniform(*recipe.gamma) if random.random() < P_GAMMA else 1.0
        noise_hu = random.uniform(0, recipe.noise_hu) if random.random() < P_NOISE else 0.0
        return cls(gamma, noise_hu)

    def apply(self, image: Tensor, intensities: Intensities) -> Tensor:
        if self.noise_hu:
            image = _shifted(image, self.noise_hu * torch.randn_like(image), intensities)
        if self.gamma != 1:  # over the patch's own range, keeping its mean and standard deviation
            low, high = torch.aminmax(image)
            curved = ((image - low) / (high - low + 1e-7)) ** self.gamma
            image = (curved - curved.mean()) / (curved.std() + 1e-7) * image.std() + image.mean()
        return image


def _shifted(image: Tensor, change_hu: Tensor, intensities: Intensities) -> Tensor:
    """A preprocessed image as it would be had its CT been changed by so much. Hard clipping cannot be undone."""
    window, slope = (intensities.percentile_00_5, intensities.percentile_99_5), intensities.tail_slope
    compressed = (image + intensities.padding) * intensities.std + intensities.mean
    hu = compressed.clamp(*window).lerp(compressed, 1 / slope if slope else 0) + change_hu
    compressed = hu.clamp(*window).lerp(hu.clamp(*TAIL_ENDS_HU), slope)
    return (compressed - intensities.mean) / intensities.std - intensities.padding
