"""A label image from ``nnUNetv2_predict``, read with the ``dataset.json`` that says what its values mean."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_pelvic import paths
from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.names import readable
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid, bounding_box
from nnunet_pelvic.geometry.image_files import image_stem, read_grid, read_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.codes import decode
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol

TABLE_NAME = "dataset.json"
MAX_TABLE_BYTES = 50_000_000
# nnU-Net's own folders of labels, and how many folders further up it keeps their table.
LEVELS_UP = dict.fromkeys(paths.REFERENCE_LABELS, 1) | {"validation": 2}


@dataclass(eq=False, kw_only=True, repr=False)
class LabelCase(CaseSource):
    """A label file. In a dataset, its CT is the one in the ``images`` folder next door."""

    ct_file: Path

    @classmethod
    def from_file(cls, file: Path) -> "LabelCase":
        stem = image_stem(file) or ""
        folder = file.absolute().parent
        ct = folder.parent / folder.name.replace("labels", "images") / f"{stem}{paths.CHANNEL}{file.name[len(stem) :]}"
        name = readable(stem)
        return cls(
            name=name, path=file, patient_key=name.casefold(), has_ct=ct.is_file(), has_structures=True, ct_file=ct
        )

    def unchecked_ct(self) -> Volume:
        if not self.has_ct:
            raise self._no_ct()
        return read_volume(self.ct_file)

    def grid(self) -> Grid:
        return read_grid(self.path)

    def scan_grid(self) -> Grid:
        return self.grid()

    def structures(self) -> tuple[Structure, ...]:
        return read_label_file(self.path)

    def dose(self) -> None:
        return None

    def files(self) -> list[Path]:
        files = (self.path, find_table(self.path), self.ct_file)
        return [file for file in files if file and file.is_file()]


def find_table(path: Path) -> Path | None:
    """The ``dataset.json`` of a label file, if it has one."""
    folders = path.absolute().parents
    places = [folders[0], *folders[LEVELS_UP.get(folders[0].name, 0) :][:1]]
    return next((place / TABLE_NAME for place in places if (place / TABLE_NAME).is_file()), None)


def read_label_file(path: Path) -> tuple[Structure, ...]:
    """Every structure of the file's table as a mask on the file's canonical grid, empty ones included."""
    table, content = _read_table(path)
    info = DatasetInfo.from_dataset_json(content, table) if KEY in content else None
    regions = _plain_regions(content, table) if info is None else {}
    labels = read_volume(path)
    try:
        if info is None:
            return _plain_structures(labels, regions)
        return tuple(info.protocol[name].with_shape(mask) for name, mask in decode(labels, info).items())
    except InputError as error:
        raise InputError(f"{path} does not fit {table}. {error}") from error


def label_file_dataset(path: Path) -> DatasetInfo | None:
    """The dataset whose codes a label file holds; None for a stock nnU-Net model's."""
    table, content = _read_table(path)
    return DatasetInfo.from_dataset_json(content, table) if KEY in content else None


def label_file_protocol(path: Path) -> Protocol | None:
    dataset = label_file_dataset(path)
    return dataset.protocol if dataset else None


def _read_table(path: Path) -> tuple[Path, dict[str, Any]]:
    table = find_table(path)
    if table is None:
        raise InputError(
            f"{path} has no {TABLE_NAME} beside it, so what its values mean is unknown. Put the one that "
            "nnUNetv2_predict wrote, or the model's own, into the same folder."
        )
    try:
        if table.stat().st_size > MAX_TABLE_BYTES:
            raise ValueError(f"it is larger than {MAX_TABLE_BYTES // 10**6} MB")
        content = json.loads(table.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{table} cannot be read: {error}. Copy it again from the model's folder.") from error
    return table, content


def _plain_regions(content: dict[str, Any], table: Path) -> dict[str, list[int]]:
    """A stock model's labels, each a value or a list of them."""
    try:
        return {
            name: [int(value) for value in (values if isinstance(values, list) else [values])]
            for name, values in content["labels"].items()
        }
    except (KeyError, AttributeError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f'{table} does not give "labels" as nnU-Net v2 does, such as {{"background": 0, "Bladder": 1}}. '
            "Copy it again from the model's folder."
        ) from error


def _plain_structures(labels: Volume, regions: dict[str, list[int]]) -> tuple[Structure, ...]:
    box = bounding_box(labels.array)
    values, start = labels.array[box], [part.start for part in box]
    known = [0, *(value for region in regions.values() for value in region)]
    strange = values[~np.isin(values, known)]
    if strange.size:
        raise InputError(
            f"The value {strange[0]} is none of its labels. Use the {TABLE_NAME} of the model that made the file, "
            "and never interpolate labels."
        )
    return tuple(
        Structure(name, Mask.from_array(np.isin(values, region, kind="sort"), labels.grid, start))
        for name, region in regions.items()
        if name != "ignore" and 0 not in region
    )
