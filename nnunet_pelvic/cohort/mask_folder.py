"""Mask folders: ``ct.nii.gz``, ``masks/<ROI name>.nii.gz`` and optionally ``dose.nii.gz``."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.dose_image import read_dose_image
from nnunet_pelvic.cohort.names import distinct_names
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import new_folder, write_json
from nnunet_pelvic.geometry.contours import ON_SLICE
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import image_stem, read_layout, read_volume, write_volume
from nnunet_pelvic.geometry.volume import AIR_HU, Mask, Volume
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)

MASKS = "masks"
LEGEND = "structures.json"
FORMAT_VERSION = 1
FINEST_SLICES_MM = 0.5


@dataclass(eq=False, kw_only=True)
class ImageCase(CaseSource):
    """A mask folder, masks without a CT, or a CT image alone."""

    ct_file: Path | None = None
    mask_files: tuple[Path, ...] = ()
    dose_file: Path | None = None

    def unchecked_ct(self) -> Volume:
        if self.ct_file is None:
            raise self._no_ct()
        return _finite(self.ct_file)

    def grid(self) -> Grid:
        return read_layout(self.ct_file or self.mask_files[0])[0]

    def structures(self) -> tuple[Structure, ...]:
        legend, grid = _read_legend(self.path / LEGEND), self.grid() if self.ct_file else None
        structures = []
        for file in self.mask_files:
            mask, stem = _read_mask(file), image_stem(file) or ""
            if grid and not mask.empty and _misplaced(mask, grid):
                raise InputError(
                    f"{file} does not lie where its CT does, so it has lost its position or belongs to another scan. "
                    "Export it again with the CT's origin, spacing and direction."
                )
            structures.append(legend.get(stem, partial(Structure, stem))(mask))
        return tuple(structures)

    def dose(self) -> Volume | None:
        return read_dose_image(self.dose_file) if self.dose_file else None


def _finite(file: Path) -> Volume:
    volume = read_volume(file)
    if volume.array.dtype.kind == "f" and not np.isfinite(volume.array).all():
        raise InputError(f"{file} has voxels that are not numbers. Export it again.")
    return volume


def _read_mask(file: Path) -> Mask:
    volume = _finite(file)
    mask = Mask.from_array(volume.array, volume.grid)
    values = volume.array[mask.box][mask.voxels]
    if values.size and not 0 < values.min() == values.max():
        raise InputError(
            f"{file} is not a mask: besides 0 it has values from {values.min():g} to {values.max():g}, as a label map "
            "or an image does. Save each structure as a file of 0 and 1, named after it."
        )
    return mask


def _misplaced(mask: Mask, grid: Grid) -> bool:
    """Whether a mask is outside its CT, or has the CT's number of voxels in another place."""
    if sorted(mask.grid.shape) == sorted(grid.shape):
        ends = np.array([(0, 0, 0), np.subtract(mask.grid.shape, 1)])
        return bool(np.abs(grid.to_index(mask.grid.to_patient(ends)) - ends).max() >= 0.5)
    return any(part.start == part.stop for part in grid.box_around(mask.grid.crop(mask.box)))


def _read_legend(file: Path) -> dict[str, Callable[[Mask], Structure]]:
    """For each mask's file name, what makes its structure."""
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())
        if not isinstance(content, dict) or "masks" not in content or "format_version" not in content:
            return {}  # another program's file
        if content["format_version"] != FORMAT_VERSION:
            raise InputError(f"{file} comes from a newer release. Upgrade nnunet-pelvic.")
        return {
            stem: partial(
                Structure,
                str(entry["name"]),
                color=tuple(entry["color"]) if entry.get("color") else None,
                kind=entry.get("kind", "ORGAN"),
                fma=entry.get("fma"),
            )
            for stem, entry in content["masks"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({error}). Remove it to name the masks after their files.") from error


def even_grid(grid: Grid) -> Grid:
    """The grid to store `grid`'s images on, as NIfTI cannot hold uneven slices.

    It has the widest even slices that include every true plane, or failing that, slices as close as the closest.
    """
    if grid.uneven is None:
        return grid
    planes = grid.planes
    closest = np.diff(planes).min()
    counts = [len(planes) - 1] + [
        round(planes[-1] * n / closest) for n in range(1, 7) if closest / n >= FINEST_SLICES_MM
    ]
    for count in counts:
        steps = planes * count / planes[-1]
        if np.abs(steps - np.round(steps)).max() <= ON_SLICE and np.diff(np.round(steps)).all():
            break
    else:
        count = int(np.ceil(planes[-1] / max(closest, FINEST_SLICES_MM)))
    return Grid.from_planes(np.linspace(0, planes[-1], count + 1), grid)


def _evenly(volume: Volume, outside: float) -> Volume:
    grid = even_grid(volume.grid)
    return Volume(volume.array, grid) if grid.shape == volume.grid.shape else volume.on(grid, outside=outside)


def write_mask_folder(case: Case, folder: Path | str, *, overwrite: bool = False) -> None:
    """Write a case, with every mask on the CT's grid, or on its own if the case has no CT.

    ``structures.json`` keeps each ROI's exact name, colour and type, since not every name can be a file's.
    """
    folder = Path(folder)
    stems = distinct_names([structure.name for structure in case.structures])
    if case.ct and (grid := even_grid(case.ct.grid)).shape != case.ct.grid.shape:
        log.warning("%s: slices are uneven, and are stored %.3g mm apart.", case.name, grid.spacing[0])

    def write(job: tuple[Path, Callable[[], Volume]]) -> None:
        write_volume(job[1](), job[0])

    with new_folder(folder, overwrite=overwrite) as partial_folder:
        (partial_folder / MASKS).mkdir()
        jobs: list[tuple[Path, Callable[[], Volume]]] = [
            (partial_folder / f"{name}.nii.gz", partial(_evenly, volume, outside))
            for name, volume, outside in (("ct", case.ct, AIR_HU), ("dose", case.dose, 0))
            if volume
        ]
        legend = {}
        for stem, structure in zip(stems, case.structures, strict=True):
            jobs.append((partial_folder / MASKS / f"{stem}.nii.gz", partial(_mask_image, structure, case.ct)))
            legend[stem] = {key: getattr(structure, key) for key in ("name", "color", "kind", "fma")}
        for _, outcome in each(write, jobs, f"Writing {case.name}"):
            if isinstance(outcome, InputError):
                raise outcome
        write_json(partial_folder / LEGEND, {"format_version": FORMAT_VERSION, "masks": legend})
    if overwrite and case.ct and not case.dose:
        (folder / "dose.nii.gz").unlink(missing_ok=True)  # it would pass for this case's


def _mask_image(structure: Structure, ct: Volume | None) -> Volume:
    if ct:
        mask = structure.shape.on(ct.grid)
    elif isinstance(structure.shape, Mask):
        mask = structure.shape
    else:
        raise InputError(f"{structure.name!r} is a set of contours, and needs its CT to become a mask. Export the CT.")
    grid = even_grid(mask.grid)
    return Volume((mask if grid.shape == mask.grid.shape else mask.on(grid)).to_array(), grid)
