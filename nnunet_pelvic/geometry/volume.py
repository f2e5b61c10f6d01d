"""Arrays that carry their grid."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnunet_pelvic.geometry.grid import CANONICAL_AXES, SAME_SLICE, Box, Grid, Shape, bounding_box, box_between, shape3
from nnunet_pelvic.geometry.memory import HOST, Memory
from nnunet_pelvic.geometry.resample import nearest_voxels, parallel, positions_along_axes, resample

AIR_HU = -1000
COMPARED_HU = (AIR_HU, 2000)  # exporters differ in how they pad, and in how they clip metal


@dataclass(frozen=True, eq=False)
class Volume:
    """One value a voxel: a CT in HU, a dose in Gy, labels or logits."""

    array: NDArray
    grid: Grid

    def __post_init__(self) -> None:
        if self.array.shape != self.grid.shape:
            raise ValueError(f"an array of shape {self.array.shape} is not on a grid of shape {self.grid.shape}")

    def __repr__(self) -> str:
        return f"<Volume of {self.array.dtype}, {self.grid}>"

    def crop(self, box: Box) -> "Volume":
        return Volume(self.array[box], self.grid.crop(box))

    def reoriented(self, axes: ArrayLike = CANONICAL_AXES) -> "Volume":
        """Transposed and flipped to lie closest to `axes`. Nothing is interpolated, and nothing moves."""
        order, flips = self.grid.reorientation(axes)
        return Volume(np.ascontiguousarray(np.flip(self.array.transpose(order), flips)), self.grid.reoriented(axes))

    def on(self, grid: Grid, *, order: int | list[int] = 1, outside: float = 0, memory: Memory = HOST) -> "Volume":
        """Resampled to `grid` with splines of this order, or one for each axis; `outside` fills what is not covered."""
        if self.grid.matches(grid):
            return Volume(self.array, grid)
        return Volume(resample(self.array, self.grid, grid, order=order, outside=outside, memory=memory), grid)

    def evened(self) -> "Volume":
        """An image on ``grid.even()``, in its own type. True slices are kept, and those between are interpolated."""
        if self.grid.uneven is None:
            return self
        grid = self.grid.even()
        planes = self.grid.planes
        array = np.empty(grid.shape, self.array.dtype)
        for k, plane in enumerate(grid.planes):
            closest = np.abs(planes - plane).argmin()
            if abs(planes[closest] - plane) <= SAME_SLICE * grid.spacing[0]:
                array[k] = self.array[closest]
                continue
            above = np.searchsorted(planes, plane)
            share = np.float32((plane - planes[above - 1]) / (planes[above] - planes[above - 1]))
            lower, upper = self.array[above - 1 : above + 1].astype(np.float32)
            between = lower + share * (upper - lower)
            array[k] = between if array.dtype.kind == "f" else np.round(between)
        return Volume(array, grid)


@dataclass(frozen=True, eq=False)
class Mask:
    """A set of voxels of `grid`, stored as the tight box around them, which begins at index `start`."""

    voxels: NDArray[np.bool_]
    grid: Grid
    start: Shape = (0, 0, 0)

    def __repr__(self) -> str:
        return f"<Mask of {self.volume_cc:.4g} cc>"

    @classmethod
    def from_array(cls, array: NDArray, grid: Grid, start: ArrayLike = (0, 0, 0)) -> Self:
        """The non-zero voxels of `array`, which is the whole grid or a box of it that begins at `start`."""
        box = bounding_box(array)
        return cls(array[box] != 0, grid, shape3(np.add(start, [part.start for part in box])))

    @classmethod
    def union(cls, masks: "list[Mask]") -> Self:
        """All voxels of one or more masks that share a grid."""
        filled = [mask for mask in masks if not mask.empty] or masks[:1]
        start = np.min([mask.start for mask in filled], axis=0)
        stop = np.max([np.add(mask.start, mask.voxels.shape) for mask in filled], axis=0)
        voxels = np.zeros(stop - start, dtype=bool)
        for mask in filled:
            voxels[box_between(mask.start - start, mask.start - start + mask.voxels.shape)] |= mask.voxels
        return cls(voxels, masks[0].grid, shape3(start))

    @property
    def box(self) -> Box:
        return box_between(self.start, np.add(self.start, self.voxels.shape))

    @property
    def empty(self) -> bool:
        return self.voxels.size == 0

    @property
    def volume_cc(self) -> float:
        counts = np.count_nonzero(self.voxels, axis=(1, 2))
        return float(counts @ self.grid.thicknesses[self.box[0]]) * self.grid.spacing[1] * self.grid.spacing[2] / 1000

    @property
    def centre(self) -> NDArray[np.float64]:
        """The mean voxel's position in patient coordinates. The mask must not be empty."""
        profiles = (self.voxels.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1)))
        return self.grid.to_patient(np.add(self.start, [np.average(np.arange(len(p)), weights=p) for p in profiles]))

    def padded_box(self, margin_mm: float | ArrayLike) -> Box:
        """The box with a margin, or one for each axis, inside the grid. It is the whole grid if the mask is empty."""
        if self.empty:
            return box_between((0, 0, 0), self.grid.shape)
        margin = np.ceil(np.divide(margin_mm, self.grid.spacing))
        start = np.maximum(self.start - margin, 0)
        stop = np.minimum(np.add(self.start, self.voxels.shape) + margin, self.grid.shape)
        return box_between(start, stop)

    def within(self, box: Box) -> NDArray[np.bool_]:
        """A new array for `box`, whose starts and stops are explicit and may lie outside the grid."""
        start, stop = np.array([(part.start, part.stop) for part in box]).T
        result = np.zeros(stop - start, dtype=bool)
        low, high = np.maximum(start, self.start), np.minimum(stop, np.add(self.start, self.voxels.shape))
        if (low < high).all():
            result[box_between(low - start, high - start)] = self.voxels[
                box_between(low - self.start, high - self.start)
            ]
        return result

    def between(self, first: float, last: float) -> "Mask":
        """Only the slices from `first` to `last`, both included. Either may be infinite."""
        slices = np.arange(len(self.voxels)) + self.start[0]
        kept = (slices >= first) & (slices <= last)
        return self if kept.all() else Mask.from_array(self.voxels & kept[:, None, None], self.grid, self.start)

    def to_array(self) -> NDArray[np.bool_]:
        """A new array for the whole grid."""
        return self.within(box_between((0, 0, 0), self.grid.shape))

    def reoriented(self, axes: ArrayLike = CANONICAL_AXES) -> "Mask":
        """The same voxels, on the grid that lies closest to `axes`."""
        grid = self.grid.reoriented(axes)
        if self.empty:
            return Mask(self.voxels, grid)
        box = Volume(self.voxels, self.grid.crop(self.box)).reoriented(axes)
        return Mask(box.array, grid, shape3(np.round(grid.to_index(box.grid.origin))))

    def on(self, grid: Grid) -> "Mask":
        """The voxels of `grid` whose centres fall in a voxel of this mask."""
        if self.empty or self.grid.matches(grid, SAME_SLICE * min(grid.spacing)):
            return Mask(self.voxels, grid, (0, 0, 0) if self.empty else self.start)
        nothing = Mask(np.zeros((0, 0, 0), dtype=bool), grid)
        if parallel(self.grid, grid):
            # Ties are settled on the whole grids, so that masks which abut or nest still do.
            positions = positions_along_axes(self.grid, grid)
            voxels, start = self.voxels, []
            for axis, at in enumerate(positions):
                indices = nearest_voxels(at) - self.start[axis]
                used = np.flatnonzero((indices >= 0) & (indices < voxels.shape[axis]))
                if not used.size:
                    return nothing
                voxels = voxels.take(indices[used], axis)
                start.append(used[0])
            return Mask.from_array(voxels, grid, start)
        if self.grid.uneven is None and parallel(self.grid.reoriented(grid.axes), grid):
            return self.reoriented(grid.axes).on(grid)
        # One more slice on each side, so that unevenly spaced end slices keep their true thickness.
        around = self.grid.box_around(self.grid.crop(self.box), margin=1)
        source = Volume(self.within(around), self.grid.crop(around))
        box = grid.box_around(source.grid)
        if any(part.start == part.stop for part in box):
            return nothing
        return Mask.from_array(source.on(grid.crop(box), order=0).array, grid, [part.start for part in box])


def dice(reference: Mask, prediction: Mask) -> float:
    """Of two masks on one grid. The reference must not be empty."""
    common = Mask(reference.voxels & prediction.within(reference.box), reference.grid, reference.start)
    return 2 * common.volume_cc / (reference.volume_cc + prediction.volume_cc)
