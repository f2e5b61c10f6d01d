"""The cases of a DICOM export."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.link import Linker, common_place, files_of
from nnunet_pelvic.cohort.names import Found, patient_folder
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.cohort.tree import Place, Tree
from nnunet_pelvic.dicom.elements import damage
from nnunet_pelvic.dicom.index import Header, read_header
from nnunet_pelvic.dicom.scan import Choice, Scan
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.work import track

NO_ID = re.compile(r"\W*|0+|anon(ym(ous|i[sz]ed)?)?|unknown|none|null|no.?id|id|patient.?(id)?|removed|x+", re.I)


@dataclass(eq=False, kw_only=True)
class DicomCase(CaseSource):
    scan: Scan = field(repr=False)

    def ct(self) -> Volume:
        if self.series is None:
            raise self._no_ct()
        return self.series.volume()

    def grid(self) -> Grid | None:
        return self.series.grid if self.series else None

    def structures(self) -> tuple[Structure, ...]:
        return self.scan.structures()

    def dose(self) -> Volume | None:
        return self.scan.dose()

    def structure_set_file(self) -> Path | None:
        return self.scan.structure_set.file if self.scan.structure_set else None


def find_dicom_cases(tree: Tree, files: list[Path], choice: Choice, only: Path | None) -> tuple[list[Found], list[str]]:
    """The cases among `files`, and what was left out. With `only`, just the case of that one file."""
    read = {file: read_header(file) for file in track(files, "Reading headers", len(files))}
    headers = [header for header in read.values() if header]
    if only:
        headers = _relevant(only, read.get(only), headers)
    linker = Linker(headers, [file for file, header in read.items() if not header], tree, choice)
    scans, problems = linker.scans, linker.problems
    if only:
        scans, problems = [_scan_of(read[only] or Header(only), scans)], []
    patients: defaultdict[Place, set[str]] = defaultdict(set)  # whose files each folder holds, however deep
    for scan in scans:
        for place in {linker.place(header) for header in files_of(scan)}:
            for depth in range(len(place)):
                patients[place[: depth + 1]].add(scan.header.patient_id)
    if only:
        patients[linker.place(scans[0].header)].update(header.patient_id for header in read.values() if header)
    return [_found(scan, linker, patients) for scan in scans], problems


def _relevant(file: Path, given: Header | None, headers: list[Header]) -> list[Header]:
    """Of the files beside the one that the user gave, all but its rivals."""
    if given is None:
        raise InputError(
            f"{file} is not DICOM, NIfTI, NRRD, MHA or a zip. Give an export, or the folder that holds it."
        )
    if given.damage:
        raise damage(file, given.damage)
    if given.kind not in ("CT", "RTSTRUCT"):
        raise InputError(f"{file} is of type {given.kind}, not a CT or a structure set. Give one of those.")
    rivals = (h for h in headers if h.kind == given.kind and h is not given)
    left_out = {h for h in rivals if given.kind == "RTSTRUCT" or (not h.damage and h.series != given.series)}
    return [header for header in headers if header not in left_out]


def _scan_of(given: Header, scans: list[Scan]) -> Scan:
    """A structure set that is given by name needs no CT, and so does without one that cannot be used."""
    scan = next((scan for scan in scans if given in files_of(scan)), Scan(None, [given]))
    if given.kind == "RTSTRUCT":
        scan.structure_sets = [given]
        try:
            if scan.series:
                _ = scan.series.grid
        except InputError:
            scan.series = None
    return scan


def _found(scan: Scan, linker: Linker, patients: dict[Place, set[str]]) -> Found:
    header = scan.header
    place = common_place(map(linker.place, files_of(scan) if scan.series else [header]))
    if len(patients[place]) > 1:  # as where CT and structure sets are exported into two trees
        place = linker.place(header)
    first = next((depth for depth in range(len(place)) if len(patients[place[: depth + 1]]) == 1), None)
    path = header.file
    if first is None:
        digest = hashlib.sha256(repr((header.study, header.series, header.frames)).encode()).hexdigest()
        name = longer = f"case-{digest[:8]}"
    else:
        level = patient_folder(place, first, header.patient_id)
        name, longer = place[level], "-".join(linker.place(header)[level:])
        path = header.file.parents[len(linker.place(header)) - len(place)]
    anonymous = NO_ID.fullmatch(header.patient_id)
    case = DicomCase(
        path=path,
        patient_key=(header.study or str(path) if anonymous else header.patient_id).casefold(),
        has_ct=scan.series is not None,
        has_structures=bool(scan.structure_sets),
        position=scan.series.position if scan.series else None,
        series=scan.series,
        frame_of_reference=scan.frame_of_reference,
        series_uid=next(iter(header.series), None),
        keep=linker.tree,
        scan=scan,
    )
    return Found(case, name, longer)
