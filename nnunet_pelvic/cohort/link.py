"""Linking an export's DICOM files into scans, by their headers. Folders only settle what headers leave open."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path
from typing import TypeVar

from nnunet_pelvic.cohort.damage import blame_damage
from nnunet_pelvic.cohort.tree import Place, Tree
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.index import OTHER_SCANS, Header
from nnunet_pelvic.dicom.scan import Choice, Scan, answers_to, describe, lies_on_slices, refers_to
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.errors import InputError

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def group_by(things: Iterable[T], key: Callable[[T], K]) -> defaultdict[K, list[T]]:
    groups = defaultdict(list)
    for thing in things:
        groups[key(thing)].append(thing)
    return groups


def common_place(places: Iterable[Place]) -> Place:
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*set(places), strict=False))
    return tuple(names[0] for names in levels)


class Linker:
    """Links on construction.

    Attributes:
        scans: The result, with the best claim to a folder's name first.
        problems: What was left out, and why.
    """

    def __init__(self, headers: list[Header], others: list[Path], tree: Tree, choice: Choice) -> None:
        """`others` are the files that are not DICOM."""
        self.tree, self.choice = tree, choice
        self.problems: list[str] = []
        self._depth = len(common_place(map(self.place, headers))) + 1
        self._sound = group_by((h for h in headers if not h.damage), lambda header: header.kind)
        self._plans = {plan.sop_uid: plan for plan in self._sound["RTPLAN"]}
        self.scans = [Scan(series, plans=self._plans, choice=choice) for series in self._series()]
        self._by_frame = group_by(self.scans, lambda scan: scan.frame_of_reference)
        self._by_uid: defaultdict[str, list[Scan]] = defaultdict(list)
        for scan in self.scans:
            for uid in {*scan.header.series, *(header.sop_uid for header in _series_of(scan).headers)} - {""}:
                self._by_uid[uid].append(scan)
        self._place_orphans([header for header in self._sound["RTSTRUCT"] if not self._link_structure_set(header)])
        self._link_doses()
        damaged = [header for header in headers if header.damage] + self._drop_strays()
        self.problems += blame_damage(damaged, others, self.scans, self._area)
        self._choose_series()
        self._note_other_scans()

    def place(self, header: Header) -> Place:
        return self.tree.places[header.file.parent]

    def _area(self, header: Header) -> Place:
        """The top folder that a file is under, which in a tidy cohort is its patient's."""
        return self.place(header)[: self._depth]

    def _nearest(self, header: Header, scans: list[Scan]) -> list[Scan]:
        shared = {scan: len(common_place([self.place(header), self.place(scan.header)])) for scan in scans}
        return [scan for scan in shared if shared[scan] == max(shared.values())]

    def _series(self) -> list[CtSeries]:
        def identity(header: Header) -> Hashable:
            return header.patient_id, header.frames, header.series or (header.file.parent, header.series_number)

        found, drawn_on = [], group_by(self._sound["RTSTRUCT"], lambda header: header.series)
        for headers in group_by(self._sound["CT"], identity).values():
            parts = group_by(headers, self._area)
            slices = {frozenset(header.sop_uid for header in part) for part in parts.values()}
            planes = {frozenset(i.position for header in part for i in header.images) for part in parts.values()}
            # A whole series in each of several patient folders is several cases; other copies count once.
            apart = 1 in (len(slices), len(planes)) and all(len(area) == self._depth for area in parts)
            apart &= all(self._area(header) in parts for header in drawn_on[headers[0].series])
            found += [CtSeries(_once(part), keep=self.tree) for part in (parts.values() if apart else [headers])]
        return found

    def _link_structure_set(self, header: Header) -> bool:
        named = {scan: None for uid in (*header.series, *header.references) for scan in self._by_uid.get(uid, ())}
        scans = self._nearest(header, [s for s in named if s.header.patient_id == header.patient_id] or list(named))
        if not scans and not any(self._other_scan(header)):
            scans = [scan for frame in header.frames for scan in self._by_frame.get(frame, ())]
            if not header.frames and not header.series:
                scans = [scan for scan in self.scans if header.study and scan.header.study == header.study]
            scans = self._nearest(header, [s for s in scans if header.patient_id in ("", s.header.patient_id)])
            if len(scans) > 1:
                scans = [scan for scan in scans if _fits(header, _series_of(scan))] or scans
        for scan in scans:
            scan.structure_sets.append(header)
            _series_of(scan).listed |= header.references
        return bool(scans)

    def _other_scan(self, structure_set: Header) -> Iterable[str]:
        """The modality of the images that a structure set was drawn on, if they are in the export and not CT."""
        for kind, name in OTHER_SCANS.items():
            if any(set(header.series) & set(structure_set.series) for header in self._sound[kind]):
                yield name

    def _place_orphans(self, orphans: list[Header]) -> None:
        """A structure set without its CT is a case of its own, unless it lies with another CT."""
        with_ct = group_by(self.scans, lambda scan: self._area(scan.header))
        alone = []
        for header in orphans:
            beside = self.scans if len(self.scans) == 1 else with_ct[self._area(header)]
            for scan in beside:
                scan.foreign.append(header)
            if not with_ct[self._area(header)]:
                alone.append(header)
            elif all(scan.structure_sets for scan in beside) or len(beside) > 1:
                images = next(iter(self._other_scan(header)), "another scan, whose CT is not in the export")
                self.problems.append(f"The structure set {header.file} is left out: it was drawn on {images}.")
        for headers in group_by(alone, lambda h: (h.file.parent, h.patient_id, h.frames, h.series)).values():
            scan = Scan(None, headers, plans=self._plans, choice=self.choice)
            self.scans.append(scan)
            self._by_frame[scan.frame_of_reference].append(scan)

    def _link_doses(self) -> None:
        in_folder = group_by(self.scans, lambda scan: scan.header.file.parent)
        for dose in self._sound["RTDOSE"]:
            scans = [scan for frame in dose.frames for scan in self._by_frame.get(frame, ())]
            used = {uid for plan in dose.references & self._plans.keys() for uid in self._plans[plan].references}
            planned = [scan for scan in scans if any(header.sop_uid in used for header in scan.structure_sets)]
            # A dose of another frame that lies with just one scan is that scan's to refuse.
            beside = in_folder[dose.file.parent] if len(in_folder[dose.file.parent]) == 1 else []
            scans = self._nearest(dose, planned or [scan for scan in scans if scan.structure_sets] or scans)
            for scan in scans:
                scan.doses.append(dose)
            for scan in () if scans else beside:
                scan.foreign_doses.append(dose)

    def _drop_strays(self) -> list[Header]:
        """Drop lone images and reformats that lie with a real CT. Return those that look like its slices gone wrong."""
        suspects = []
        for scans in group_by([s for s in self.scans if s.series], lambda scan: self._area(scan.header)).values():
            stacks = [scan for scan in scans if len(_series_of(scan).images) > 1]
            for scan in (scan for scan in scans if stacks and scan not in stacks):
                lone = scan.header
                if _series_of(scan).images and (twin := next((s for s in stacks if _almost(lone, s.header)), None)):
                    cause = "its patient, series or frame of reference differs from the other slices'"
                    suspects.append(replace(lone, damage=cause, series=twin.header.series))
                    self.scans.remove(scan)
                elif not scan.structure_sets:
                    self._drop(scan, "it is not a stack of axial slices")
        return suspects

    def _choose_series(self) -> None:
        """Of the reconstructions of one scan, keep those with a structure set, else the one with most slices."""
        if wanted := self.choice.series:
            for scan in [scan for scan in self.scans if scan.series and not answers_to(scan.header, wanted)]:
                self._drop(scan, f"it does not answer to {wanted!r}")

        def acquisition(scan: Scan) -> Hashable:
            return scan.header.patient_id, scan.header.frames or scan.header.study, self._area(scan.header)

        for scans in group_by([scan for scan in self.scans if scan.series], acquisition).values():
            if len(scans) < 2:
                continue
            contoured = [scan for scan in scans if any(refers_to(h, _series_of(scan)) for h in scan.structure_sets)]
            best = max(scans, key=_precedence)
            reason = "has a structure set" if best.structure_sets else "has the most slices, or is the newest of those"
            for scan in (scan for scan in scans if scan not in (contoured or [best])):
                chosen = describe((contoured or [best])[0].header)
                self._drop(scan, f"{chosen} of the same scan {reason}. Choose with --series")
        self.scans.sort(key=_precedence, reverse=True)

    def _drop(self, scan: Scan, reason: str) -> None:
        self.scans.remove(scan)
        self.problems.append(f"CT {describe(scan.header)} in {scan.header.file.parent} is left out: {reason}.")

    def _note_other_scans(self) -> None:
        if not self.scans and (doses := self._sound["RTDOSE"]):
            self.problems.append(f"{doses[0].file.parent} holds doses alone. Export their CT and structures too.")
        for kind, name in {**OTHER_SCANS, "LOCALIZER": "localiser"}.items():
            for folder in group_by(self._sound[kind], lambda header: header.file.parent):
                if kind != "LOCALIZER" or not self.scans:
                    self.problems.append(f"{folder} holds {name} images, which are left out: only axial CT is read.")


