"""A coarse picture of the anatomy that a model was trained on, and where a scan shows the same.

It is the mean of the training patients' bone, fat and gas around the structures, in cells of 8 mm. Finding it in a
scan needs no network, so a weak network cannot vouch for a wrong site.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nnunet_pelvic.geometry.grid import Grid, Shape, Triple, shape3, triple
from nnunet_pelvic.geometry.tissues import CELL_MM, Tissues
from nnunet_pelvic.schema import Table

LEAST_SIZE_MM = (260.0, 180.0, 180.0)  # x, y, z: a lone small organ is recognised by what lies around it
MARGIN_MM = 20.0
INSIDE_SHARE = 0.7  # of the training patients, in whose bodies a cell must lie to count
LEAST_COVERED = 0.35  # of the atlas, which must fall on the patient
STORED_SCALE, STORED_GAP = 100, -128


def _turn(degrees: float, first: int, second: int) -> NDArray:
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.eye(3)
    matrix[np.ix_([first, second], [first, second])] = [[cosine, -sine], [sine, cosine]]
    return matrix


# How a patient may differ from the mean, on array axes: size, width, a tilted and a turned body.
POSES = (
    np.eye(3),
    *(np.eye(3) * size for size in (1.12, 0.89, 0.76)),
    *(np.diag([1, width, width]) for width in (1.25, 1.45)),
    *(_turn(degrees, *plane) for plane in ((0, 1), (1, 2), (0, 2)) for degrees in (-14, 14)),
)


@dataclass(frozen=True, eq=False)
class Match:
    """Attributes:
    score: The correlation of atlas and scan, lowered a little where the scan lacks part of the atlas.
    centre: Where the atlas's centre lies in the patient.
    """

    score: float
    centre: NDArray
    pose: NDArray

    def place(self, offset: Triple) -> NDArray:
        """The patient's point for one that lies this far from the atlas's centre."""
        return self.centre + (self.pose @ offset[::-1])[::-1]


class Atlas(Table):
    """`cells` holds a signed byte for each cell, in Base64."""

    shape: Shape
    cells: str = Field(repr=False)

    @classmethod
    def of(cls, patients: Sequence[Tissues], centres: Sequence[NDArray], size_mm: NDArray) -> Self:
        """The mean of the patients, each in a box around its centre that holds structures of `size_mm`."""
        size = np.maximum(size_mm + 2 * MARGIN_MM, LEAST_SIZE_MM)
        shape = shape3(np.ceil(size[::-1] / CELL_MM))
        half = (np.array(shape[::-1]) - 1) / 2 * CELL_MM
        total, count = np.zeros(shape), np.zeros(shape)
        for patient, centre in zip(patients, centres, strict=True):
            grid = Grid(shape, (CELL_MM, CELL_MM, CELL_MM), triple(centre - half))
            inside = patient.inside.on(grid).array > 0.5
            total += patient.pattern.on(grid).array * inside
            count += inside
        mean = np.round(STORED_SCALE * total / np.maximum(count, 1)).clip(-127, 127)
        stored = np.where(count >= INSIDE_SHARE * len(patients), mean, STORED_GAP).astype(np.int8)
        return cls(shape=shape, cells=base64.b64encode(stored.tobytes()).decode())

    def find(self, patient: Tissues, enough: float) -> Match:
        """The best place for the atlas in the patient. Poses are tried until one scores `enough`."""
        matches = []
        for pose in POSES:
            matches.append(_best_shift(*self._posed(pose), patient, pose))
            if matches[-1].score >= enough:
                break
        return max(matches, key=lambda match: match.score)

    def _posed(self, pose: NDArray) -> tuple[NDArray, NDArray]:
        """The pattern, and which of its cells count."""
        from scipy.ndimage import affine_transform

        stored = np.frombuffer(base64.b64decode(self.cells), np.int8).reshape(self.shape)
        counts = (stored != STORED_GAP).astype(np.float32)
        shape = np.round(np.diag(pose) * self.shape).astype(int)
        back = np.linalg.inv(pose)
        offset = (np.array(self.shape) - 1) / 2 - back @ ((shape - 1) / 2)
        pattern = affine_transform(counts * stored / STORED_SCALE, back, offset, tuple(shape), order=1)
        return pattern, affine_transform(counts, back, offset, tuple(shape), order=1) > 0.5


def _best_shift(pattern: NDArray, counts: NDArray, patient: Tissues, pose: NDArray) -> Match:
    """Pearson's correlation at every shift, over the cells that count and that the scan shows."""
    from scipy import fft

    theirs, inside = patient.pattern.array, patient.inside.array
    size = [fft.next_fast_len(a + b - 1, real=True) for a, b in zip(theirs.shape, pattern.shape, strict=True)]

    def spectrum(array: NDArray) -> NDArray:
        return fft.rfftn(array.astype(np.float32), size)

    def summed(atlas_part: NDArray, patient_part: NDArray) -> NDArray:
        return fft.irfftn(atlas_part * patient_part, size)

    shown = np.broadcast_to(inside.max(axis=(1, 2), keepdims=True) > 0.5, inside.shape)  # not blank slices
    a0, a1, a2 = (spectrum(np.flip(counts * pattern**power)) for power in range(3))
    p0, p1, p2 = (spectrum(shown * theirs**power) for power in range(3))
    cells = np.maximum(summed(a0, p0), 1)
    atlas_sum, patient_sum = summed(a1, p0), summed(a0, p1)
    covariance = summed(a1, p1) - atlas_sum * patient_sum / cells
    atlas_variance = summed(a2, p0) - atlas_sum**2 / cells
    patient_variance = summed(a0, p2) - patient_sum**2 / cells
    correlation = covariance / np.sqrt(np.maximum(atlas_variance * patient_variance, 1e-3))
    covered = (summed(a0, spectrum(inside)) / max(counts.sum(), 1)).clip(0, 1)
    scores = np.where(covered >= LEAST_COVERED, correlation * covered**0.25, 0)
    best = np.unravel_index(scores.argmax(), scores.shape)
    middle = np.array(best) - (np.array(pattern.shape) - 1) / 2
    return Match(float(scores[best]), patient.pattern.grid.to_patient(middle), pose)
