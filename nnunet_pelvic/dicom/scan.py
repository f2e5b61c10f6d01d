"""One scan with the structure sets and doses that may belong to it, and the rules that choose among them."""

import filecmp
import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from nnunet_pelvic.case import Structure
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.index import Header
from nnunet_pelvic.dicom.placement import another_scan, on_one_stack, on_scan, refers_to
from nnunet_pelvic.dicom.structure_set import StructureSet, read_structure_set
from nnunet_pelvic.errors import InputError, name_some, spoken
from nnunet_pelvic.geometry.volume import Volume

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """What the user asks for where there are several. Case is ignored, and ``*`` and ``?`` are wildcards.

    Attributes:
        series: A CT's series description, number or UID.
        structure_set: A structure set's file name, label or UID.
        plan: A plan's label, file name or UID, or the name of its dose file.
    """

    series: str | None = None
    structure_set: str | None = None
    plan: str | None = None


def answers_to(header: Header, wanted: str) -> bool:
    names = (header.series_number, *header.series) if header.kind == "CT" else (header.file.name, header.sop_uid)
    wanted = wanted.casefold()
    return any(name == wanted or fnmatchcase(name, wanted) for name in map(str.casefold, (header.label, *names)))


def describe(header: Header) -> str:
    name = f"series {header.series_number or '?'}" if header.kind == "CT" else header.file.name
    return f"{name} ({header.label!r})" if header.label else name


