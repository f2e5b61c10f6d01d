"""What a dataset is to hold, decided from the patients' records and the roster, and the writing of it."""

import logging
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_pelvic import paths
from nnunet_pelvic.case import Case
from nnunet_pelvic.cohort.absence import CASE_FILE, CaseFile
from nnunet_pelvic.cohort.cohort_table import Split
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.audit import Verdict
from nnunet_pelvic.dataset_conversion.folder import (
    first_damaged,
    json_if_whole,
    read_info,
    read_inventory,
    write_inventory,
    written_files,
)
from nnunet_pelvic.dataset_conversion.roster import Member, Roster
from nnunet_pelvic.dataset_conversion.splits import CaseGroup, group_patients, hold_out, make_folds
from nnunet_pelvic.dataset_conversion.staging import StagedCase, Staging, digest
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.image_files import read_volume, write_volume
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.structures.codes import code_table, decode
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.work import every

log = logging.getLogger(__name__)

DIFFERS = "differs from what these exports, protocol and options give"


@dataclass(frozen=True)
class UsableCase:
    """One usable case, and the split that the user names for it."""

    source: CaseSource
    record: StagedCase
    verdict: Verdict
    named: Split | None


@dataclass(frozen=True)
class Layout:
    """Attributes:
    cases: Every case, by pseudonym.
    dropped: Structures of the protocol that no training case has, and that the dataset therefore lacks.
    moved: Cases that were in the other split before.
    """

    info: DatasetInfo
    cases: dict[str, UsableCase]
    folds: list[dict[str, list[str]]]
    dropped: tuple[str, ...]
    roster: Roster
    moved: tuple[str, ...]

    def files(self, name: str) -> tuple[str, str]:
        """The image and the labels of a case, from the dataset's folder."""
        test = name not in self.info.cases
        return paths.image_file(name, test=test), paths.label_file(name, test=test)

    def documents(self) -> dict[str, Any]:
        return {"dataset.json": self.info.to_dataset_json(), paths.SPLITS: self.folds}

    def labels(self, name: str, staging: Staging) -> Volume:
        return staging.labels(self.cases[name].record, self.cases[name].verdict.contours, self.info)


def lay_out(entries: list[UsableCase], protocol: Protocol, earlier: Roster, test: float | None, *, new: bool) -> Layout:
    """Give pseudonyms, splits and codes.

    Args:
        new: Whether this dataset number has no roster of its own, so that `earlier` is empty or another's.
    """
    cases = _give_pseudonyms(entries, earlier)
    members = {name: Member.of(entry.source, entry.record) for name, entry in cases.items()}
    groups = group_patients({name: member.marks for name, member in members.items()})
    patients = [_patient(group, cases, members, earlier, protocol) for group in groups]

    request = digest(None if test is None else float(test), [p.cases for p in patients if p.named == "test"])
    may_move = _asks_for_another_split(request, cases, earlier, new=new)
    if new and test is None:  # a new dataset holds out nobody unasked
        test = 0
        may_move = True
    held = hold_out(patients, test, may_move=may_move)
    folds = make_folds([patient for patient in patients if patient not in held])

    fold_of = {name: number for number, fold in enumerate(folds) for name in fold["val"]}
    roster = {name: member.model_copy(update={"present": False}) for name, member in earlier.members.items()}
    moved: list[str] = []
    for patient in patients:
        split = "test" if patient in held else "train"
        moved += patient.cases if patient.split not in (None, split) else ()
        for name in patient.cases:
            roster[name] = members[name].model_copy(update={"split": split, "fold": fold_of.get(name, patient.fold)})
    issued = max(earlier.issued, *(int(name.removeprefix("case_")) for name in cases))

    for name in cases.keys() - fold_of.keys():
        cases[name] = replace(cases[name], verdict=cases[name].verdict.as_reference())
    info, dropped = _describe(cases, protocol, folds)
    return Layout(info, cases, folds, dropped, Roster(members=roster, issued=issued, request=request), tuple(moved))


def _asks_for_another_split(request: str, cases: Collection[str], earlier: Roster, *, new: bool) -> bool:
    """Patients change sides only because the user wants that, and never because the cohort changed."""
    if request == earlier.request:
        return False
    same_cohort = set(cases) == {name for name, member in earlier.members.items() if member.present}
    first_split = all(member.split != "test" for member in earlier.members.values())
    differs_from_other_dataset = new and earlier.request is not None  # format 1 does not say what was asked
    return same_cohort or first_split or differs_from_other_dataset


def _give_pseudonyms(entries: list[UsableCase], earlier: Roster) -> dict[str, UsableCase]:
    """Newcomers are numbered in the order of their hashes, which reveals nothing."""
    ordered = sorted(entries, key=lambda entry: (entry.record.content, entry.source.name))
    names = earlier.recognise({entry.source: Member.of(entry.source, entry.record) for entry in ordered})
    newcomers = [entry.source for entry in ordered if entry.source not in names]
    names |= {source: f"case_{number:04d}" for number, source in enumerate(newcomers, earlier.issued + 1)}
    return dict(sorted(((names[entry.source], entry) for entry in ordered), key=lambda item: item[0]))


def _patient(
    group: list[str],
    cases: Mapping[str, UsableCase],
    members: Mapping[str, Member],
    earlier: Roster,
    protocol: Protocol,
) -> CaseGroup:
    """A patient's place is that of their cases; with only new ones, that of any scan of theirs that has left."""
    named = {cases[name].named for name in group} - {None}
    if len(named) > 1:
        listed = name_some(cases[name].source.name for name in group)
        raise InputError(f"{listed} are one patient, but are named for both training and the test. Choose one.")
    marks = {mark for name in group for mark in members[name].marks}
    before = [earlier.members[name] for name in group if name in earlier.members]
    before = [member for member in before if member.present] or before
    before = before or [member for member in earlier.members.values() if member.marks & marks]
    before.sort(key=lambda member: member.split != "train")  # a model may have seen a patient who was in both
    place = before[0] if before else Member()
    unknown = cases[group[0]].verdict.info(protocol).unknown
    return CaseGroup(tuple(group), unknown, next(iter(named), None), place.split, place.fold)


