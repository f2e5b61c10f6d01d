"""Damaged files: which scans they may be part of, so that none goes on without one unnoticed."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from nnunet_pelvic.cohort.tree import FolderNames
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.index import Header
from nnunet_pelvic.dicom.scan import Scan

NAMES_COMPARED = 8


def blame_damage(
    damaged: list[Header], others: list[Path], scans: list[Scan], area: Callable[[Header], FolderNames]
) -> list[str]:
    """Record each damaged file on the scans that would lack it, and describe those that no scan would.

    Args:
        damaged: DICOM files that cannot be used.
        others: Files that are not DICOM. One that is named like the slices beside it is taken for a wrecked slice.
        scans: The export's scans.
        area: The top folder that a file is under.
    """
    known: defaultdict[object, dict[Scan, None]] = defaultdict(dict)  # by UID, folder and area
    for scan in scans if damaged or others else ():
        keys = {key for header in scan.files for key in (header.file.parent, header.sop_uid, *header.series)}
        for key in {*keys, *scan.header.frames, *(scan.series.listed if scan.series else ()), area(scan.header)} - {""}:
            known[key][scan] = None
    for file in others:
        for scan in known[file.parent]:
            if scan.series and _pattern(file) in {_pattern(h.file) for h in scan.series.headers[:NAMES_COMPARED]}:
                _blame(Header(file, "CT", "it is named like the slices beside it, but is not DICOM"), scan)
    unclaimed = defaultdict(list)
    for header in damaged:
        named = [scan for uid in (*header.series, header.sop_uid) for scan in known[uid]]
        near = list(known[header.file.parent])
        if header.kind in ("RTSTRUCT", "RTDOSE"):
            named = named or [scan for frame in header.frames for scan in known[frame]]
            near = near or (scans if len(scans) == 1 else list(known[area(header)]))
        named = [scan for scan in named if area(scan.header) == area(header)] or named
        suspects = dict.fromkeys(named or [scan for scan in near if _may_belong(header, scan)])
        if not sum(_blame(header, scan) for scan in suspects):
            unclaimed[header.file.parent].append(header)
    return [
        str(first.error()) + (f" So are {len(rest)} more files beside it." if rest else "")
        for first, *rest in unclaimed.values()
    ]


@lru_cache(maxsize=2**14)
def _pattern(file: Path) -> str:
    """A file name without its numbers, hexadecimal ones included."""
    name = re.sub(r"(?<![^\W_])(?=[0-9a-f]*\d)[0-9a-f]{4,}(?![^\W_])", "0", file.name.lower())
    return re.sub(r"[-.]*\d[-.\d]*", "#", name)


def _may_belong(damaged: Header, scan: Scan) -> bool:
    """Whether nothing that is left of a file's header, which may itself be cut short or garbled, speaks against it."""
    uids = (*damaged.series, *damaged.frames)
    well_formed = all(re.fullmatch(r"[\d.]+", uid) for uid in uids)
    numbered_apart = damaged.series_number.isdecimal() and damaged.series_number != scan.header.series_number
    if damaged.kind == "CT" and damaged.series and well_formed and (damaged.frames or numbered_apart):
        return not scan.header.series  # the series UID is whole, since a later element was read
    if not damaged.study:  # likewise for the patient's ID
        return True
    return scan.header.patient_id == damaged.patient_id or scan.header.study.startswith(damaged.study)


def _would_lack(series: CtSeries, damaged: Header) -> bool:
    if damaged.kind not in ("CT", "") or (damaged.capture and not series.headers[0].capture):
        return False
    present = {header.sop_uid for header in series.headers} - {""}
    if damaged.sop_uid in present:
        return False  # there is a sound copy
    return damaged.sop_uid in series.listed or len(series.listed) != len(series.images)


def _blame(damaged: Header, scan: Scan) -> bool:
    """Record a damaged file on the part of a scan that would lack it; False if there is no such part."""
    if scan.series and _would_lack(scan.series, damaged):
        scan.series.damaged += (damaged,)
        return True
    if damaged.kind == "RTSTRUCT" or (not damaged.kind and not scan.structure_sets):
        scan.structure_sets.append(damaged)
    elif damaged.kind == "RTDOSE":
        scan.doses.append(damaged)
    else:
        return False
    return True
