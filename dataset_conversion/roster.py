"""Everyone who has ever been in a dataset, so that each keeps their pseudonym, split and fold.

Rosters lie with the pseudonym keys. A conversion that changes something adds one, and none is ever replaced.
"""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.cohort_table import Split
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.folder import json_if_whole, read_info, read_inventory
from nnunet_pelvic.dataset_conversion.staging import StagedCase, digest
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import private_file
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.schema import Table
from nnunet_pelvic.tables import read_table
from nnunet_pelvic.work import each

ROSTERS = "rosters"
PSEUDONYM = re.compile(r"case_(\d+)")


class Member(Table):
    """One case. Whatever is empty is not known.

    Attributes:
        case: Its name in the export.
        scan: The digest of its CT.
        patient, series: Hashes of its patient's ID, and of that with its DICOM series.
        fold: The last one that it was in.
        present: Whether the dataset holds it now.
    """

    case: str = ""
    scan: str = ""
    patient: str = ""
    series: str = ""
    split: Split | None = None
    fold: int | None = None
    present: bool = True

    @classmethod
    def of(cls, source: CaseSource, record: StagedCase) -> "Member":
        series = digest(source.patient_key, source.series_uid) if source.series_uid else ""
        return cls(case=source.name, scan=record.audit.scan, patient=digest(source.patient_key), series=series)

    @property
    def marks(self) -> set[tuple[str, str]]:
        """What it shares with the other cases of its patient."""
        return {(kind, value) for kind, value in (("scan", self.scan), ("patient", self.patient)) if value}


class Roster(Table):
    """Attributes:
    members: By pseudonym.
    issued: The highest number that a pseudonym has had.
    request: A hash of what was last asked of the test split.
    """

    format_version: Literal[1] = 1
    members: dict[str, Member] = Field(default_factory=dict)
    issued: int = 0
    request: str | None = None

    def recognise(self, cases: Mapping[CaseSource, Member]) -> dict[CaseSource, str]:
        """The pseudonyms of those cases that have one. A name alone proves nothing: folders get reused."""
        proofs: list[Callable[[Member], object]] = [
            lambda member: member.scan and (member.scan, member.case),
            lambda member: member.scan and member.patient and (member.scan, member.patient),
            lambda member: member.scan,
            lambda member: member.series,
        ]
        found: dict[CaseSource, str] = {}
        free = dict(sorted(self.members.items(), key=lambda item: not item[1].present))
        for proof in proofs:
            for source, case in cases.items():
                wanted = None if source in found else proof(case)
                pseudonym = next((name for name, member in free.items() if wanted and proof(member) == wanted), None)
                if pseudonym:
                    found[source] = pseudonym
                    del free[pseudonym]
        # Format 1 kept no digests. Where its image is lost, or was made of uneven slices, the key's name must do.
        for pseudonym, member in free.items():
            for source, case in cases.items():
                if source in found or member.patient or member.case != case.case:
                    continue
                grid = source.grid()
                if not member.scan or (grid and grid.uneven):
                    found[source] = pseudonym
        return found


def _roster_files(keys: Path, dataset_id: int) -> list[Path]:
    return sorted((keys / ROSTERS).glob(f"Dataset{dataset_id:03d}-*.json"))


def _latest(keys: Path, dataset_id: int) -> Roster | None:
    files = _roster_files(keys, dataset_id)
    try:
        return Roster.model_validate_json(files[-1].read_bytes()) if files else None
    except ValidationError as error:
        raise InputError(f"{files[-1]} is damaged or comes from a newer release. Restore it, or upgrade.") from error


def save_roster(roster: Roster, keys: Path, dataset_id: int) -> None:
    if roster == _latest(keys, dataset_id):
        return
    edition = max((int(file.stem.rpartition("-")[2]) for file in _roster_files(keys, dataset_id)), default=0) + 1
    (keys / ROSTERS).mkdir(0o700, exist_ok=True)
    with private_file(keys / ROSTERS / f"Dataset{dataset_id:03d}-{edition:06d}.json") as partial:
        partial.write_text(roster.model_dump_json(indent=1), encoding="utf-8")


