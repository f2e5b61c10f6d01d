"""Checking a written RTSTRUCT with two readers: ours, which must be exact, and rt-utils, which is independent."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread

from nnunet_pelvic.case import Structure
from nnunet_pelvic.dicom.contour_sequence import rings_by_slice
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.elements import items, reading, text
from nnunet_pelvic.dicom.roi_names import roi_names
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.dicom.structure_set_header import frame_of, item
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import bounding_box, box_between
from nnunet_pelvic.geometry.trace import Ring
from nnunet_pelvic.geometry.volume import Mask

ROUNDING_SHARE = 1e-4  # of the voxels of ready-made contours may change sides when coordinates are rounded


def verify_structure_set(
    path: Path | str, series: CtSeries, structures: Sequence[Structure], names: Sequence[str] = ()
) -> None:
    """Raise `InputError` unless the ROIs of these `names`, by default the file's last, are `structures` on `series`.

    rt-utils rounds points to whole pixels, so its masks need only agree to within one pixel.
    """
    path = Path(path)
    try:
        from rt_utils import RTStructBuilder
        from rt_utils.image_helper import create_series_mask_from_contour_sequence as fill
    except ImportError as error:
        raise InputError(
            f"Verifying needs rt-utils, which cannot be loaded ({error}). On Debian or Ubuntu, install libgl1 and "
            "libglib2.0-0; or leave out --verify."
        ) from error

    def failure(cause: str) -> InputError:
        return InputError(f"{path.name} failed verification: {cause}. Do not use this result.")

    ours = {structure.name: structure for structure in read_structures(path, frame_of_reference=frame_of(series))}
    slices = _slices_for_rt_utils(series)
    with reading(path):
        dataset = dcmread(path)
        listed = items(dataset, "StructureSetROISequence")
        rois = {text(roi, "ROIName"): roi for roi in listed}
        drawn = {int(i.ReferencedROINumber): items(i, "ContourSequence") for i in items(dataset, "ROIContourSequence")}
    others = [text(roi, "ROIName") for roi in listed[: -len(structures)]]
    names = names or roi_names([structure.name for structure in structures], others)
    if not ours.keys() >= set(names):
        raise failure(f"its last ROIs are not {', '.join(names)}")
    try:
        RTStructBuilder.validate_rtstruct(dataset)
        RTStructBuilder.validate_rtstruct_series_references(dataset, slices)
    except Exception as error:  # rt-utils raises nothing narrower
        raise failure(f"rt-utils refuses it ({error})") from error

    for structure, name in zip(structures, names, strict=True):
        read, roi = ours[name], rois[name]
        expected, found = structure.shape.on(series.grid), read.shape.on(series.grid)
        both = Mask.union([expected, found]).box
        wrong = np.count_nonzero(expected.within(both) != found.within(both))
        if wrong > (0 if isinstance(structure.shape, Mask) else ROUNDING_SHARE * np.count_nonzero(expected.voxels)):
            raise failure(f"{wrong} voxels of {read.name} differ")
        rings = rings_by_slice(structure.shape, series.grid) if isinstance(structure.shape, Contours) else {}
        for k, plane in _planes(drawn.get(int(roi.ROINumber), []), series, slices, expected, fill):
            inside = expected.within(box_between((k, 0, 0), (k + 1, *plane.shape)))[0]
            if not _within_a_pixel(plane, inside, _crossed(rings.get(k, []), plane.shape)):
                raise failure(f"rt-utils reads {read.name} more than a pixel off on slice {k + 1} from the feet")


def _slices_for_rt_utils(series: CtSeries) -> list[Dataset]:
    """The CT's geometry. rt-utils takes rows for columns, so sizes and spacings are swapped to suit it."""
    grid = series.grid
    return [
        item(
            SOPInstanceUID=uid,
            ImagePositionPatient=grid.to_patient((k, 0, 0)).tolist(),
            ImageOrientationPatient=[*grid.axes[2], *grid.axes[1]],
            PixelSpacing=[grid.spacing[2], grid.spacing[1]],
            Rows=grid.shape[2],
            Columns=grid.shape[1],
        )
        for k, uid in enumerate(series.sop_uids)
    ]


def _planes(
    contours: Sequence[Dataset],
    series: CtSeries,
    slices: Sequence[Dataset],
    expected: Mask,
    fill: Callable[..., NDArray],
) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """What rt-utils fills on each slice that has or needs contours. It knows no frames, so they go one at a time."""
    referring = defaultdict(list)
    for contour in contours:
        for image in items(contour, "ContourImageSequence"):
            referring[image.ReferencedSOPInstanceUID, image.get("ReferencedFrameNumber")].append(contour)
    for k, key in enumerate(zip(series.sop_uids, series.frame_numbers, strict=True)):
        if key in referring or k in range(*expected.box[0].indices(len(slices))):
            yield k, fill([slices[k]], referring[key])[:, :, 0]


def _crossed(rings: list[Ring], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """The pixels that outlines pass through. rt-utils fills them, also where a part is too thin to hold a centre."""
    crossed = np.zeros(shape, dtype=bool)
    for ring in rings:
        closed = np.concatenate([ring, ring[:1]])
        lengths = np.concatenate([[0], np.linalg.norm(np.diff(closed, axis=0), axis=1).cumsum()])
        steps = np.union1d(lengths, np.arange(0, lengths[-1], 0.5))
        rows, columns = (np.interp(steps, lengths, closed[:, axis]).round().astype(int) for axis in (0, 1))
        crossed[rows.clip(0, shape[0] - 1), columns.clip(0, shape[1] - 1)] = True
    return crossed


def _within_a_pixel(found: NDArray[np.bool_], expected: NDArray[np.bool_], crossed: NDArray[np.bool_]) -> bool:
    from scipy.ndimage import maximum_filter, minimum_filter

    box = bounding_box((found | expected | crossed)[None])[1:]
    found, expected = found[box], expected[box]
    certain, possible = minimum_filter(expected, 3, mode="constant"), maximum_filter(expected | crossed[box], 3)
    return not ((found & ~possible) | (certain & ~found) | (expected & ~maximum_filter(found, 3))).any()