@dataclass(eq=False)
class Scan:
    """A CT series, or what is left of one in an export without images.

    Attributes:
        structure_sets: Those drawn on it, and damaged files that may have been.
        foreign: Structure sets beside it that were drawn on another scan.
        doses: Those in its frame of reference, and damaged files that may have been.
        foreign_doses: Doses beside it in another frame.
        plans: The export's plans by UID.
    """

    series: CtSeries | None
    structure_sets: list[Header] = field(default_factory=list)
    foreign: list[Header] = field(default_factory=list)
    doses: list[Header] = field(default_factory=list)
    foreign_doses: list[Header] = field(default_factory=list)
    plans: dict[str, Header] = field(default_factory=dict)
    choice: Choice = Choice()
    _approval: str | None = field(default=None, init=False)  # these two are kept from reading the structures
    _unreadable: dict[str, str] | None = field(default=None, init=False)

    @property
    def header(self) -> Header:
        """A file that stands for the scan."""
        return self.series.headers[0] if self.series else self.structure_sets[0]

    @property
    def files(self) -> list[Header]:
        """Its slices and structure sets."""
        return [*(self.series.headers if self.series else ()), *self.structure_sets]

    @property
    def frame_of_reference(self) -> str | None:
        return self.header.frames[0] if len(self.header.frames) == 1 else None

    @property
    def frames(self) -> list[str]:
        """Its frame of reference, and those that its structure sets give the same slices after an anonymiser."""
        return list(dict.fromkeys(h.frames[0] for h in (self.header, *self.structure_sets) if len(h.frames) == 1))

    @cached_property
    def structure_set(self) -> Header | None:
        """The one in use: the user's choice, else by `_precedence`. None if the scan has none."""
        candidates = _without_copies(self.structure_sets)
        wanted = self.choice.structure_set
        if candidates and wanted:
            named = [header for header in candidates if answers_to(header, wanted)]
            if not named:
                raise InputError(
                    f"No structure set in {candidates[0].file.parent} answers to {wanted!r}. "
                    f"Choose from {name_some(map(describe, candidates))}."
                )
            candidates = named
        for header in candidates:
            if header.damage:
                raise header.error()
        if len(candidates) < 2:
            return next(iter(candidates), None)
        ranks = {header: self._precedence(header) for header in candidates}
        best, second, *rest = sorted(candidates, key=lambda header: tuple(ranks[header].values()), reverse=True)
        reason = next((reason for reason, value in ranks[best].items() if value != ranks[second][reason]), None)
        if not reason:
            raise InputError(
                f"{best.file.parent} holds several structure sets for one CT that differ in neither approval nor "
                f"date: {name_some(map(describe, candidates))}. Choose one with --structure-set, or remove the others."
            )
        others = name_some(map(describe, [second, *rest]))
        log.warning(
            spoken("Using %s, as it is %s, and not %s. Choose with --structure-set."), best.file, reason, others
        )
        return best

    def _precedence(self, header: Header) -> dict[str, object]:
        found = self.read(header)
        return {
            "not rejected": found.approval != "REJECTED",
            "the one with organs": found.has_organs,
            "the one with volumes": found.has_volumes,
            "approved": found.approval == "APPROVED",
            "not this program's own output": not any(structure.ours for structure in found.structures),
            "the one that refers to this CT": self.series is not None and refers_to(header, self.series),
            "the one that a plan uses": any(header.sop_uid in plan.references for plan in self.plans.values()),
            "the newest": header.made,
        }

    def read(self, header: Header) -> StructureSet:
        """One of its structure sets, unchecked. Of ROIs in several frames, those of the CT are read, or of the dose."""
        frames = (frame for file in (self.header, *self.doses) if file.kind != "RTSTRUCT" for frame in file.frames)
        return read_structure_set(header.file, *frames)

    def structures(self) -> tuple[Structure, ...]:
        """The structures of `structure_set`, checked against the CT; none if the export has no structure set."""
        header = self.structure_set
        if header is None and self.foreign:
            framed = self.frame_of_reference in self.foreign[0].frames
            differs = "patient or series" if framed else "frame of reference and series"
            raise another_scan(self.foreign[0], self.header, f"it names another {differs}")
        if header is None:
            return ()
        found = self.read(header)
        self._approval = found.approval
        found = on_scan(found, header, self.series) if self.series else on_one_stack(found)
        found.announce()
        self._unreadable = found.unreadable
        return found.structures

    def approval(self) -> str:
        if self._approval is None and self.structure_set:
            self._approval = self.read(self.structure_set).approval
        return self._approval or ""

    def unreadable(self) -> dict[str, str]:
        """The ROIs that `structures` leaves out, with the cause."""
        if self._unreadable is None:
            self.structures()
        return dict(self._unreadable or {})

    def dose(self) -> Volume | None:
        """The dose of the user's plan, else of the only plan, else of the only approved one."""
        from nnunet_pelvic.dicom.dose import read_dose

        files = self.dose_files
        stated = [frame for frame in self.frames if any(frame in header.frames for header in files)]
        frame = next(iter(stated or self.frames), None)
        return read_dose([header.file for header in files], frame_of_reference=frame) if files else None

    def dose_assumption(self) -> str:
        from nnunet_pelvic.dicom.dose import assumption

        may_be_a_part = any(header.groups for header in self.doses)
        return assumption([header.file for header in self.dose_files]) if may_be_a_part else ""

    @cached_property
    def dose_files(self) -> list[Header]:
        """The doses that `dose` chooses from, with their plan."""
        if self.foreign_doses and not self.doses:
            raise InputError(
                f"{self.foreign_doses[0].file} belongs to another scan: its frame of reference is not this one's. "
                "Export the dose that was calculated on this CT."
            )
        by_plan = defaultdict(list)
        for dose in self.doses:
            by_plan[dose.references].append(dose)
        groups = [[*doses, *(self.plans[uid] for uid in key if uid in self.plans)] for key, doses in by_plan.items()]
        if groups and self.choice.plan:
            groups = self._named(groups, self.choice.plan)
        for header in (header for group in groups for header in group if header.damage):
            raise header.error()
        if len(groups) > 1:
            groups = [self._only_approved(groups)]
        files = _without_copies([header for group in groups for header in group])
        uids = Counter(header.sop_uid for header in files)
        twins = [header.file for header in files if header.sop_uid and uids[header.sop_uid] > 1]
        if twins:
            raise InputError(
                f"{name_some(twins)} differ but share a UID. Choose one with --plan, or remove the others."
            )
        return files

    def _named(self, groups: list[list[Header]], wanted: str) -> list[list[Header]]:
        """All of a plan that answers to the name; or the doses that do, with their plan."""
        named = []
        for group in groups:
            plans = [header for header in group if header.kind == "RTPLAN"]
            hits = [header for header in group if answers_to(header, wanted)]
            if any(header in plans for header in hits):
                named.append(group)
            elif hits:
                named.append(hits + plans)
        if not named:
            choices = name_some(describe(group[-1]) for group in groups)
            raise InputError(f"No plan in {self.doses[0].file.parent} answers to {wanted!r}. Choose from {choices}.")
        return named

    def _only_approved(self, groups: list[list[Header]]) -> list[Header]:
        approved = [group for group in groups if any(header.approved for header in group)]
        if len(approved) != 1:
            raise InputError(
                f"{self.doses[0].file.parent} holds the doses of several plans for one CT: "
                f"{name_some(describe(group[-1]) for group in groups)}. Choose one with --plan, or remove the others."
            )
        log.warning(spoken("Using the dose of %s, the only approved plan. Choose with --plan."), approved[0][-1].file)
        return approved[0]


def _without_copies(headers: list[Header]) -> list[Header]:
    """Without files that repeat an earlier one, and without damaged copies of a sound one."""
    kept: list[Header] = []
    for header in sorted(headers, key=lambda header: bool(header.damage)):
        twins = [other for other in kept if other.sop_uid == header.sop_uid]
        if not any((header.damage and header.sop_uid) or filecmp.cmp(t.file, header.file, False) for t in twins):
            kept.append(header)
    return kept
