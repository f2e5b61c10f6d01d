"""The values of an RTDOSE, and where they are."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset

from nnunet_pelvic.dicom.elements import cause_of, exactly, number, numbers, open_dicom, reading
from nnunet_pelvic.dicom.gaps import missing_slices
from nnunet_pelvic.dicom.images import directions
from nnunet_pelvic.dicom.pixels import decode
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import POSITION_TOLERANCE_MM, Grid, triple
from nnunet_pelvic.geometry.limits import require_plausible
from nnunet_pelvic.geometry.volume import Volume


def frame_count(header: Dataset) -> int:
    return int(number(header, "NumberOfFrames") or 1)


def _first_plane(header: Dataset, sense: float = 1) -> Grid:
    """`sense` is -1 if the other planes follow against the normal of the rows and columns."""
    if not header.get("Rows") or not header.get("Columns"):
        raise ValueError("it has no Rows or no Columns")
    shape = int(header.Rows), int(header.Columns)
    along_row, along_column = directions(exactly(header, "ImageOrientationPatient", 6), shape)
    axes = triple(sense * np.cross(along_row, along_column)), triple(along_column), triple(along_row)
    spacing = triple([1, *exactly(header, "PixelSpacing", 2)])
    return Grid((1, *shape), spacing, triple(exactly(header, "ImagePositionPatient", 3)), axes)


def dose_grid(header: Dataset) -> Grid:
    """Where an RTDOSE's values are, in the order in which they are stored. Raises `ValueError` if that is not clear."""
    first = _first_plane(header)
    frames = frame_count(header)
    offsets = numbers(header, "GridFrameOffsetVector")
    if frames < 2:
        raise ValueError("it is a single plane, not a 3D dose")
    if len(offsets) != frames:
        raise ValueError(f"it has {frames} frames and {len(offsets)} frame offsets")
    if abs(offsets[0]) > POSITION_TOLERANCE_MM:  # absolute: they are z coordinates
        rise = first.axes[0][2]
        begins_at_first_frame = abs(offsets[0] - first.origin[2]) <= 10 * POSITION_TOLERANCE_MM
        if not begins_at_first_frame or abs(rise) < 0.9999:
            raise ValueError("its frame offsets begin neither at 0 nor at the z coordinate of an axial first frame")
        offsets = (offsets - offsets[0]) * np.sign(rise)
    sense = np.sign(offsets[-1])
    if not (sense * np.diff(offsets) > 0).all():
        raise ValueError("its frame offsets do not run one way")
    return Grid.from_planes(sense * offsets, _first_plane(header, sense))


def _stack(headers: list[Dataset]) -> tuple[Grid, list[int]]:
    """The grid of a dose that has a file for each plane, and the order of those."""
    planes = [_first_plane(header) for header in headers]
    heights = np.array([plane.origin for plane in planes]) @ planes[0].axes[0]
    order = np.argsort(heights).tolist()
    heights = heights[order]
    if np.diff(heights).min() <= POSITION_TOLERANCE_MM:
        raise ValueError("it has a file for each plane, and several for one of them")
    gap = missing_slices(heights, [None] * len(order), [np.diff(heights).min()] * len(order))
    if gap:
        raise ValueError(f"it has a file for each plane, and planes are missing: {gap}")
    grid = Grid.from_planes(heights - heights[0], planes[order[0]])
    for height, index in zip(grid.planes, order, strict=True):
        if not planes[index].matches(Grid.from_planes([height], planes[order[0]]), 10 * POSITION_TOLERANCE_MM):
            raise ValueError("it has a file for each plane, and they differ in size, spacing or position")
    return grid, order


def dose_volume(paths: Sequence[Path], headers: list[Dataset]) -> Volume:
    """One RTDOSE, or the files of its planes, in Gy and in the canonical orientation."""
    with reading(paths[0]):
        try:
            grid, order = (dose_grid(headers[0]), [0]) if len(paths) == 1 else _stack(headers)
            canonical = grid.reoriented()
            scalings = [number(header, "DoseGridScaling") or 0 for header in headers]
            if min(scalings) <= 0:
                raise ValueError("it has no Dose Grid Scaling")
        except ValueError as error:
            raise InputError(f"{paths[0]} cannot be used: {cause_of(error)}. Export the 3D dose again.") from error
    require_plausible(canonical, paths[0])
    planes = []
    for index in order:
        with reading(paths[index]):
            dataset = open_dicom(paths[index])
            if not dataset.get("PixelData"):
                raise ValueError("it holds no dose values")
            frames = decode(dataset, list(range(frame_count(dataset))))
            planes += [(frame * scalings[index]).astype(np.float32) for frame in frames]
    return Volume(np.stack(planes), grid).reoriented()
