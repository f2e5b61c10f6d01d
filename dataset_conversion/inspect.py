"""An audit of a cohort, before any training."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal, get_args

from nnunet_pelvic.cohort.cohort_table import Statement
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.audit import Audit, Verdict, examine, judge, mixed_definitions, statements
from nnunet_pelvic.dataset_conversion.checks import implant
from nnunet_pelvic.dataset_conversion.draft import draft_protocol, is_untouched_draft
from nnunet_pelvic.dataset_conversion.outliers import outliers
from nnunet_pelvic.dataset_conversion.splits import group_patients
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.files import Contents, beside, has_columns, output_folder
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.matching import suggest, with_unions
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.tables import write_table
from nnunet_pelvic.work import each

Kind = Literal[
    "left out", "rejected", "unreviewed", "units", "swapped", "bag", "outlier", "skipped",
    "collapse", "unusual", "unmatched", "doubtful", "missing", "duplicate", "metal",
]  # fmt: skip

_FINDINGS = has_columns("kind", "case", "message")
SAVED: Contents = {
    "findings.csv": _FINDINGS,
    "volumes.csv": beside("findings.csv", _FINDINGS, "case,", " (cc)"),
    "draft.toml": is_untouched_draft,
}


@dataclass(frozen=True)
class Finding:
    """Something that needs attention. `case` is empty if it concerns the whole cohort."""

    kind: Kind
    case: str
    message: str


@dataclass(frozen=True, repr=False)
class Inspection:
    """Attributes:
    protocol: The one given, or else the draft.
    volumes: For each case, the volume in cc of each structure that is known in it.
    draft: A protocol drafted from the cohort's names, as TOML; empty if no name can serve.
    absent: For each case, the structures that its scan does not hold.
    """

    protocol: Protocol
    volumes: dict[str, dict[str, float]]
    findings: tuple[Finding, ...]
    draft: str
    absent: dict[str, tuple[str, ...]]

    def __repr__(self) -> str:
        return f"Inspection({len(self.volumes)} cases, {len(self.findings)} findings, protocol {self.protocol.name!r})"

    def save(self, folder: Path | str, *, overwrite: bool = False) -> None:
        """Write ``volumes.csv``, ``findings.csv`` and ``draft.toml``. They name patients as the export does."""
        headings = {name: f"{name} (cc)" for name in self.protocol.names}
        rows = ({"case": case} | {headings[n]: cc for n, cc in own.items()} for case, own in self.volumes.items())
        with output_folder(folder, SAVED, inputs=(), overwrite=overwrite) as partial:
            write_table(partial / "volumes.csv", rows, ["case", *headings.values()])
            write_table(partial / "findings.csv", map(asdict, self.findings), [f.name for f in fields(Finding)])
            (partial / "draft.toml").write_text(self.draft, encoding="utf-8")


@dataclass(frozen=True)
class _Examined:
    audit: Audit
    volumes: dict[str, float]
    metal: str | None


def inspect(
    export: str | Path,
    protocol: str | Path | Protocol | None = None,
    *,
    cohort: str | Path | None = None,
    keep: Collection[str] = (),
    series: str | None = None,
    structure_set: str | None = None,
) -> Inspection:
    """Audit every patient of an export against a protocol or, without one, against a draft from its own names.

    The other arguments are those of `convert`, which leaves out of the loss what is doubted here.
    """
    given = None if protocol is None else load_protocol(protocol)
    found = find_cases(export, series=series, structure_set=structure_set)
    findings = [Finding("left out", "", problem) for problem in found.problems]

    def failure(cause: str) -> InputError:
        reasons = (f"{f.case}: {f.message}" if f.case else f.message for f in findings[:3])
        return InputError(" ".join([f"{export} {cause}.", *reasons]))

    draft, unusable = None, "holds no contoured patient that can be used"
    if given is None:
        listed = list(each(_roi_names, found.cases, "Reading names", in_python=True))
        draft = _draft([names for _, names in listed if isinstance(names, set)])
        if draft is None:
            findings += [Finding("left out", s.name, str(e)) for s, e in listed if isinstance(e, InputError)]
            nothing = "holds no contoured structure besides a body outline. Export the structure sets too"
            raise failure(unusable if findings else nothing)
        given = draft[0]
    stated = statements(found.cases, given, cohort, keep)
    cases: dict[CaseSource, _Examined] = {}
    for source, outcome in each(
        lambda source: _examine(source, given, stated[source]), found.cases, "Inspecting", in_python=True
    ):
        if isinstance(outcome, InputError):
            findings.append(Finding("left out", source.name, str(outcome)))
        else:
            cases[source] = outcome
    if not cases:
        raise failure(unusable)
    audits = {source: case.audit for source, case in cases.items()}
    verdicts = judge(audits, given, stated)
    for source, case in cases.items():
        findings += _of_case(source.name, case, verdicts[source])
    findings += _unusual(verdicts, given)
    findings += [Finding("doubtful", "", text) for text in mixed_definitions(verdicts.values(), given)]
    findings += _unmatched(audits, given)
    findings += _missing(cases, given)
    findings += _duplicates(audits)
    findings.sort(key=lambda finding: get_args(Kind).index(finding.kind))
    draft = draft or _draft([set(audit.rois) for audit in audits.values()])
    volumes = {source.name: case.volumes for source, case in cases.items()}
    absent = {source.name: audit.absent for source, audit in audits.items()}
    return Inspection(given, volumes, tuple(findings), draft[1] if draft else "", absent)


def _roi_names(source: CaseSource) -> set[str]:
    return {structure.name for structure in source.structures() if not structure.shape.empty}


def _draft(names: list[set[str]]) -> tuple[Protocol, str] | None:
    return draft_protocol(Counter(name for own in names for name in own), len(names))


def _examine(source: CaseSource, protocol: Protocol, stated: Statement) -> _Examined:
    audit, ct, masks = examine(source, protocol, stated)
    volumes = {name: mask.volume_cc for name, mask in with_unions(masks, protocol, audit.absent).items()}
    return _Examined(audit, volumes, implant(ct))


def _of_case(name: str, case: _Examined, verdict: Verdict) -> Iterator[Finding]:
    yield from (Finding(doubt.reason, name, doubt.message) for doubt in verdict.doubts)
    yield from (Finding("collapse", name, message) for message in case.audit.collapses)
    yield from (Finding("doubtful", name, note) for note in case.audit.notes)
    if case.metal:
        yield Finding("metal", name, f"It has {case.metal}; `convert --exclude-metal` leaves it out.")


def _unusual(verdicts: Mapping[CaseSource, Verdict], protocol: Protocol) -> Iterator[Finding]:
    for spec in protocol.learnt:
        sizes = {s.name: v.audit.sizes[spec.name] for s, v in verdicts.items() if spec.name in v.contours}
        for case, message in outliers(sizes, spec).items():
            yield Finding("unusual", case, message)


def _unmatched(audits: Mapping[CaseSource, Audit], protocol: Protocol) -> Iterator[Finding]:
    cases = defaultdict(list)
    for source, audit in audits.items():
        for roi in set(audit.unmatched):
            cases[roi].append(source.name)
    for roi in sorted(cases, key=lambda roi: (-len(cases[roi]), roi)):
        message = f"{roi!r} matches nothing, in {len(cases[roi])} of {len(audits)} ({name_some(cases[roi], 3)})."
        similar = suggest(roi, protocol)
        if similar:
            message += f" It resembles {' or '.join(similar)}; add it as an alias only if it means the same."
        yield Finding("unmatched", "", message)


def _missing(cases: Mapping[CaseSource, _Examined], protocol: Protocol) -> Iterator[Finding]:
    for name in protocol.names:
        without = [source for source, case in cases.items() if name not in case.volumes]
        unknown = [source.name for source in without if name not in cases[source].audit.absent]
        if len(without) == len(cases):
            yield Finding("missing", "", f"{name} is contoured in no patient, so no model can learn it.")
        elif unknown:
            yield Finding("missing", "", f"{name} is missing in {len(unknown)} of {len(cases)} ({name_some(unknown)}).")


def _duplicates(audits: Mapping[CaseSource, Audit]) -> Iterator[Finding]:
    scans = {source.name: audit.scan for source, audit in audits.items()}
    marks = {source.name: [("patient", source.patient_key), ("scan", scans[source.name])] for source in audits}
    for first, *others in group_patients(marks):
        for other in others:
            same = "CT" if scans[first] == scans[other] else "patient"
            yield Finding("duplicate", other, f"It is the same {same} as {first}; `convert` keeps them in one fold.")
