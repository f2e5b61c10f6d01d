"""Metal in a patient."""

import cc3d

from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.volume import Mask, Volume

METAL_HU = 2500  # above any bone, and below the 3071 at which a 12-bit CT saturates
METAL_CC = 0.5  # in one piece; less is a marker or a clip


def largest_metal(ct: Volume, least_cc: float, body: Mask | None = None) -> Mask | None:
    """The largest piece of metal inside the body, if it has at least this volume."""
    metal = Mask.from_array(ct.array >= METAL_HU, ct.grid)
    if metal.empty or metal.volume_cc < least_cc:
        return None
    inside = metal.voxels & (body or body_mask(ct)).within(metal.box)
    if not inside.any():
        return None
    piece = Mask.from_array(cc3d.largest_k(inside, k=1), ct.grid, metal.start)
    return piece if piece.volume_cc >= least_cc else None
