"""An audit of a cohort, before any training."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.checks import implant, lone_sides, not_hounsfield, skipped_slices, swapped_pairs
from nnunet_pelvic.dataset_conversion.draft import draft_protocol
from nnunet_pelvic.dataset_conversion.splits import group_patients
from nnunet_pelvic.dataset_conversion.staging import compact, digest
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.files import new_folder
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.matching import protocol_masks, suggest
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.tables import write_table
from nnunet_pelvic.work import each

Kind = Literal["left out", "unmatched", "doubtful", "missing", "swapped", "skipped", "outlier", "duplicate", "metal"]

OUTLIER_SCORE = 3.5  # robust standard deviations of log volume
MIN_SPREAD = 0.15  # of log volume, so that nothing within a factor 1.7 of the median is an outlier
MIN_FOR_OUTLIERS = 4  # patients


@dataclass(frozen=True)
class Finding:
    """Something that needs attention. `case` is empty if it concerns the whole cohort."""

    kind: Kind
    case: str
    message: str


@dataclass(frozen=True)
class Inspection:
    """Attributes:
    protocol: The one given, or else the draft.
    volumes: For each case, the volume in cc of each structure that is known in it.
    draft: A protocol drafted from the cohort's names, as TOML; empty if no name can serve.
    """

    protocol: Protocol
    volumes: dict[str, dict[str, float]]
    findings: tuple[Finding, ...]
    draft: str

    def save(self, folder: Path, *, overwrite: bool = False) -> None:
        """Write ``volumes.csv``, ``findings.csv`` and ``draft.toml``. They name patients as the export does."""
        headings = {name: f"{name} (cc)" for name in self.protocol.names}
        rows = ({"case": case} | {headings[n]: cc for n, cc in own.items()} for case, own in self.volumes.items())
        with new_folder(folder, overwrite=overwrite) as partial:
            write_table(partial / "volumes.csv", rows, ["case", *headings.values()])
            write_table(partial / "findings.csv", map(asdict, self.findings), [f.name for f in fields(Finding)])
            (partial / "draft.toml").write_text(self.draft, encoding="utf-8")


@dataclass(frozen=True)
class _Patient:
    volumes: dict[str, float]
    names: set[str]
    unmatched: set[str]
    findings: list[Finding]
    scan: str


def inspect(
    export: str | Path,
    protocol: str | Path | Protocol | None = None,
    *,
    series: str | None = None,
    structure_set: str | None = None,
) -> Inspection:
    """Audit every patient of an export against a protocol or, without one, against a draft from its own names.

    `series` and `structure_set` choose where a patient has several, as in `find_cases`.
    """
    given = None if protocol is None else load_protocol(protocol)
    cohort = find_cases(export, series=series, structure_set=structure_set)
    findings = [Finding("left out", "", problem) for problem in cohort.problems]

    def failure(cause: str) -> InputError:
        reasons = (f"{f.case}: {f.message}" if f.case else f.message for f in findings[:3])
        return InputError(" ".join([f"{export} {cause}.", *reasons]))

    draft, unusable = None, "holds no contoured patient that can be used"
    if given is None:
        listed = list(each(_roi_names, cohort.cases, "Reading names"))
        if (draft := _draft([names for _, names in listed if isinstance(names, set)])) is None:
            findings += [Finding("left out", s.name, str(e)) for s, e in listed if isinstance(e, InputError)]
            nothing = "holds no contoured structure besides a body outline. Export the structure sets too"
            raise failure(unusable if findings else nothing)
        given = draft[0]
    patients: dict[str, _Patient] = {}
    for source, outcome in each(lambda source: _inspect_patient(source, given), cohort.cases, "Inspecting"):
        if isinstance(outcome, InputError):
            findings.append(Finding("left out", source.name, str(outcome)))
        else:
            patients[source.name] = outcome
            findings += outcome.findings
    if not patients:
        raise failure(unusable)
    draft = draft or _draft([patient.names for patient in patients.values()])
    volumes = {case: patient.volumes for case, patient in patients.items()}
    findings += _unmatched(patients, given)
    findings += _missing(volumes, given)
    findings += _outliers(volumes, given)
    findings += _duplicates(patients, cohort.cases)
    findings.sort(key=lambda finding: get_args(Kind).index(finding.kind))
    return Inspection(given, volumes, tuple(findings), draft[1] if draft else "")


def _roi_names(source: CaseSource) -> set[str]:
    return {structure.name for structure in source.structures() if not structure.shape.empty}


def _draft(names: list[set[str]]) -> tuple[Protocol, str] | None:
    return draft_protocol(Counter(name for own in names for name in own), len(names))


def _inspect_patient(source: CaseSource, protocol: Protocol) -> _Patient:
    structures, ct = source.structures(), compact(source.ct())
    found = protocol_masks(structures, protocol, ct.grid, outline=False)
    sides = swapped_pairs(found.masks, protocol) + lone_sides(found.masks, protocol, ct)
    findings = [Finding("doubtful", source.name, note) for note in (*found.notes, *not_hounsfield(ct))]
    findings += [Finding("swapped", source.name, message) for message in sides]
    for name, mask in found.masks.items():
        if name in found.chosen and (skipped := skipped_slices(mask)):
            places = name_some([f"{z:.1f}" for z in skipped])
            findings.append(Finding("skipped", source.name, f"{name} skips {len(skipped)} slice(s): z = {places} mm."))
    if metal := implant(ct):
        findings.append(Finding("metal", source.name, f"It has {metal}; `convert --exclude-metal` leaves it out."))
    names = {structure.name for structure in structures if not structure.shape.empty}
    volumes = {name: mask.volume_cc for name, mask in found.masks.items()}
    return _Patient(volumes, names, set(found.unmatched), findings, digest(ct.array))


def _unmatched(patients: dict[str, _Patient], protocol: Protocol) -> Iterator[Finding]:
    cases = defaultdict(list)
    for case, patient in patients.items():
        for roi in patient.unmatched:
            cases[roi].append(case)
    for roi in sorted(cases, key=lambda roi: (-len(cases[roi]), roi)):
        message = f"{roi!r} matches nothing, in {len(cases[roi])} of {len(patients)} ({name_some(cases[roi], 3)})."
        if similar := suggest(roi, protocol):
            message += f" It resembles {' or '.join(similar)}; add it as an alias only if it means the same."
        yield Finding("unmatched", "", message)


def _missing(volumes: dict[str, dict[str, float]], protocol: Protocol) -> Iterator[Finding]:
    for name in protocol.names:
        cases = [case for case, own in volumes.items() if name not in own]
        if len(cases) == len(volumes):
            yield Finding("missing", "", f"{name} is contoured in no patient, so no model can learn it.")
        elif cases:
            yield Finding("missing", "", f"{name} is missing in {len(cases)} of {len(volumes)} ({name_some(cases)}).")


def _outliers(volumes: dict[str, dict[str, float]], protocol: Protocol) -> Iterator[Finding]:
    for name in protocol.names:
        known = {case: own[name] for case, own in volumes.items() if name in own}
        if len(known) < MIN_FOR_OUTLIERS:
            continue
        logs = np.log(list(known.values()))
        middle = np.median(logs)
        distances = np.abs(logs - middle)
        spread = max(1.4826 * np.median(distances), MIN_SPREAD)
        for (case, volume), distance in zip(known.items(), distances, strict=True):
            if distance > OUTLIER_SCORE * spread:
                yield Finding("outlier", case, f"{name} is {volume:.1f} cc; the median is {np.exp(middle):.1f} cc.")


def _duplicates(patients: dict[str, _Patient], sources: Sequence[CaseSource]) -> Iterator[Finding]:
    owners = {source.name: source.patient_key for source in sources}
    marks = {case: [("patient", owners[case]), ("scan", patient.scan)] for case, patient in patients.items()}
    for first, *others in group_patients(marks):
        for other in others:
            same = "CT" if patients[first].scan == patients[other].scan else "patient"
            yield Finding("duplicate", other, f"It is the same {same} as {first}; `convert` keeps them in one fold.")
