"""One patient's conversion, kept on disk so that it can be resumed and memory does not grow with the cohort."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from nnunet_pelvic import __version__
from nnunet_pelvic.cohort.mask_folder import LEGEND, ImageCase, even_grid
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.checks import implant, not_hounsfield, swapped_pairs
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import new_file
from nnunet_pelvic.geometry.grid import Grid, Shape, box_between, shape3
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import AIR_HU, Volume
from nnunet_pelvic.structures.codes import Combination, combine, recode
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.matching import protocol_masks
from nnunet_pelvic.structures.protocol import Protocol


def digest(*parts: object) -> str:
    """A hash of arrays' bytes and other values' text."""
    result = hashlib.sha256()
    for part in parts:
        result.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
    return result.hexdigest()[:32]


def compact(ct: Volume) -> Volume:
    """The CT as 16-bit integers if that loses nothing, and otherwise as float32."""
    if ct.array.dtype == np.int16:
        return ct
    whole = np.clip(ct.array, -(2**15), 2**15 - 1, dtype=np.float32).astype(np.int16)
    return Volume(whole if np.array_equal(whole, ct.array) else ct.array.astype(np.float32), ct.grid)


def input_files(source: CaseSource) -> list[Path]:
    """The files that a case's CT and structures are read from."""
    if isinstance(source, ImageCase):
        files = [source.ct_file, *source.mask_files, source.path / LEGEND]
    else:
        files = [*(source.series.files if source.series else ()), source.structure_set_file()]
    return [file for file in files if file and file.is_file()]


def _state(file: Path, export: Path) -> object:
    """Something that changes when a file does. One that came out of a zip is new each time, so its bytes are hashed."""
    if file.is_relative_to(export):
        stat = file.stat()
        return file.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    with file.open("rb") as stream:
        return file.name, hashlib.file_digest(stream, "sha256").hexdigest()


class Record(BaseModel):
    """What is known of a converted patient without reading images.

    Attributes:
        signature: Changes with the source files, the protocol and the options. It names the files.
        scan: A hash of the CT's voxels, which finds duplicates whatever they are called.
        content: A hash of everything that goes into the dataset.
        start: Where on `grid` the box of labels begins.
        table: The structures that each of this patient's own labels stands for.
    """

    signature: str
    scan: str
    content: str
    grid: Grid
    start: Shape
    table: list[Combination]
    unknown: tuple[str, ...]
    position: str | None
    notes: list[str]


@dataclass(frozen=True)
class Stage:
    """Attributes:
    images: Holds CTs and labels until they move into the dataset. It is on the dataset's file system.
    records: Holds the records, which may quote ROI names and so are private. They outlive the conversion.
    """

    protocol: Protocol
    images: Path
    records: Path
    exclude_metal: bool

    def ct_file(self, record: Record) -> Path:
        return self.images / f"{record.signature}.nii.gz"

    def _labels_file(self, record: Record) -> Path:
        return self.images / f"{record.signature}.npz"

    def has_images(self, record: Record) -> bool:
        return self.ct_file(record).exists() and self._labels_file(record).exists()

    def labels(self, record: Record, info: DatasetInfo) -> Volume:
        with np.load(self._labels_file(record)) as stored:
            labels = stored["labels"]
        box = box_between(record.start, np.add(record.start, labels.shape))
        return recode(labels, box, record.table, record.grid, info)

    def convert(self, source: CaseSource, export: Path, *, write: bool) -> Record:
        """A patient's record, and with `write` the images too. What an earlier run made of the same files is reused."""
        files = [_state(file, export) for file in input_files(source)]
        options = __version__, self.protocol.model_dump_json(), self.exclude_metal
        signature = digest(options, export.absolute(), source.name, files)
        record_file = self.records / f"{signature}.json"
        with suppress(FileNotFoundError, ValidationError):
            record = Record.model_validate_json(record_file.read_bytes())
            if not write or self.has_images(record):
                return record
        record, ct, labels = self._read(source, signature)
        if write:
            with new_file(self.ct_file(record), overwrite=True) as partial:
                write_volume(ct, partial)
            with new_file(self._labels_file(record), overwrite=True) as partial:
                np.savez_compressed(partial, labels=labels)
        with new_file(record_file, overwrite=True) as partial:
            partial.write_text(record.model_dump_json(), encoding="utf-8")
        return record

    def _read(self, source: CaseSource, signature: str) -> tuple[Record, Volume, np.ndarray]:
        structures = source.structures()
        if not structures:
            raise InputError("It has no structure set or masks. Export its contours with the CT.")
        ct = compact(source.ct())
        found = protocol_masks(structures, self.protocol, ct.grid, outline=False)
        grid, notes = even_grid(ct.grid), [*found.notes, *swapped_pairs(found.masks, self.protocol)]
        masks = {name: moved for name, mask in found.masks.items() if not (moved := mask.on(grid)).empty}
        if not masks:
            named = f" Its ROIs include {', '.join(map(repr, found.unmatched[:12]))}." if found.unmatched else ""
            raise InputError(
                " ".join([f"It has no contour of any structure of {self.protocol.name}.{named}", *notes])
                + " `nnunet-pelvic inspect` suggests aliases."
            )
        if self.exclude_metal and (metal := implant(ct)):
            raise InputError(f"It has {metal}.")
        notes += not_hounsfield(ct)
        scan = digest(ct.array)
        if ct.grid.uneven is not None:
            notes.append(f"Its slices are unevenly spaced, and were resampled to {grid.spacing[0]:.3g} mm.")
            ct = Volume(ct.on(grid, outside=AIR_HU).array.round().astype(ct.array.dtype), grid)
        labels, box, table = combine(masks)
        labels = labels.astype(np.min_scalar_type(len(table)))
        start = shape3([part.start for part in box])
        record = Record(
            signature=signature,
            scan=scan,
            content=digest(scan, grid, start, labels.shape, labels, table, source.position),
            grid=grid,
            start=start,
            table=table,
            unknown=tuple(name for name in self.protocol.names if name not in masks),
            position=source.position,
            notes=notes,
        )
        return record, ct, labels