def _describe(
    cases: Mapping[str, UsableCase], protocol: Protocol, folds: list[dict[str, list[str]]]
) -> tuple[DatasetInfo, tuple[str, ...]]:
    """The dataset's description, and the structures that it lacks."""
    infos = {name: entry.verdict.info(protocol) for name, entry in cases.items()}
    training = sorted(name for fold in folds for name in fold["val"])
    not_there = [{*infos[name].unknown, *infos[name].absent} for name in training]
    dropped = tuple(name for name in protocol.names if all(name in names for names in not_there))
    if dropped == protocol.names:
        raise InputError(f"No training patient has a contour of any structure of {protocol.name}. Add some who do.")
    protocol = protocol.without(dropped)
    infos = {name: info.without(dropped) for name, info in infos.items()}
    tables = (entry.record.combinations(entry.verdict.contours - set(dropped)) for entry in cases.values())
    codes = code_table(protocol, {members for table in tables for members in table})
    contents = [
        (name, entry.record.content, sorted(entry.verdict.contours), infos[name].model_dump_json())
        for name, entry in cases.items()
    ]
    whole = digest(protocol.model_dump_json(exclude_defaults=True), codes, folds, contents)
    held_out = {name: info for name, info in infos.items() if name not in training}
    trained = {name: infos[name] for name in training}
    return DatasetInfo(digest=whole, protocol=protocol, codes=codes, cases=trained, held_out=held_out), dropped


def difference(layout: Layout, folder: Path, staging: Staging) -> str | None:
    """How a folder differs from a dataset, as the end of a sentence; None if it holds it, with every file whole."""
    inventory = read_inventory(folder)
    if inventory is None:
        return _difference_from_format_1(layout, folder, staging)
    damaged = first_damaged(folder, inventory)
    if damaged:
        return f"its {damaged} is missing, damaged or changed"
    return None if all(json_if_whole(folder / name) == text for name, text in layout.documents().items()) else DIFFERS


def _difference_from_format_1(layout: Layout, folder: Path, staging: Staging) -> str | None:
    """It has no checksums, so its images are read. If it is the same it stays as it is, and its models still match."""
    old, new = read_info(folder), layout.info
    if old is None or old.format_version != 1 or json_if_whole(folder / paths.SPLITS) != layout.folds:
        return DIFFERS
    cases = {name: info.model_copy(update={"scan": None, "sex": None}) for name, info in new.cases.items()}
    if (old.protocol, old.codes, old.cases) != (new.protocol, new.codes, cases):
        return DIFFERS
    files = {file for file in written_files(folder, layout.roster.members) if file.endswith(".nii.gz")}
    expected = {file for name in layout.cases for file in layout.files(name)}
    expected |= {f"{paths.HELD_OUT}/{name}/ct.nii.gz" for name in new.held_out}
    if expected != {file for file in files if file in expected or not file.startswith(paths.HELD_OUT)}:
        return DIFFERS

    def is_same(name: str) -> bool:
        ours = read_volume(staging.ct_file(layout.cases[name].record)), layout.labels(name, staging)
        theirs = (read_volume(folder / file) for file in layout.files(name))
        pairs = zip(ours, theirs, strict=True)
        return all(a.grid.matches(b.grid) and np.array_equal(a.array, b.array) for a, b in pairs)

    try:
        every(lambda file: read_volume(folder / file).grid, sorted(files), "Checking")
    except InputError as error:
        return f"is damaged ({str(error).rstrip('.')})"
    return None if all(every(is_same, list(layout.cases), "Comparing")) else DIFFERS


def write_dataset(layout: Layout, staging: Staging, folder: Path, workers: int | None) -> None:
    """Fill an empty folder. The staged CTs are moved there."""
    for subfolder in {Path(file).parent for name in layout.cases for file in layout.files(name)}:
        (folder / subfolder).mkdir()
    if layout.info.held_out:
        (folder / paths.HELD_OUT).mkdir()

    def write_labels(name: str) -> None:
        labels = layout.labels(name, staging)
        write_volume(labels, folder / layout.files(name)[1])
        if name in layout.info.held_out:
            ct = read_volume(staging.ct_file(layout.cases[name].record))
            _write_held_out(layout, name, ct, labels, folder / paths.HELD_OUT / name)

    every(write_labels, list(layout.cases), "Writing labels", workers=workers)
    for name, entry in layout.cases.items():
        shutil.move(staging.ct_file(entry.record), folder / layout.files(name)[0])
    for name, content in layout.documents().items():
        write_json(folder / name, content)
    write_inventory(folder, layout.roster.issued)


def _write_held_out(layout: Layout, name: str, ct: Volume, labels: Volume, folder: Path) -> None:
    """An absent structure gets an empty mask, and an unknown one none."""
    source, info = layout.cases[name].source, layout.info.held_out[name]
    dose = None
    try:
        dose = source.dose()
    except InputError as error:
        log.warning("%s is held out without its dose. %s", source.name, error)
    masks = decode(labels, layout.info)
    known = tuple(layout.info.protocol[n].with_shape(mask) for n, mask in masks.items() if n not in info.unknown)
    write_mask_folder(Case(name, ct, known, dose), folder)
    write_json(folder / CASE_FILE, CaseFile(case=info).model_dump(mode="json"))
