"""One scan with the structure sets and doses that may belong to it, and the rules that choose among them."""

import filecmp
import logging
from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.dicom.ct import WIDE_GAP, CtSeries
from nnunet_pelvic.dicom.elements import damage
from nnunet_pelvic.dicom.index import Header
from nnunet_pelvic.dicom.structure_set import approval_status, read_structures
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.contours import Contours, locate
from nnunet_pelvic.geometry.grid import Grid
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


def refers_to(structure_set: Header, series: CtSeries) -> bool:
    """Whether a structure set names this series, or any of its slices."""
    return series.uid in structure_set.series or any(h.sop_uid in structure_set.references for h in series.headers)


def lies_on_slices(structures: tuple[Structure, ...], grid: Grid) -> bool:
    """Whether the contours within the scan lie on its slices, and not just on every second or third."""
    slices: set[int] = set()
    for structure in structures:
        if isinstance(structure.shape, Contours):
            nearest, on_slice, within = locate(structure.shape.planes(grid)[0], grid)
            if not on_slice[within].all():
                return False
            slices.update(nearest[within].tolist())
    return len(slices) in (1, 2) or 1 in np.diff(sorted(slices))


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

    @cached_property
    def structure_set(self) -> Header | None:
        """The one in use: the user's choice, else by `_precedence`. None if the scan has none."""
        candidates = _without_copies(self.structure_sets)
        if candidates and (wanted := self.choice.structure_set):
            if not (named := [header for header in candidates if answers_to(header, wanted)]):
                raise InputError(
                    f"No structure set in {candidates[0].file.parent} answers to {wanted!r}. "
                    f"Choose from {name_some(map(describe, candidates))}."
                )
            candidates = named
        for header in candidates:
            if header.damage:
                raise damage(header.file, header.damage)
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
        log.warning("Using %s, as it is %s, and not %s. Choose with --structure-set.", best.file, reason, others)
        return best

    def _precedence(self, header: Header) -> dict[str, object]:
        approval = approval_status(header.file)
        return {
            "not rejected": approval != "REJECTED",
            "approved": approval == "APPROVED",
            "not this program's own output": "nnunet-pelvic" not in header.maker,
            "the one that refers to this CT": self.series is not None and refers_to(header, self.series),
            "the one that a plan uses": any(header.sop_uid in plan.references for plan in self.plans.values()),
            "the newest": header.made,
        }

    def structures(self) -> tuple[Structure, ...]:
        """The structures of `structure_set`, checked against the CT; none if the export has no structure set."""
        if (header := self.structure_set) is None:
            if self.foreign:
                framed = self.frame_of_reference in self.foreign[0].frames
                differs = "patient or series" if framed else "frame of reference and series"
                raise self._another_scan(self.foreign[0], f"it names another {differs}")
            return ()
        structures = read_structures(header.file, frame_of_reference=self.frame_of_reference)
        if self.series:
            self._check(header, structures, self.series)
        return structures

    def _another_scan(self, header: Header, evidence: str) -> InputError:
        return InputError(
            f"The structure set {header.file} belongs to another scan than the CT in {self.header.file.parent}: "
            f"{evidence}. Export it together with the CT that it was drawn on."
        )

    def _check(self, header: Header, structures: tuple[Structure, ...], series: CtSeries) -> None:
        grid = series.grid
        gaps = np.diff(grid.planes)
        beyond, between, inside = [], [], False
        for structure in structures:
            if not isinstance(structure.shape, Contours) or structure.shape.empty:
                continue
            try:
                planes = structure.shape.planes(grid)[0]
            except InputError as error:
                raise InputError(f"{header.file}, ROI {structure.name!r}: {error}") from error
            _, on_slice, within = locate(planes, grid)
            inside |= bool(within.any())
            if not within.all():
                beyond.append(structure.name)
            if (astray := planes[within & ~on_slice]).size:
                between.append(structure.name)
                if gaps[np.searchsorted(grid.planes[1:-1], astray)].max() > WIDE_GAP * gaps.min():
                    raise InputError(
                        f"The CT in {series.files[0].parent} has missing slices: {structure.name!r} of "
                        f"{header.file.name} has contours in a gap between them. Export the whole series again."
                    )
        if beyond and not inside:
            raise self._another_scan(header, "none of its contours lies within this CT")
        if inside:
            self._check_identity(header, series, fits=lies_on_slices(structures, grid), between=bool(between))
        if beyond:
            log.warning("%s: cut off at the end of the CT: %s.", header.file, name_some(beyond))
        if between:
            log.warning(
                "%s: drawn between slices, which take the nearest contour: %s.", header.file, name_some(between)
            )

    def _check_identity(self, header: Header, series: CtSeries, *, fits: bool, between: bool) -> None:
        """Where the UIDs leave doubt, the contours have to lie on the slices."""
        same_frame = not series.frame_of_reference or not header.frames or series.frame_of_reference in header.frames
        if not (refers_to(header, series) and same_frame):
            differs = "series" if same_frame else "frame of reference"
            if not fits:
                raise self._another_scan(header, f"it names another {differs}, and was not drawn on these slices")
            log.warning("%s does not name the CT's %s. It is used, as all else fits.", header.file, differs)
        elif not fits and not between:
            if header.references and header.references.isdisjoint(series.sop_uids):
                raise self._another_scan(header, "it was drawn on other slices, which lie further apart")
            log.warning("%s: no two neighbouring slices have contours; those between stay empty.", header.file)

    def dose(self) -> Volume | None:
        """The dose of the user's plan, else of the only plan, else of the only approved one."""
        from nnunet_pelvic.dicom.dose import read_dose

        if self.foreign_doses and not self.doses:
            raise InputError(
                f"{self.foreign_doses[0].file} belongs to another scan: its frame of reference is not this one's. "
                "Export the dose that was calculated on this CT."
            )
        by_plan = defaultdict(list)
        for dose in self.doses:
            by_plan[dose.references].append(dose)
        groups = [[*doses, *(self.plans[uid] for uid in key if uid in self.plans)] for key, doses in by_plan.items()]
        if groups and (wanted := self.choice.plan):
            named = [[h for h in group if answers_to(h, wanted)] for group in groups]
            if not any(named):
                choices = name_some(describe(group[-1]) for group in groups)
                raise InputError(
                    f"No plan in {self.doses[0].file.parent} answers to {wanted!r}. Choose from {choices}."
                )
            groups = [
                [h for h in group if h in hits or h.kind == "RTPLAN" or hits[-1].kind == "RTPLAN"]
                for group, hits in zip(groups, named, strict=True)
                if hits
            ]
        for header in (header for group in groups for header in group if header.damage):
            raise damage(header.file, header.damage)
        if len(groups) > 1:
            groups = [self._only_approved(groups)]
        files = _without_copies([header for group in groups for header in group])
        if twins := [h.file for h in files if h.sop_uid and sum(h.sop_uid == other.sop_uid for other in files) > 1]:
            raise InputError(
                f"{name_some(twins)} differ but share a UID. Choose one with --plan, or remove the others."
            )
        return read_dose([h.file for h in files], frame_of_reference=self.frame_of_reference) if files else None

    def _only_approved(self, groups: list[list[Header]]) -> list[Header]:
        approved = [group for group in groups if any(header.approved for header in group)]
        if len(approved) != 1:
            raise InputError(
                f"{self.doses[0].file.parent} holds the doses of several plans for one CT: "
                f"{name_some(describe(group[-1]) for group in groups)}. Choose one with --plan, or remove the others."
            )
        log.warning("Using the dose of %s, the only approved plan. Choose with --plan.", approved[0][-1].file)
        return approved[0]


def _without_copies(headers: list[Header]) -> list[Header]:
    """Without files that repeat an earlier one, and without damaged copies of a sound one."""
    kept: list[Header] = []
    for header in sorted(headers, key=lambda header: bool(header.damage)):
        twins = [other for other in kept if other.sop_uid == header.sop_uid]
        if not any((header.damage and header.sop_uid) or filecmp.cmp(t.file, header.file, False) for t in twins):
            kept.append(header)
    return kept
