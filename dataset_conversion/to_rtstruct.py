"""A mask folder, or a label file from ``nnUNetv2_predict``, as an RTSTRUCT of its CT."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import CaseSource, find_cases
from nnunet_pelvic.cohort.label_file import TABLE_NAME, label_file_protocol, read_label_file
from nnunet_pelvic.cohort.mask_folder import even_grid
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import require_free
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.contours import SAME_PLANE_MM
from nnunet_pelvic.geometry.grid import Grid, box_between
from nnunet_pelvic.geometry.image_files import image_stem
from nnunet_pelvic.geometry.volume import AIR_HU, Mask, Volume
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.matching import match_name, protocol_masks
from nnunet_pelvic.structures.protocol import Protocol

log = logging.getLogger(__name__)

SAME_SCAN_CORRELATION = 0.99
RESAMPLED_SCAN_CORRELATION = 0.97
COMPARED_HU = (AIR_HU, 2000)  # exporters differ in how they pad, and in how they clip metal


def to_rtstruct(
    ct_dir: Path | str,
    segmentation: Path | str,
    output: Path | str,
    *,
    protocol: Protocol | Path | str | None = None,
    series: str | None = None,
    verify: bool = False,
    keyholes: bool = False,
    add_to: Path | str | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Write a segmentation as an RTSTRUCT, and return the names of its new ROIs.

    Args:
        ct_dir: A folder or zip with the DICOM CT that was segmented.
        segmentation: A mask folder, or a label file with its ``dataset.json`` beside it.
        output: The file to write.
        protocol: Gives names, colours, types, codes, unions and the body outline. For a label file it defaults to
            its model's.
        series: The CT's series description, number or UID, if `ct_dir` holds several.
        verify: Whether to read the file back, through rt-utils too, and write nothing if it differs.
        keyholes: Whether to join holes to their outer contour instead of nesting them.
        add_to: A structure set of this CT. The output is a copy of it with the new ROIs added.
        overwrite: Whether `output` may be replaced.
    """
    segmentation = Path(segmentation)
    require_free(Path(output), overwrite=overwrite)
    chosen = None if protocol is None else load_protocol(protocol)
    ct = _find_ct(Path(ct_dir), series)
    if segmentation.is_file() and image_stem(segmentation):
        structures, chosen = read_label_file(segmentation), chosen or label_file_protocol(segmentation)
        _require_fit(structures, [ct.grid], segmentation)
    else:
        structures = _read_mask_folder(segmentation, ct)
    if chosen:
        structures = _under_protocol(structures, chosen, ct)
    return write_structure_set(
        output, ct, structures, keyholes=keyholes, add_to=add_to, overwrite=overwrite, verify=verify
    )


def _find_ct(path: Path, series: str | None) -> CtSeries:
    cohort = find_cases(path, series=series)
    found = [case.series for case in cohort.cases if case.series]
    if not found:
        cause = " ".join(cohort.problems[:3]) or "An RTSTRUCT refers to DICOM slices: give the CT's DICOM folder."
        raise InputError(f"{path} holds no DICOM CT that can be used. {cause}")
    if len(found) > 1:
        raise InputError(f"{path} holds {len(found)} CTs. Give the folder of one, or choose with --series.")
    return found[0]


def _read_mask_folder(folder: Path, ct: CtSeries) -> tuple[Structure, ...]:
    if (folder / TABLE_NAME).exists():
        raise InputError(f"{folder} holds nnU-Net's label files, not masks. Give the one file that belongs to this CT.")
    cases = [case for case in find_cases(folder).cases if case.has_structures and not case.structure_set_file()]
    if len(cases) != 1:
        cause = f"holds the masks of {len(cases)} patients" if cases else "is no mask folder"
        raise InputError(
            f"{folder} {cause}. Give one patient's folder with masks/<name>.nii.gz, or one file from nnUNetv2_predict."
        )
    structures, grids = cases[0].structures(), [ct.grid]
    if cases[0].has_ct:
        grids.append(_require_same_image(cases[0], ct))
    _require_fit(structures, grids, folder)
    return structures


