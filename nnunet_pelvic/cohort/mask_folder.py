"""Mask folders: ``ct.nii.gz``, ``masks/<ROI name>.nii.gz`` and optionally ``dose.nii.gz``."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.dose_image import prescription_gy, read_dose_image, write_dose_image
from nnunet_pelvic.cohort.legend import LEGEND, MASKS, read_legend, write_legend
from nnunet_pelvic.cohort.mask_files import read_mask, read_segments, segments_of
from nnunet_pelvic.cohort.names import distinct_names, readable
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import Contents, has_keys, output_folder
from nnunet_pelvic.geometry.belonging import require_on_scan
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import image_stem, read_grid, read_image_header, read_volume, write_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.work import every

log = logging.getLogger(__name__)

CONTENTS: Contents = {
    LEGEND: has_keys("format_version", "masks"),
    "ct.nii.gz": lambda file: read_legend(file.parent).lists(file, file.parent),
    "dose.nii.gz": lambda file: read_legend(file.parent).lists(file, file.parent),
    f"{MASKS}/*.nii.gz": lambda file: read_legend(file.parents[1]).lists(file, file.parents[1]),
}


@dataclass(eq=False, kw_only=True, repr=False)
class ImageCase(CaseSource):
    """A mask folder, masks without a CT, or a CT image alone.

    Attributes:
        foreign_masks: Files among the masks that are in a format that is not read.
    """

    ct_file: Path | None = None
    mask_files: tuple[Path, ...] = ()
    dose_file: Path | None = None
    foreign_masks: tuple[Path, ...] = ()
    _faults: dict[str, str] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        with suppress(InputError):  # `structures` reports it
            legend = read_legend(self._home)
            self.sex = legend.sex
            self.position = legend.position

    @property
    def _home(self) -> Path:
        """Where the legend lies, also if the user gave the folder of masks itself."""
        place = self.path.resolve()
        return place.parent if place.name == MASKS and not self.has_ct else self.path

    def unchecked_ct(self) -> Volume:
        if self.ct_file is None:
            raise self._no_ct()
        return read_volume(self.ct_file)

    def _no_ct(self) -> InputError:
        return InputError(
            f"{self.path} has masks, but no CT in Hounsfield units. Save the CT that they were drawn on as ct.nii.gz."
        )

    def grid(self) -> Grid:
        for file in () if self.ct_file else self.mask_files:
            with suppress(InputError):  # one faulty mask costs only itself
                return read_grid(file)
        return read_grid(self.ct_file or self.mask_files[0])

    def structures(self) -> tuple[Structure, ...]:
        return self.structures_named(lambda _: True)

    def structures_named(self, is_wanted: Callable[[str], object]) -> tuple[Structure, ...]:
        legend = read_legend(self._home)
        scan = self.scan_grid()
        structures: list[Structure] = []
        faults = {}
        for file in self.mask_files:
            stem = readable(image_stem(file) or "")
            names = [legend.masks[stem]["name"] if stem in legend.masks else stem]
            try:
                segments = segments_of(file)
                names = [segment.get("Name", stem) for segment in segments] or names
                if not any(map(is_wanted, names)):
                    continue
                read = read_segments(file) if segments else [legend.structure(stem, read_mask(file))]
                if scan:
                    require_on_scan([structure.shape for structure in read], scan, file)
                structures += read
            except InputError as error:
                faults.update(dict.fromkeys(names, str(error)))
        if faults and not structures:
            raise InputError(next(iter(faults.values())))
        if self._faults is None:
            for cause in dict.fromkeys(faults.values()):
                log.warning("A mask is left out. %s", cause)
        self._faults = faults
        return tuple(structures)

    def unreadable(self) -> dict[str, str]:
        if self._faults is None:
            self.structures()
        read = {image_stem(file) for file in self.mask_files}
        foreign = {file.name.partition(".")[0]: f"{file} is not NIfTI, NRRD or MHA." for file in self.foreign_masks}
        return {name: cause for name, cause in foreign.items() if name not in read} | (self._faults or {})

    def approval(self) -> str:
        return read_legend(self._home).approval

    def dose(self) -> Volume | None:
        return read_dose_image(self.dose_file, structures=self._targets()) if self.dose_file else None

    def _targets(self) -> Iterator[Structure]:
        """The masks that are named after their prescription."""
        for file in self.mask_files:
            name = image_stem(file) or ""
            if prescription_gy(name):
                with suppress(InputError):  # `structures` reports it
                    yield Structure(name, read_mask(file))

    def files(self) -> list[Path]:
        images = [file for file in (self.ct_file, *self.mask_files) if file]
        files = [*images, self._home / LEGEND]
        for image in images:
            if image.suffix.lower() in (".mhd", ".nhdr"):
                with suppress(InputError):
                    files.append(read_image_header(image).data_file)
        return [file for file in files if file.is_file()]


def write_mask_folder(case: Case, folder: Path | str, *, overwrite: bool = False) -> None:
    """Write a case, with every mask on the CT's grid, or on its own if the case has no CT.

    ``structures.json`` keeps each ROI's exact name, since not every name can be a file's, and all else that is known.
    `overwrite` replaces only files that this program wrote and nobody has changed.
    """
    with output_folder(folder, CONTENTS, inputs=(), overwrite=overwrite) as partial_folder:
        fill_mask_folder(case, partial_folder)


def fill_mask_folder(case: Case, folder: Path) -> None:
    """As `write_mask_folder`, into the scratch folder of an `output_folder` whose contents include `CONTENTS`."""
    writers: dict[Path, Callable[[Path], None]] = {}
    if case.ct:
        writers[folder / "ct.nii.gz"] = partial(write_volume, case.ct.evened())
        grid = case.ct.grid.even()
        if grid.shape != case.ct.grid.shape:
            log.warning("%s: slices are uneven, and are stored %.3g mm apart.", case.name, grid.spacing[0])
    if case.dose:
        writers[folder / "dose.nii.gz"] = partial(write_dose_image, case.dose.evened())
    stems = distinct_names([structure.name for structure in case.structures])
    for stem, structure in zip(stems, case.structures, strict=True):
        writers[folder / MASKS / f"{stem}.nii.gz"] = partial(_write_mask, structure, case.ct)
    (folder / MASKS).mkdir()
    every(lambda file: writers[file](file), list(writers), f"Writing {case.name}")
    write_legend(case, stems, list(writers), folder)


def _write_mask(structure: Structure, ct: Volume | None, file: Path) -> None:
    if ct:
        mask = structure.shape.on(ct.grid)
    elif isinstance(structure.shape, Mask):
        mask = structure.shape
    else:
        raise InputError(f"{structure.name!r} is a set of contours, and needs its CT to become a mask. Export the CT.")
    grid = mask.grid.even()
    write_volume(Volume(mask.on(grid).to_array(), grid), file)
