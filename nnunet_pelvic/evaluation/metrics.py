"""How well two masks agree.

Surfaces are those of the surface-distance library: one element at each voxel corner that has voxels of both kinds
around it, weighted by its marching-cubes area. That library transforms the whole box to get distances; here only
the elements that the two surfaces do not share are looked up, in a k-d tree. The figures are the same. The tree is
pykdtree's, because importing SciPy's would add two fifths to the time that a pelvis takes.
"""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from math import inf
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from pykdtree.kdtree import KDTree

from nnunet_pelvic.geometry.volume import Mask, dice

TG132_DSC = 0.8
TG132_MDA_MM = 2.0
DEVIATION_MM = 5.0  # the Pelvic U-Net paper's observers ignored anything smaller
MANY_SLICES = 10  # and called a contour good if fewer than these needed correcting
ROUNDING_MM = 1e-6
SLICES_APART_MM = 1e4  # keeps a search within one slice


@dataclass(frozen=True)
class Metrics:
    """One prediction against its reference. The distances are infinite if either is empty.

    Attributes:
        msd_mm: The mean of the two directed mean distances.
        mda_mm: The mean distance over both surfaces together, so the larger one counts more.
        apl_mm: Added path length: the reference's axial outline that has no predicted outline within the tolerance.
        deviating_slices: Slices on which either outline is 5 mm or more from the other structure.
    """

    dsc: float
    hd95_mm: float
    msd_mm: float
    mda_mm: float
    surface_dsc: float
    apl_mm: float
    reference_cc: float
    prediction_cc: float
    deviating_slices: int

    @property
    def missed(self) -> bool:
        return self.prediction_cc == 0

    @property
    def false_positive(self) -> bool:
        """Whether an organ was drawn that the patient lacks."""
        return self.reference_cc == 0

    @property
    def status(self) -> str:
        return "missed" if self.missed else "false positive" if self.false_positive else "scored"

    @property
    def volume_diff_cc(self) -> float:
        return self.prediction_cc - self.reference_cc

    @property
    def volume_diff_pct(self) -> float:
        return inf if self.false_positive else 100 * self.volume_diff_cc / self.reference_cc

    @property
    def meets_tg132(self) -> bool:
        return meets_tg132(self.dsc, self.mda_mm)

    @property
    def estimated_rating(self) -> int:
        """1 to 4 by the paper's slice count. It has no rule for 4, which here means no overlap at all."""
        return 4 if self.dsc == 0 else 3 if self.deviating_slices >= MANY_SLICES else 2 if self.deviating_slices else 1


def meets_tg132(dsc: float, mda_mm: float) -> bool:
    return bool(dsc > TG132_DSC and mda_mm < TG132_MDA_MM)


@dataclass(frozen=True, eq=False)
class _Elements:
    """The pieces of a surface or of axial outlines: where each is (mm), its area or length, and its place's number."""

    points: NDArray[np.float64]
    sizes: NDArray[np.float64]
    places: NDArray[np.intp]

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.points)

    def distances_to(self, other: "_Elements", limit: float = inf) -> NDArray[np.float64]:
        """From each element to the nearest of `other`'s; infinite beyond `limit`."""
        distances = np.zeros(len(self.points))
        shared = other.places[np.searchsorted(other.places, self.places).clip(max=len(other.places) - 1)] == self.places
        if not shared.all():
            distances[~shared] = other.tree.query(self.points[~shared], distance_upper_bound=limit)[0]
        return distances


@cache
def _library_tables() -> ModuleType:
    """surface-distance's own tables. Importing the package would load SciPy, which takes longer than scoring a case."""
    package = find_spec("surface_distance")
    spec = PathFinder.find_spec("lookup_tables", package.submodule_search_locations) if package else None
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("surface-distance is not installed")
    spec.loader.exec_module(tables := module_from_spec(spec))
    return tables


@lru_cache(maxsize=256)
def _sizes(spacing: tuple[float, ...]) -> NDArray[np.float64]:
    """For each arrangement of the voxels around a corner, the area (3D) or length (2D) that it stands for."""
    size = "surface_area" if len(spacing) == 3 else "contour_length"
    return getattr(_library_tables(), f"create_table_neighbour_code_to_{size}")(spacing)