def _require_same_image(case: CaseSource, ct: CtSeries) -> Grid:
    """Two patients can share a grid, so a mask folder's own CT is compared with the DICOM one. Returns its grid."""
    theirs, ours = case.ct(), ct.volume()
    same_grid = _coincide(theirs.grid, ours.grid)
    if not same_grid:
        ours = ours.on(theirs.grid, order=0, outside=AIR_HU)
    if not _correlation(theirs, ours) >= (SAME_SCAN_CORRELATION if same_grid else RESAMPLED_SCAN_CORRELATION):
        raise InputError(
            f"{case.path} belongs to another scan: its CT does not show what the CT of {ct.files[0]} shows in the same "
            "place. Give the DICOM CT that these masks were made on."
        )
    return theirs.grid


def _correlation(first: Volume, second: Volume) -> float:
    a, b = (np.clip(volume.array[:, ::2, ::2], *COMPARED_HU).ravel()[::3].astype(float) for volume in (first, second))
    return float(np.corrcoef(a, b)[0, 1] if np.ptp(a) and np.ptp(b) else np.array_equal(a, b))


def _coincide(first: Grid, second: Grid) -> bool:
    """As `Grid.matches`, but allowing for exporters that round positions."""
    return first.matches(second, tolerance_mm=SAME_PLANE_MM)


def _fits(grid: Grid, ct: Grid) -> bool:
    """Whether it is the CT's grid, the same space in other voxels, or a box cut from its rows and columns.

    Whole slices that merely lie within the CT do not fit: any shorter scan from the same scanner could.
    """
    if any(_coincide(grid, whole) for whole in (ct, ct.even(), even_grid(ct), ct.with_shape(grid.shape))):
        return True
    start = np.round(ct.to_index(grid.origin))
    inside = (start >= 0).all() and (start + grid.shape <= ct.shape).all()
    return (
        bool(inside)
        and grid.shape[1:] != ct.shape[1:]
        and _coincide(grid, ct.crop(box_between(start, start + grid.shape)))
    )


def _require_fit(structures: Sequence[Structure], grids: list[Grid], source: Path) -> None:
    for structure in structures:
        if isinstance(mask := structure.shape, Mask) and not any(_fits(mask.grid, grid) for grid in grids):
            raise InputError(
                f"{source} does not fit the CT: {structure.name!r} has {_describe(mask.grid)}, and the CT has "
                f"{_describe(grids[0])}. Give the CT that was segmented, and keep its origin, spacing and direction."
            )


def _describe(grid: Grid) -> str:
    shape, spacing = (" x ".join(f"{value:.5g}" for value in values[::-1]) for values in (grid.shape, grid.spacing))
    return f"{shape} voxels of {spacing} mm from ({', '.join(f'{value:.2f}' for value in grid.origin)})"


def _under_protocol(structures: Sequence[Structure], protocol: Protocol, ct: CtSeries) -> tuple[Structure, ...]:
    """The protocol's structures in its order, and then all others as they are."""
    matched = protocol_masks(structures, protocol, ct.grid)
    for note in matched.notes:
        log.warning("%s", note)
    if matched.unmatched:
        log.info("Not in the protocol, and written under their own names: %s.", ", ".join(matched.unmatched))
    empty = {s: name for s in structures if s.shape.empty and (name := match_name(s.name, protocol))}
    shapes = {name: structure.shape for structure, name in empty.items()} | matched.masks
    for spec in protocol.structures:
        if spec.outline and spec.name not in matched.masks:
            shapes[spec.name] = body_mask(ct.volume())
    used = {*empty, *(matched.chosen[name] for name in matched.masks if name in matched.chosen)}
    named = (spec.with_shape(shapes[spec.name]) for spec in protocol.structures if spec.name in shapes)
    return (*named, *(structure for structure in structures if structure not in used))
