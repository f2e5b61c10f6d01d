"""Resampling, one axis at a time wherever the grids allow it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.memory import HOST, Memory

SAME_INDEX = 1e-4  # in voxels
TIE = 1e-3  # in voxels: a position this near the border of two voxels lies on it
PARALLEL = 1e-6  # as a direction cosine


def nearest_voxels(positions: NDArray) -> NDArray[np.intp]:
    """The voxel that holds each of a row of continuous indices, on an axis without ends.

    At an even ratio of spacings, positions lie on the border of two voxels. These take the upper and the lower one in
    turn: always the same would shift everything by half a voxel. Where both borders of each voxel are hit, the turns
    go in pairs, or else every voxel would either shrink or grow.
    """
    voxels = np.floor(positions + 0.5 + TIE).astype(np.intp)
    ties = np.flatnonzero(positions - voxels < TIE - 0.5)
    turns = np.arange(len(ties))
    if (np.diff(voxels[ties]) == 1).any():
        turns = (turns + 1) // 2
    voxels[ties] -= turns % 2
    return voxels


def nearest(positions: NDArray, size: int) -> NDArray[np.intp]:
    """The voxel that holds each continuous index, or the last one on that side."""
    return np.clip(nearest_voxels(positions), 0, size - 1)


def resize_positions(old: int, new: int) -> NDArray[np.float64]:
    """Continuous indices of `new` voxels that fill the same length as `old` ones."""
    return (np.arange(new) + 0.5) * old / new - 0.5


def _weights(positions: NDArray, size: int, order: int) -> NDArray[np.float32]:
    """Interpolation as a ``(len(positions), size)`` matrix, so that BLAS does the work."""
    if order == 1:
        distances = np.abs(np.clip(positions, 0, size - 1)[:, None] - np.arange(size))
        return np.maximum(1 - distances, 0).astype(np.float32)
    from scipy.ndimage import map_coordinates

    weights = np.stack([map_coordinates(unit, [positions], order=order, mode="nearest") for unit in np.eye(size)], 1)
    weights[np.abs(weights) < 1e-8] = 0  # the tails would be denormal numbers, which are slow
    return weights.astype(np.float32)


def sample_axes(array: NDArray, positions: Sequence[NDArray], orders: Sequence[int], memory: Memory = HOST) -> NDArray:
    """Sample a 3D array at the product of three lists of continuous indices; edges are continued.

    Each axis has its own spline order. The result is float32 unless no axis needed interpolating, which is done in
    `memory`.
    """
    values: Any = array
    is_moved = False
    for axis in sorted(range(3), key=lambda a: len(positions[a]) / array.shape[a]):
        at, size = positions[axis], array.shape[axis]
        if orders[axis] == 0 or np.abs(at - np.round(at)).max() < SAME_INDEX:
            indices = nearest(at, size)
            if not np.array_equal(indices, np.arange(size)):
                is_numpy = isinstance(values, np.ndarray)
                values = values.take(indices, axis) if is_numpy else values.index_select(axis, memory.take(indices))
            continue
        if not is_moved:
            values = memory.take(np.ascontiguousarray(values, dtype=np.float32))
            is_moved = True
        weights = memory.take(_weights(at, size, orders[axis]))
        if axis == 0:
            values = (weights @ values.reshape(size, -1)).reshape(-1, *values.shape[1:])
        elif axis == 1:
            values = weights @ values
        else:
            values = (values.reshape(-1, size) @ weights.T).reshape(*values.shape[:2], -1)
    return memory.to_host(values) if is_moved else values


def parallel(source: Grid, target: Grid) -> bool:
    return bool(np.abs(np.array(source.axes) - target.axes).max() <= PARALLEL)


def positions_along_axes(source: Grid, target: Grid) -> list[NDArray[np.float64]]:
    """For each axis of two parallel grids, the continuous indices in `source` of `target`'s voxels."""
    steps = [np.outer(np.arange(size), np.eye(3)[axis]) for axis, size in enumerate(target.shape)]
    return [source.to_index(target.to_patient(step))[:, axis] for axis, step in enumerate(steps)]


def resample(
    array: NDArray, source: Grid, target: Grid, *, order: int | list[int], outside: float, memory: Memory = HOST
) -> NDArray:
    """`array`'s values at `target`'s voxel centres, and `outside` beyond the edge of `source`'s voxels."""
    orders = order if isinstance(order, list) else [order] * 3
    if not parallel(source, target):
        return _resample_oblique(array, source, target, max(orders), outside)
    positions = positions_along_axes(source, target)
    result = sample_axes(array, positions, orders, memory)
    for axis, at in enumerate(positions):
        beyond = _beyond(nearest_voxels(at), source.shape[axis])
        if beyond.any():
            if result is array:
                result = array.copy()
            np.moveaxis(result, axis, 0)[beyond] = outside
    return result


def _beyond(positions: NDArray, size: NDArray | int) -> NDArray[np.bool_]:
    return (positions + SAME_INDEX < -0.5) | (positions + SAME_INDEX >= size - 0.5)


def _resample_oblique(array: NDArray, source: Grid, target: Grid, order: int, outside: float) -> NDArray:
    from scipy.ndimage import map_coordinates, spline_filter

    result = np.empty(target.shape, np.float32 if order else array.dtype)
    values = spline_filter(array, order, np.float32, mode="nearest") if order > 1 else array
    indices = np.moveaxis(np.indices((1, *target.shape[1:]))[:, 0], 0, -1)
    for k, plane in enumerate(result):
        at = source.to_index(target.to_patient(indices + np.array([k, 0, 0])))
        map_coordinates(values, np.moveaxis(at, -1, 0), plane, order, mode="nearest", prefilter=False)
        plane[_beyond(at, np.array(source.shape)).any(axis=-1)] = outside
    return result
