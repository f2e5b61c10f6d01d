"""A digest by which a scan is recognised again, whatever it is called and whichever format it comes in."""

import hashlib
from dataclasses import replace

import numpy as np

from nnunet_pelvic.geometry.grid import shape3
from nnunet_pelvic.geometry.volume import COMPARED_HU, Volume

SAMPLED_PIXELS = 128  # along each side of a slice, at the least
SLICES_AT_ONCE = 16


def scan_digest(ct: Volume) -> str:
    """32 hexadecimal digits, made of the CT's values alone: only someone who holds the scan can tell whose it is.

    Orientation, number type, position, padding value and the evening of slices do not change it. Models store these
    digests, so the way in which they are made must never change.
    """
    ct = ct.reoriented() if ct.grid.reorientation() != ((0, 1, 2), ()) else ct
    step = max(min(ct.grid.shape[1:]) // SAMPLED_PIXELS, 1)
    pixels = ct.array[:, ::step, ::step]
    sample = Volume(pixels, replace(ct.grid, shape=shape3(pixels.shape))).evened()
    digest = hashlib.sha256(np.array(sample.grid.shape, "<i8").tobytes())
    for first in range(0, len(sample.array), SLICES_AT_ONCE):
        slab = sample.array[first : first + SLICES_AT_ONCE]
        whole = slab if slab.dtype == np.int16 else np.round(slab.astype(np.float32))
        digest.update(np.ascontiguousarray(whole.clip(*COMPARED_HU), "<i2").data)
    return digest.hexdigest()[:32]
