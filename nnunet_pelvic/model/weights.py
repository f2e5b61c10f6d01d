"""The check and the digest of a network's weights, whichever form they were stored in. It needs no torch."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

DIGEST_LENGTH = 16  # hexadecimal digits


def are_finite(weights: Mapping[str, NDArray]) -> bool:
    return all(np.isfinite(array).all() for array in weights.values())


def network_digest(weights: Mapping[str, NDArray]) -> str:
    """It depends on the names and values alone, not on their order or on how they lie in memory."""
    digest = hashlib.sha256()
    for name, array in sorted(weights.items()):
        # Our trainers keep kernels with their channels last, so in that order nothing has to be copied.
        ordered = np.moveaxis(array, 1, -1) if array.ndim > 2 else array
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(ordered).data)
    return digest.hexdigest()


def joined_digest(digests: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:DIGEST_LENGTH]
