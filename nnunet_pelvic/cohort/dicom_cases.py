"""The cases of a DICOM export."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from nnunet_pelvic.case import Sex, Structure
from nnunet_pelvic.cohort.link import Linker, common_place, group_by
from nnunet_pelvic.cohort.names import Found, patient_folder
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.cohort.tree import FolderNames, Tree
from nnunet_pelvic.dicom.index import Header, read_header
from nnunet_pelvic.dicom.scan import Choice, Scan
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.work import every

SEXES: dict[str, Sex] = {"F": "female", "FEMALE": "female", "M": "male", "MALE": "male"}
STRAY_SHARE = 0.1
FILES_A_JOB = 64
NO_ID = re.compile(r"\W*|0+|anon(ym(ous|i[sz]ed)?)?|unknown|none|null|no.?id|id|patient.?(id)?|removed|x+", re.I)


@dataclass(eq=False, kw_only=True, repr=False)
class DicomCase(CaseSource):
    scan: Scan = field(repr=False)

    def unchecked_ct(self) -> Volume:
        if self.series is None:
            raise self._no_ct()
        return self.series.volume()

    def grid(self) -> Grid | None:
        return self.series.grid if self.series else None

    def structures(self) -> tuple[Structure, ...]:
        return self.scan.structures()

    def dose(self) -> Volume | None:
        return self.scan.dose()

    def dose_assumption(self) -> str:
        return self.scan.dose_assumption()

    def approval(self) -> str:
        return self.scan.approval()

    def unreadable(self) -> dict[str, str]:
        return self.scan.unreadable()

    def structure_set_file(self) -> Path | None:
        return self.scan.structure_set.file if self.scan.structure_set else None


def find_dicom_cases(tree: Tree, files: list[Path], choice: Choice, only: Path | None) -> tuple[list[Found], list[str]]:
    """The cases among `files`, and what was left out. With `only`, just the case of that one file."""
    read = _headers(files)
    headers = [header for header in read.values() if header]
    if only:
        headers = _relevant(only, read.get(only), headers)
        choice = replace(choice, series=None)
    linker = Linker(headers, [file for file, header in read.items() if not header], tree, choice)
    scans, problems = linker.scans, linker.problems
    if only:
        scans, problems = [_scan_of(read[only] or Header(only), scans)], []
    patients = _patients(scans, linker)
    if only and len({header.patient_id for header in read.values() if header and header.patient_id}) > 1:
        patients.clear()
    return [_found(scan, linker, patients) for scan in scans], problems


def _headers(files: list[Path]) -> dict[Path, Header | None]:
    batches = [files[first : first + FILES_A_JOB] for first in range(0, len(files), FILES_A_JOB)]
    read = every(lambda batch: list(map(read_header, batch)), batches, "Reading headers", in_python=True)
    return dict(zip(files, chain.from_iterable(read), strict=True))


def _patient_key(header: Header) -> str:
    """The patient's ID; if that was blanked, each study has to count as a patient."""
    anonymous = NO_ID.fullmatch(header.patient_id)
    return (header.study or str(header.file.parent) if anonymous else header.patient_id).casefold()


def _patients(scans: list[Scan], linker: Linker) -> defaultdict[FolderNames, set[str]]:
    """Whose files each folder holds, however deep. A few stray slices beside a whole CT do not count."""
    patients = defaultdict(set)
    for neighbours in group_by(scans, lambda scan: linker.place(scan.header)).values():
        most = max(len(scan.files) for scan in neighbours)
        for scan in (scan for scan in neighbours if scan.structure_sets or len(scan.files) > STRAY_SHARE * most):
            for place in {linker.place(header) for header in scan.files}:
                for depth in range(len(place)):
                    patients[place[: depth + 1]].add(_patient_key(scan.header))
    return patients


def _relevant(file: Path, given: Header | None, headers: list[Header]) -> list[Header]:
    """Of the files beside the one that the user gave, all but its rivals."""
    if given is None:
        raise InputError(
            f"{file} is not DICOM, NIfTI, NRRD, MHA or a zip. Give an export, or the folder that holds it."
        )
    if given.damage:
        raise given.error()
    if given.kind not in ("CT", "RTSTRUCT"):
        raise InputError(f"{file} is of type {given.kind}, not a CT or a structure set. Give one of those.")
    rivals = (h for h in headers if h.kind == given.kind and h is not given)
    left_out = {h for h in rivals if given.kind == "RTSTRUCT" or (not h.damage and h.series != given.series)}
    return [header for header in headers if header not in left_out]


def _scan_of(given: Header, scans: list[Scan]) -> Scan:
    """A structure set that is given by name needs no CT, and so does without one that cannot be used."""
    spare = Scan(None, [given]) if given.kind == "RTSTRUCT" else next(scan for scan in scans if scan.series)
    scan = next((scan for scan in scans if given in scan.files), spare)
    if given.kind == "RTSTRUCT":
        scan.structure_sets = [given]
        try:
            if scan.series:
                _ = scan.series.grid
        except InputError:
            scan.series = None
    return scan


def _found(scan: Scan, linker: Linker, patients: dict[FolderNames, set[str]]) -> Found:
    header, key = scan.header, _patient_key(scan.header)
    home, place = linker.place(header), common_place(map(linker.place, scan.files))
    if patients[place] != {key}:  # as where CTs and structure sets are exported into two trees
        place = home
    first = next((depth for depth in range(len(place)) if patients[place[: depth + 1]] == {key}), None)
    one_file = len(scan.files) == 1 and not scan.series
    if first is None:
        digest = hashlib.sha256(repr((header.study, header.series, header.frames)).encode()).hexdigest()
        path, name = header.file, header.file.stem if one_file else f"case-{digest[:8]}"
        longer = name
    else:
        level = patient_folder(place, first, header.patient_id)
        path, name, longer = header.file.parents[len(home) - len(place)], place[level], "-".join(home[level:])
        longer += f"-{header.file.stem}" if one_file else ""
    case = DicomCase(
        path=path,
        patient_key=key,
        has_ct=scan.series is not None,
        has_structures=bool(scan.structure_sets),
        position=scan.series.position if scan.series else None,
        sex=next((SEXES[h.sex] for h in scan.files if h.sex in SEXES), None),
        series=scan.series,
        frame_of_reference=scan.frame_of_reference,
        series_uid=next(iter(header.series), None),
        keep=linker.tree,
        scan=scan,
    )
    return Found(case, name, longer)
