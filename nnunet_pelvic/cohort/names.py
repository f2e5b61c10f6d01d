"""Names for cases and mask files that are valid and distinct on every file system."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.cohort.tree import FolderNames

MAX_NAME_BYTES = 120
# Folders that sort patients, or one patient's files, and so say nothing about whose they are.
GROUP = re.compile(r"train(ing)?|test(ing)?|val(idation)?|exports?|data|dicom|patients|cases", re.IGNORECASE)
PART = re.compile(
    r"(p?ct|dicom|dcm|images?|img|scans?|series|se|study|st|rt|rs|rtss|rtstructs?|structures?)([\W_]?\d*)"
    r"|\D{0,3}\d+(\.\d+){4,}",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Found:
    """A case before it is named.

    Attributes:
        name: The name that it should have.
        longer: The name to fall back on if another case wants the same.
    """

    case: CaseSource
    name: str
    longer: str


def readable(name: str) -> str:
    """A file's name as text. One that is not UTF-8 comes from an old Windows system."""
    raw = name.encode(errors="surrogateescape" if os.name == "posix" else "replace")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def safe_name(name: str) -> str:
    """`name` itself if Windows, macOS and Linux all accept it and none hides it; otherwise the nearest that is."""
    from pathvalidate import sanitize_filename

    name = readable(name).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    name = re.sub(r"^\.", "_", re.sub(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?= *\.)", r"\1_", name.strip()))
    return sanitize_filename(name, "_") or "_"


def distinct_names(names: Sequence[str]) -> list[str]:
    """Safe names that differ even where case is ignored. One that is fine as it stands goes before the others."""

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    safe = [safe_name(name) for name in names]
    wanted = set(map(key, safe))
    taken: set[str] = set()
    result = safe.copy()
    for index in sorted(range(len(names)), key=lambda index: safe[index] != names[index]):
        count = 1
        while key(result[index]) in (taken if count == 1 else taken | wanted):
            count += 1
            result[index] = f"{safe[index]}-{count}"
        taken.add(key(result[index]))
    return result


def name_cases(found: list[Found]) -> list[CaseSource]:
    """The cases with their names, in the order of those."""
    wanted = Counter(item.name.casefold() for item in found)
    names = distinct_names([item.name if wanted[item.name.casefold()] == 1 else item.longer for item in found])
    for item, name in zip(found, names, strict=True):
        item.case.name = name
        item.case.patient_key = readable(item.case.patient_key).casefold()
    return sorted((item.case for item in found), key=lambda case: case.name)


def patient_folder(place: FolderNames, first: int, patient_id: str = "") -> int:
    """Which of ``place[first:]``, all of which hold this patient alone, is the patient's folder.

    Among several patients it is the highest. If the folder that the user gave holds no other patient, it may be the
    patient's own or a cohort of one: it is taken if it bears the patient's ID, or no folder below has a telling name.
    """
    telling = [level for level in range(max(first, 1), len(place)) if not GROUP.fullmatch(place[level])]
    if first:
        return next(iter(telling), first)
    if patient_id and re.search(rf"(?<![^\W_]){re.escape(patient_id)}(?![^\W_])", place[0], re.IGNORECASE):
        return 0
    return next((level for level in telling if not PART.fullmatch(place[level])), 0)