def recall(keys: Path, dataset_id: int) -> Roster:
    """The latest roster, and whatever the dataset and its keys say beyond it: they may be older, or from elsewhere."""
    roster = _latest(keys, dataset_id) or Roster()
    folder = next(iter(paths.dataset_folders("nnUNet_raw", dataset_id)), None)
    members = dict(roster.members)
    tables = _read_keys(keys, dataset_id)
    info = read_info(folder) if folder else None
    if not members:
        own = [file for file in tables if info and f"-{info.digest[:8]}" in file.name]
        usable = own if info else tables  # the keys of format 1 disagree with each other
        members = dict(tables[max(usable, key=lambda file: file.stat().st_mtime_ns)]) if usable else {}
    if folder:
        members |= _in_dataset(folder, members)
    inventory = read_inventory(folder) if folder else None
    numbers = [int(name.removeprefix("case_")) for table in (members, *tables.values()) for name in table]
    issued = max([roster.issued, inventory.issued if inventory else 0, *numbers])
    return Roster(members=members, issued=issued, request=roster.request)


def recall_elsewhere(keys: Path, cases: Collection[Member]) -> Roster:
    """For a new dataset number: the roster that holds most of these scans, so that its models can be compared."""
    names = {case.case for case in cases}
    scans = {case.scan for case in cases}
    best, most = Roster(), 0
    for number in sorted({int(file.name[7:10]) for file in keys.glob("Dataset[0-9][0-9][0-9]_*.csv")}):
        latest = _latest(keys, number)
        listed = {member.case for table in _read_keys(keys, number).values() for member in table.values()}
        if latest is None and names.isdisjoint(listed):  # reading a dataset's images is slow
            continue
        roster = latest or recall(keys, number)
        shared = len(scans & {member.scan for member in roster.members.values()})
        if shared >= max(most, 1):
            best, most = roster, shared
    return best


def _read_keys(keys: Path, dataset_id: int) -> dict[Path, dict[str, Member]]:
    tables = {}
    for file in keys.glob(f"Dataset{dataset_id:03d}_*.csv"):
        with suppress(InputError, ValidationError):  # it is some other table of the user's
            tables[file] = {
                row["pseudonym"]: Member.model_validate(
                    {"case": row["case"], "scan": row["scan"], "split": row["split"], "fold": row["fold"] or None}
                )
                for row in read_table(file, ["pseudonym", "split", "fold", "case"], ["scan"])
                if PSEUDONYM.fullmatch(row["pseudonym"])
            }
    return tables


def _in_dataset(folder: Path, known: Mapping[str, Member]) -> dict[str, Member]:
    """The cases of a dataset that `known` lacks, or does not know the scans of."""
    info = read_info(folder)
    recorded = {name: case.scan for name, case in (info.cases | info.held_out).items()} if info else {}
    files = [file for test in (False, True) for file in folder.glob(paths.image_file("case_*", test=test))]
    images = {file.name.removesuffix(paths.IMAGE_ENDING): file for file in files}
    ours = {*recorded, *known, *(path.name for path in (folder / paths.HELD_OUT).glob("*"))}
    images = {name: file for name, file in images.items() if name in ours and PSEUDONYM.fullmatch(name)}
    scans = {name: recorded.get(name) or known.get(name, Member()).scan for name in images}
    unread = [name for name in images if not scans[name]]
    for name, scan in each(lambda name: scan_digest(read_volume(images[name])), unread, "Recognising scans"):
        scans[name] = scan if isinstance(scan, str) else ""
    splits = json_if_whole(folder / paths.SPLITS) or []
    folds = {name: number for number, fold in enumerate(splits) for name in fold["val"]}
    found = {}
    for name, file in images.items():
        earlier = known.get(name, Member())
        if not earlier.scan or earlier.scan != scans[name]:
            split: Split = "train" if file.parent.name == paths.TRAINING_IMAGES else "test"
            case = "" if earlier.scan else earlier.case
            found[name] = Member(case=case, scan=scans[name], split=split, fold=folds.get(name, earlier.fold))
    return found
