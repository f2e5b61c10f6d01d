"""What a dataset is to hold, decided from the patients' records, and the writing of it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_pelvic.case import Case
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.splits import group_patients, hold_out, make_folds
from nnunet_pelvic.dataset_conversion.staging import Record, Stage, digest
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.image_files import read_volume, write_volume
from nnunet_pelvic.structures.codes import code_table, decode
from nnunet_pelvic.structures.dataset_info import CaseInfo, DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)

HELD_OUT = "held_out"


@dataclass(frozen=True)
class Layout:
    """Attributes:
    cases: Every case, by pseudonym. Those that `info` lacks are the test split.
    dropped: Structures of the protocol that no training case has, and that the dataset therefore lacks.
    """

    info: DatasetInfo
    cases: dict[str, tuple[CaseSource, Record]]
    folds: list[dict[str, list[str]]]
    dropped: tuple[str, ...]

    @property
    def test(self) -> tuple[str, ...]:
        return tuple(name for name in self.cases if name not in self.info.cases)

    def files(self, name: str) -> tuple[str, str]:
        """The image and the labels of a case, from the dataset's folder."""
        split = "Tr" if name in self.info.cases else "Ts"
        return f"images{split}/{name}_0000.nii.gz", f"labels{split}/{name}.nii.gz"

    def documents(self) -> dict[str, Any]:
        return {"dataset.json": self.info.to_dataset_json(), "splits_final.json": self.folds}

    def is_in(self, folder: Path) -> bool:
        """Whether `folder` holds this dataset, with no case missing and none added."""
        found = {
            path.relative_to(folder).as_posix()
            for kind in ("images", "labels")
            for path in folder.glob(f"{kind}T?/*.gz")
        }
        return (
            found == {file for name in self.cases for file in self.files(name)}
            and all(read_json(folder / name) == content for name, content in self.documents().items())
            and all((folder / HELD_OUT / name).is_dir() for name in self.test)
        )


def read_json(path: Path) -> Any:
    """A file's content, or None if it is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def lay_out(converted: Sequence[tuple[CaseSource, Record]], protocol: Protocol, test: float) -> Layout:
    """Give pseudonyms, splits and codes. Cases are numbered in the order of their hashes, which reveals nothing."""
    ordered = sorted(converted, key=lambda pair: (pair[1].content, pair[0].name))
    cases = {f"case_{number:04d}": pair for number, pair in enumerate(ordered, 1)}
    marks = {name: [("patient", source.patient_key), ("scan", record.scan)] for name, (source, record) in cases.items()}
    groups, _ = hold_out(group_patients(marks), test)
    training = {name: cases[name][1] for name in sorted(name for group in groups for name in group)}
    dropped = tuple(name for name in protocol.names if all(name in record.unknown for record in training.values()))
    protocol = protocol.without(dropped)
    infos = {
        name: CaseInfo(unknown=tuple(n for n in record.unknown if n not in dropped), position=record.position)
        for name, record in training.items()
    }
    seen = {tuple(n for n in members if n not in dropped) for _, record in ordered for members in record.table}
    codes = code_table(protocol, seen)
    folds = make_folds(groups, {name: info.unknown for name, info in infos.items()})
    whole = digest(protocol.model_dump_json(), codes, folds, [record.content for _, record in ordered])
    return Layout(DatasetInfo(digest=whole, protocol=protocol, codes=codes, cases=infos), cases, folds, dropped)


def write_dataset(layout: Layout, stage: Stage, folder: Path, workers: int | None) -> None:
    """Fill an empty folder. The CTs are moved there from the stage."""
    for subfolder in {Path(file).parent for name in layout.cases for file in layout.files(name)}:
        (folder / subfolder).mkdir(parents=True)

    def write_labels(name: str) -> None:
        source, record = layout.cases[name]
        labels = stage.labels(record, layout.info)
        write_volume(labels, folder / layout.files(name)[1])
        if name in layout.info.cases:
            return
        protocol, dose = layout.info.protocol, None
        try:
            dose = source.dose()
        except InputError as error:
            log.warning("%s is held out without its dose. %s", source.name, error)
        masks = decode(labels, layout.info)
        known = tuple(protocol[n].with_shape(mask) for n, mask in masks.items() if n not in record.unknown)
        write_mask_folder(Case(name, read_volume(stage.ct_file(record)), known, dose), folder / HELD_OUT / name)

    for _, outcome in each(write_labels, list(layout.cases), "Writing labels", workers=workers):
        if isinstance(outcome, InputError):
            raise outcome
    for name, (_, record) in layout.cases.items():
        stage.ct_file(record).replace(folder / layout.files(name)[0])
    for name, content in layout.documents().items():
        write_json(folder / name, content)
