"""A few numbers that say what a scan is like, and change when the scanner, its protocol or the patients do."""

from math import pi, sqrt

import numpy as np

from nnunet_pelvic.geometry.volume import Mask, Volume

SAMPLED_SLICES = 16
FAT_HU, SOFT_TISSUE_HU = (-200, -30), (-30, 200)
NOISE_SHARE = 0.5  # of the differences between neighbours: the larger ones are at edges
NOISE_PER_DIFFERENCE = 2.178  # Gaussian noise's standard deviation, over the mean of that share of its differences


def scan_traits(ct: Volume, body: Mask) -> dict[str, float]:
    """They are rounded too coarsely to identify anybody. What the scan cannot tell is left out."""
    traits = {
        "slice_mm": round(ct.grid.spacing[0], 2),
        "pixel_mm": round(ct.grid.spacing[2], 2),
        "length_mm": round(ct.grid.thicknesses.sum(), -1),
    }
    if not body.empty:
        area_mm2 = 1000 * body.volume_cc / ct.grid.thicknesses[body.box[0]].sum()
        traits["diameter_mm"] = round(2 * sqrt(area_mm2 / pi))
        step = max(len(body.voxels) // SAMPLED_SLICES, 1)
        traits |= _tissue_traits(ct.array[body.box][::step].astype(np.float32), body.voxels[::step])
    return {name: float(value) for name, value in traits.items()}


def _tissue_traits(hu: np.ndarray, inside: np.ndarray) -> dict[str, float]:
    traits: dict[str, float] = {}
    for name, (low, high) in {"fat_hu": FAT_HU, "soft_tissue_hu": SOFT_TISSUE_HU}.items():
        values = hu[inside & (hu >= low) & (hu < high)]
        if values.size:
            traits[name] = round(float(np.median(values)))
    soft = inside & (hu >= FAT_HU[0]) & (hu < SOFT_TISSUE_HU[1])
    differences = np.sort(np.abs(np.diff(hu))[soft[..., 1:] & soft[..., :-1]])
    smallest = differences[: int(NOISE_SHARE * len(differences))]
    if smallest.size:
        traits["noise_hu"] = round(NOISE_PER_DIFFERENCE * float(smallest.mean()), 1)
    return traits
