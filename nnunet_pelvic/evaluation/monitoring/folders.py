"""Records from exports: a folder of delivered sets and one of approved sets, or one folder of both."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from nnunet_pelvic.cohort.dicom_cases import DicomCase
from nnunet_pelvic.cohort.find import CaseSource, find_contours
from nnunet_pelvic.cohort.link import group_by
from nnunet_pelvic.dicom.authorship import authorship
from nnunet_pelvic.dicom.elements import open_dicom
from nnunet_pelvic.dicom.structure_set import is_our_structure_set
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.evaluation.monitoring.delivered import Delivery, read_delivery
from nnunet_pelvic.evaluation.monitoring.edits import InMemory, Unrelated, measure_edits
from nnunet_pelvic.evaluation.monitoring.records import Record
from nnunet_pelvic.evaluation.options import EvaluationOptions
from nnunet_pelvic.evaluation.origin import given_protocol, quality_file, read_origins
from nnunet_pelvic.evaluation.pairing import Contender, Pair, matches_of
from nnunet_pelvic.evaluation.redaction import Redactor
from nnunet_pelvic.evaluation.scans import Scans
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.traits import scan_traits
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)

WRITTEN_AS = "rtstruct.dcm"
Sets = dict[CaseSource, list[CaseSource]]
"""For each delivered set, those that came back, oldest first."""


def read_folders(
    delivered: Path, approved: Path | None, options: EvaluationOptions
) -> tuple[list[Record], list[str], Callable[[str], str]]:
    """The records, the cases that could not be read, and what takes these patients' names out of a text."""
    if approved and approved.resolve() == delivered.resolve():
        approved = None
    sets = _in_two_folders(delivered, approved) if approved else _in_one_folder(delivered)
    only = given_protocol(options.protocol).protocol if options.protocol else None

    def read(source: CaseSource) -> tuple[Record, list[InputError]]:
        record, delivery = read_delivery(source, _time(source), only)
        record = record.model_copy(update={"traits": record.traits or _traits([source, *sets[source]])})
        errors = []
        for later in sets[source]:
            try:
                returned = _read_returned(later, source, delivery, is_vouched_for=approved is not None)
                record = record.after(*measure_edits(delivery, returned, options))
            except Unrelated as error:
                log.warning("%s: %s", source.name, error)
            except InputError as error:
                errors.append(error)
        return record, errors

    records, failed = [], []
    for source, result in each(read, list(sets), "Measuring edits"):
        errors = [result] if isinstance(result, InputError) else result[1]
        records += [] if isinstance(result, InputError) else [result[0]]
        for error in errors:
            log.warning("%s: %s", source.name, error)
            failed.append(source.name)
    pairs = [Pair(one) for source, later in sets.items() for one in (source, *later)]
    return records, list(dict.fromkeys(failed)), Redactor(pairs, only)


def _each_set(case: CaseSource) -> list[CaseSource]:
    """A case for each structure set of a scan, oldest first."""
    if not isinstance(case, DicomCase):
        return [case]
    headers = sorted(case.scan.structure_sets, key=lambda header: header.made)
    return [replace(case, scan=replace(case.scan, structure_sets=[header])) for header in headers]


def _is_as_delivered(source: CaseSource) -> bool:
    with suppress(InputError, ValueError):  # a damaged file is reported when it is read
        file = source.structure_set_file()
        if file and is_our_structure_set(file):
            return any(roi.ours for roi in authorship(open_dicom(file, pixels=False)))
    return False


def _delivered_among(sources: Sequence[CaseSource]) -> CaseSource | None:
    """The latest that lies as `contour` wrote it, or else the first: an edited copy may keep all the same marks."""
    ours = [source for source in sources if _is_as_delivered(source)]
    in_place = [source for source in ours if quality_file(source) and _file_name(source) == WRITTEN_AS]
    return in_place[-1] if in_place else next(iter(ours), None)


def _file_name(source: CaseSource) -> str:
    return (source.structure_set_file() or source.path).name


def _by_scan(folder: Path) -> dict[CaseSource, list[CaseSource]]:
    """For one case of each scan, all that scan's structure sets, oldest first. They may lie in several folders."""
    cohort = find_contours(folder)
    for problem in cohort.problems:
        log.warning("%s", problem)

    def scan_of(case: CaseSource) -> object:
        uid = case.series_uid or case.frame_of_reference
        return (case.patient_key, uid) if uid else case

    scans = group_by((case for case in cohort.cases if case.has_structures), scan_of).values()
    return {cases[0]: sorted((one for case in cases for one in _each_set(case)), key=_made) for cases in scans}


def _in_one_folder(folder: Path) -> Sets:
    sets = {}
    strangers = []
    for case, sources in _by_scan(folder).items():
        delivered = _delivered_among(sources)
        if delivered:
            sets[delivered] = [source for source in sources if source is not delivered]
        else:
            strangers.append(case.name)
    if not sets:
        raise InputError(
            f"{folder} holds no structure set as this program delivered it. Give the delivered contours and the "
            "approved ones as two folders, or a node's state folder."
        )
    _warn_of(strangers)
    return sets


def _in_two_folders(delivered: Path, approved: Path) -> Sets:
    sent, returned = _by_scan(delivered), _by_scan(approved)
    if not returned:
        raise InputError(f"{approved} holds no structure set or masks. Give the approved contours.")
    matches = matches_of(Contender("", delivered, ""), list(sent), approved, list(returned), {})
    _warn_of([case.name for case in returned if case not in matches])
    later = {match: returned[case] for case, match in matches.items()}
    return {_delivered_among(sources) or sources[-1]: later.get(case, []) for case, sources in sent.items()}


def _warn_of(strangers: Sequence[str]) -> None:
    if strangers:
        log.warning("Left out, as no delivered contours of their scans were found: %s.", name_some(strangers))


def _made(source: CaseSource) -> str:
    return source.scan.structure_sets[0].made if isinstance(source, DicomCase) else ""


def _time(source: CaseSource) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(_made(source)[:14].ljust(14, "0"), "%Y%m%d%H%M%S")
    return None


def _traits(sources: Sequence[CaseSource]) -> dict[str, float]:
    """From the CT, for contours whose ``quality.json`` does not have them."""
    with suppress(InputError):  # their edits can still be measured
        for source in sources:
            if source.has_ct:
                ct = source.ct()
                return scan_traits(ct, body_mask(ct))
    return {}


def _read_returned(source: CaseSource, delivered: CaseSource, delivery: Delivery, *, is_vouched_for: bool) -> InMemory:
    """Contours that the user gives as approved are taken to be, unless they themselves say otherwise."""
    Scans(Pair(source, {"": delivered}, {"": read_origins([delivered])[delivered]})).require_same_patient("")
    return InMemory(
        name=source.name,
        path=source.path,
        sex=source.sex,
        rois=source.structures(),
        scan=source.scan_grid(),
        status=source.approval() or ("APPROVED" if is_vouched_for else ""),
        faulty=source.unreadable(),
    )