def _series_of(scan: Scan) -> CtSeries:
    if scan.series is None:
        raise ValueError("the scan has no CT")
    return scan.series


def _precedence(scan: Scan) -> tuple[bool, int, str]:
    return bool(scan.structure_sets), len(scan.series.images) if scan.series else 0, scan.header.made


def _almost(one: Header, other: Header) -> bool:
    """Whether two CT files say that they are of one series, but for one field."""
    fields = ("patient_id", "frames", "series", "series_number", "label", "made")
    same_place = one.file.parent == other.file.parent and one.images[0].spacing == other.images[0].spacing
    return same_place and sum(getattr(one, name) != getattr(other, name) for name in fields) == 1


def _fits(structure_set: Header, series: CtSeries) -> bool:
    try:
        return lies_on_slices(read_structures(structure_set.file), series.grid)
    except InputError:
        return False


def _once(headers: list[Header]) -> list[Header]:
    """Without copies of slices; of those, the ones in the fullest folder are kept."""
    folders = sorted(group_by(headers, lambda header: header.file.parent).values(), key=len, reverse=True)
    copies = group_by(chain(*folders), lambda h: (h.sop_uid, h.images[0].position, h.images[0].orientation))
    return [header for key, group in copies.items() for header in (group[:1] if key[0] else group)]
