"""One patient's conversion, kept on disk so that it can be resumed and memory does not grow with the cohort."""

import hashlib
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from nnunet_pelvic import __version__
from nnunet_pelvic.cohort.absence import CASE_FILE
from nnunet_pelvic.cohort.cohort_table import Statement
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.audit import Audit, examine
from nnunet_pelvic.dataset_conversion.checks import implant
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import new_file
from nnunet_pelvic.geometry.grid import Grid, Shape, box_between, shape3
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.structures.codes import Combination, combine, recode
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol

RECORD_FORMAT = 2


def digest(*parts: object) -> str:
    """A hash of arrays' bytes and other values' text."""
    result = hashlib.sha256()
    for part in parts:
        result.update(part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode())
    return result.hexdigest()[:32]


def _state(file: Path, export: Path) -> object:
    """Something that changes when a file does. One that came out of a zip is new each time, so its bytes are hashed."""
    if file.is_relative_to(export):
        stat = file.stat()
        return file.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    with file.open("rb") as stream:
        return file.name, hashlib.file_digest(stream, "sha256").hexdigest()


class StagedCase(BaseModel):
    """What is known of a converted patient without reading images.

    Attributes:
        signature: Changes with the source files, the protocol and the options. It names the files.
        content: A hash of the CT and of every contour.
        start: Where on `grid` the box of labels begins.
        table: The structures whose own contours each of this patient's labels stands for.
    """

    signature: str
    content: str
    grid: Grid
    start: Shape
    table: list[Combination]
    audit: Audit

    def combinations(self, contours: Collection[str]) -> list[Combination]:
        """`table`, with only these structures' contours."""
        return [tuple(name for name in members if name in contours) for members in self.table]


@dataclass(frozen=True)
class Staging:
    """Attributes:
    images: Holds CTs and labels until they move into the dataset. It is on the dataset's file system.
    records: Holds the records, which may quote ROI names and so are private. They outlive the conversion.
    """

    protocol: Protocol
    images: Path
    records: Path
    exclude_metal: bool

    def ct_file(self, record: StagedCase) -> Path:
        return self.images / f"{record.signature}.nii.gz"

    def _labels_file(self, record: StagedCase) -> Path:
        return self.images / f"{record.signature}.npz"

    def labels(self, record: StagedCase, contours: Collection[str], info: DatasetInfo) -> Volume:
        """These structures' contours, in a dataset's codes."""
        with np.load(self._labels_file(record)) as stored:
            labels = stored["labels"]
        box = box_between(record.start, np.add(record.start, labels.shape))
        return recode(labels, box, record.combinations(contours), record.grid, info)

    def convert(self, source: CaseSource, export: Path, stated: Statement, *, write: bool) -> StagedCase:
        """A patient's record, and with `write` the images too. What an earlier run made of the same files is reused."""
        files = [_state(file, export) for file in (*source.files(), source.path / CASE_FILE) if file.is_file()]
        options = __version__, RECORD_FORMAT, self.protocol.model_dump_json(), self.exclude_metal
        said = stated.sex, sorted(stated.absent), sorted(stated.keep)
        signature = digest(options, said, export.absolute(), source.name, files)
        record_file = self.records / f"{signature}.json"
        with suppress(FileNotFoundError, ValidationError):
            record = StagedCase.model_validate_json(record_file.read_bytes())
            has_images = self.ct_file(record).exists() and self._labels_file(record).exists()
            if has_images or not write:
                return record
        record, ct, labels = self._read(source, stated, signature)
        if write:
            with new_file(self.ct_file(record), overwrite=True) as partial:
                write_volume(ct, partial)
            with new_file(self._labels_file(record), overwrite=True) as partial:
                np.savez_compressed(partial, labels=labels)
        with new_file(record_file, overwrite=True) as partial:
            partial.write_text(record.model_dump_json(), encoding="utf-8")
        return record

    def keep_only(self, records: Iterable[StagedCase]) -> None:
        current = {record.signature for record in records}
        for file in self.records.glob("*.json"):
            if file.stem not in current:
                file.unlink()

    def _read(self, source: CaseSource, stated: Statement, signature: str) -> tuple[StagedCase, Volume, np.ndarray]:
        audit, ct, masks = examine(source, self.protocol, stated, all_rois=False)
        metal = implant(ct) if self.exclude_metal else None
        if metal:
            raise InputError(f"It has {metal}.")
        labels, box, table = combine(masks)
        labels = labels.astype(np.min_scalar_type(len(table)))
        start = shape3([part.start for part in box])
        voxels = zlib.crc32(np.ascontiguousarray(ct.array).data)  # the scan's digest does not see every one
        content = digest(audit.scan, voxels, ct.grid, start, labels.shape, labels, table)
        record = StagedCase(signature=signature, content=content, grid=ct.grid, start=start, table=table, audit=audit)
        return record, ct, labels