class Boundary:
    """A mask's surface and axial outlines. Make a reference's once, to compare several predictions with it."""

    def __init__(self, mask: Mask) -> None:
        self.mask = mask
        grid = mask.grid
        padded = np.pad(mask.voxels, 1).view(np.uint8)
        pairs = padded[:, :, :-1] * np.uint8(2) + padded[:, :, 1:]
        squares = pairs[:, :-1] * np.uint8(4) + pairs[:, 1:]
        cubes = squares[:-1] * np.uint8(16) + squares[1:]

        around = np.concatenate([[-grid.thicknesses[0]], grid.planes, [grid.planes[-1] + grid.thicknesses[-1]]])
        codes, index, places = self._mixed(cubes, 0xFF)
        gaps, gap_of = np.unique(np.diff(around).round(9), return_inverse=True)
        areas = np.array([_sizes((gap, *grid.spacing[1:])) for gap in gaps])[gap_of[index[:, 0]], codes]
        self.surface = _Elements(self._points(index, (around[:-1] + around[1:]) / 2), areas, places)

        codes, index, places = self._mixed(squares[1:-1], 0xF)
        lengths = _sizes(grid.spacing[1:])[codes]
        self.outline = _Elements(self._points(index, np.arange(grid.shape[0]) * SLICES_APART_MM), lengths, places)
        self.outline_slices = index[:, 0]

    def _mixed(self, codes: NDArray[np.uint8], full: int) -> tuple[NDArray, NDArray, NDArray]:
        """The corners that are neither inside nor outside: their codes, indices on the grid, and numbers."""
        flat = np.flatnonzero((codes != 0) & (codes != full))
        index = np.column_stack(np.unravel_index(flat, codes.shape)) + self.mask.start
        return codes.ravel()[flat], index, np.ravel_multi_index(tuple(index.T), np.add(self.mask.grid.shape, 1))

    def _points(self, index: NDArray, heights: NDArray) -> NDArray[np.float64]:
        return np.column_stack([heights[index[:, 0]], index[:, 1:] * self.mask.grid.spacing[1:]])

    def slices_far_from(self, other: "Boundary", in_plane: NDArray) -> set[int]:
        """Where the outline is far both from the other outline of that slice and from the other surface."""
        far = in_plane >= DEVIATION_MM - ROUNDING_MM
        if not far.any():
            return set()
        slices = self.outline_slices[far]
        points = np.column_stack([self.mask.grid.planes[slices], self.outline.points[far, 1:]])
        distances = other.surface.tree.query(points, distance_upper_bound=DEVIATION_MM - ROUNDING_MM)[0]
        return set(np.unique(slices[np.isinf(distances)]).tolist())


def _percentile_95(distances: NDArray, areas: NDArray) -> float:
    order = np.argsort(distances)
    share = np.cumsum(areas[order]) / areas.sum()
    return float(distances[order[min(int(np.searchsorted(share, 0.95)), len(order) - 1)]])


def invented(prediction: Mask) -> Metrics:
    """The score of a contour of an organ that the patient lacks. Deleting it adds no path."""
    slices = int(np.count_nonzero(prediction.voxels.any(axis=(1, 2))))
    return Metrics(0.0, inf, inf, inf, 0.0, 0.0, 0.0, prediction.volume_cc, slices)


def compare(reference: Mask | Boundary, prediction: Mask, *, tolerance_mm: float = 2.0) -> Metrics:
    """Score a prediction against a reference that is not empty and lies on the same grid.

    Args:
        tolerance_mm: What surface DSC and added path length accept as agreement.
    """
    mask = reference if isinstance(reference, Mask) else reference.mask
    if mask.empty or not mask.grid.matches(prediction.grid):
        raise ValueError("the reference must hold voxels, and the prediction must be on its grid")
    truth = Boundary(reference) if isinstance(reference, Mask) else reference
    if prediction.empty:
        slices = len(np.unique(truth.outline_slices))
        return Metrics(0.0, inf, inf, inf, 0.0, float(truth.outline.sizes.sum()), mask.volume_cc, 0.0, slices)

    guess = Boundary(prediction)
    directed = [(a.surface.distances_to(b.surface), a.surface.sizes) for a, b in ((truth, guess), (guess, truth))]
    distances, areas = map(np.concatenate, zip(*directed, strict=True))
    accepted = tolerance_mm + ROUNDING_MM
    reach = max(accepted, DEVIATION_MM) + ROUNDING_MM
    to_guess = truth.outline.distances_to(guess.outline, reach)
    to_truth = guess.outline.distances_to(truth.outline, reach)
    return Metrics(
        dsc=dice(mask, prediction),
        hd95_mm=max(_percentile_95(*one) for one in directed),
        msd_mm=float(np.mean([np.average(d, weights=a) for d, a in directed])),
        mda_mm=float(np.average(distances, weights=areas)),
        surface_dsc=float(np.average(distances <= accepted, weights=areas)),
        apl_mm=float(truth.outline.sizes[to_guess > accepted].sum()),
        reference_cc=mask.volume_cc,
        prediction_cc=prediction.volume_cc,
        deviating_slices=len(truth.slices_far_from(guess, to_guess) | guess.slices_far_from(truth, to_truth)),
    )
