"""Linking an export's DICOM files into scans, by their headers. Folders only settle what headers leave open."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path
from typing import TypeVar

from nnunet_pelvic.cohort.damage import blame_damage
from nnunet_pelvic.cohort.tree import FolderNames, Tree
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.index import OTHER_SCANS, Header
from nnunet_pelvic.dicom.placement import lies_on_slices, refers_to
from nnunet_pelvic.dicom.scan import Choice, Scan, answers_to, describe
from nnunet_pelvic.dicom.structure_set import read_structure_set
from nnunet_pelvic.errors import InputError, name_some, spoken

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
FEWEST_SLICES = 3  # that are taken for one series though each has a series UID of its own


def group_by(things: Iterable[T], key: Callable[[T], K]) -> defaultdict[K, list[T]]:
    groups = defaultdict(list)
    for thing in things:
        groups[key(thing)].append(thing)
    return groups


def common_place(places: Iterable[FolderNames]) -> FolderNames:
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
        self._places = {file: tree.places[folder] for folder, files in tree.folders.items() for file in files}
        self._depth = len(common_place(map(self.place, headers))) + 1
        self._sound = group_by((h for h in headers if not h.damage), lambda header: header.kind)
        self._plans = {plan.sop_uid: plan for plan in self._sound["RTPLAN"]}
        self._sort_captures()
        self.scans = [Scan(series, plans=self._plans, choice=choice) for series in self._series()]
        self._by_frame = group_by(self.scans, lambda scan: scan.frame_of_reference)
        self._by_uid: defaultdict[str, list[Scan]] = defaultdict(list)
        for scan in self.scans:
            for uid in {*scan.header.series, *(header.sop_uid for header in _series_of(scan).headers)} - {""}:
                self._by_uid[uid].append(scan)
        self._place_orphans([header for header in self._sound["RTSTRUCT"] if not self._link_structure_set(header)])
        damaged = [header for header in headers if header.damage] + self._sound["CUT"] + self._drop_strays()
        self.problems += blame_damage(damaged, others, self.scans, self._area)
        self._choose_series()
        self._link_doses()
        self._note_other_scans()

    def place(self, header: Header) -> FolderNames:
        return self._places[header.file]

    def _area(self, header: Header) -> FolderNames:
        """The top folder that a file is under, which in a tidy cohort is its patient's."""
        return self.place(header)[: self._depth]

    def _nearest(self, header: Header, scans: list[Scan]) -> list[Scan]:
        shared = {scan: len(common_place([self.place(header), self.place(scan.header)])) for scan in scans}
        return [scan for scan in shared if shared[scan] == max(shared.values())]

    def _sort_captures(self) -> None:
        """A capture among CT images is a picture. In a series of captures, one without a place is cut short."""
        images = {header.series for header in self._sound["CT"] if not header.capture}
        pictures = {header for header in self._sound["CT"] if header.capture and header.series in images}
        self._sound["CT"] = [header for header in self._sound["CT"] if header not in pictures]
        captures = {header.series for header in self._sound["CT"] if header.capture}
        cause = "it has no place among the other slices of its series"
        self._sound["CUT"] = [
            replace(h, kind="CT", damage=cause) for h in self._sound["PICTURE"] if h.series in captures
        ]
        self._sound["PICTURE"] += sorted(pictures, key=lambda header: header.file)

    def _series(self) -> list[CtSeries]:
        found, drawn_on = [], group_by(self._sound["RTSTRUCT"], lambda header: header.series)
        for headers in _by_series(self._sound["CT"]):
            parts = group_by(headers, self._area)
            slices = {frozenset(header.sop_uid for header in part) for part in parts.values()}
            planes = {frozenset(i.position for header in part for i in header.images) for part in parts.values()}
            # A whole series in each of several patient folders is several cases; other copies count once.
            whole_in_each = len(slices) == 1 or len(planes) == 1
            in_patient_folders = all(len(area) == self._depth for area in parts)
            sets_are_with_them = all(self._area(header) in parts for header in drawn_on[headers[0].series])
            apart = whole_in_each and in_patient_folders and sets_are_with_them
            found += [CtSeries(_once(part), keep=self.tree) for part in (parts.values() if apart else [headers])]
        return found

    def _link_structure_set(self, header: Header) -> bool:
        named = {scan: None for uid in (*header.series, *header.references) for scan in self._by_uid.get(uid, ())}
        scans = self._nearest(header, [s for s in named if s.header.patient_id == header.patient_id] or list(named))
        modality = self._other_scan(header)
        header.drawn_on = modality or header.drawn_on
        if not scans and not modality:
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

    def _other_scan(self, structure_set: Header) -> str:
        """The modality of the images that a structure set was drawn on, if they are in the export and not CT."""
        for kind in OTHER_SCANS:
            for image in self._sound[kind]:
                if image.sop_uid in structure_set.references or set(image.series) & set(structure_set.series):
                    return kind
        return ""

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
                images = OTHER_SCANS.get(header.drawn_on, "another scan, whose CT is not in the export")
                self.problems.append(f"The structure set {header.file} is left out: it was drawn on {images}.")
        for headers in group_by(alone, lambda h: (h.file.parent, h.patient_id, h.frames, h.series)).values():
            self.scans.append(Scan(None, headers, plans=self._plans, choice=self.choice))

    def _link_doses(self) -> None:
        in_folder = group_by(self.scans, lambda scan: scan.header.file.parent)
        in_frame = defaultdict(list)
        for scan in self.scans:
            for frame in {*scan.frames, *scan.header.frames}:
                in_frame[frame].append(scan)
        for dose in self._sound["RTDOSE"]:
            scans = [scan for frame in dose.frames for scan in in_frame[frame]]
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
        """Of the reconstructions of one scan, keep those with a structure set, else go by `_precedence`."""

        def acquisition(scan: Scan) -> Hashable:
            return scan.header.patient_id, scan.header.frames or scan.header.study, self._area(scan.header)

        for scans in group_by([scan for scan in self.scans if scan.series], acquisition).values():
            left = self._eligible(scans)
            for heir in left:
                self._inherit(heir, [scan for scan in scans if scan not in left])
            if len(left) < 2:
                continue
            contoured = [scan for scan in left if any(refers_to(h, _series_of(scan)) for h in scan.structure_sets)]
            kept = contoured or [max(left, key=lambda scan: tuple(_precedence(scan).values()))]
            ranks = _precedence(kept[0])
            for scan in (scan for scan in left if scan not in kept):
                better = (reason for reason, rank in _precedence(scan).items() if rank != ranks[reason])
                reason = "has a structure set" if contoured else next(better, "comes first")
                self._drop(scan, spoken(f"{describe(kept[0].header)} of the same scan {reason}. Choose with --series"))
        self.scans.sort(key=lambda scan: tuple(_precedence(scan).values()), reverse=True)

    def _eligible(self, scans: list[Scan]) -> list[Scan]:
        """Drop what the user did not ask for, and maps in other units where there is a CT in HU."""
        wanted = self.choice.series
        asked = [scan for scan in scans if not wanted or answers_to(scan.header, wanted)]
        in_hu = [scan for scan in asked if not _series_of(scan).unit] or asked
        for scan in scans:
            if scan not in asked:
                self._drop(scan, f"it does not answer to {wanted!r}")
            elif scan not in in_hu:
                self._drop(scan, f"it is a map in {_series_of(scan).unit}, not an image in Hounsfield units")
        return in_hu

    def _inherit(self, heir: Scan, dropped: list[Scan]) -> None:
        """A CT without a structure set takes those of its frame, as it would if it had been exported alone."""
        if not heir.structure_sets:
            heir.structure_sets = list(dict.fromkeys(header for scan in dropped for header in scan.structure_sets))

    def _drop(self, scan: Scan, reason: str) -> None:
        self.scans.remove(scan)
        drawn = f", with {name_some(h.file.name for h in scan.structure_sets)} drawn on it," * bool(scan.structure_sets)
        self.problems.append(f"CT {describe(scan.header)} in {scan.header.file.parent}{drawn} is left out: {reason}.")

    def _note_other_scans(self) -> None:
        doses = self._sound["RTDOSE"]
        if doses and not self.scans:
            self.problems.append(f"{doses[0].file.parent} holds doses alone. Export their CT and structures too.")
        for kind, name in {**OTHER_SCANS, "LOCALIZER": "localiser"}.items():
            for folder in group_by(self._sound[kind], lambda header: header.file.parent):
                if kind != "LOCALIZER" or not self.scans:
                    self.problems.append(f"{folder} holds {name} images, which are left out: only axial CT is read.")
        reasons = {
            "SEG": "a DICOM Segmentation (SEG) is not read. Export its structures as an RTSTRUCT",
            "PICTURE": "a screen capture or a report is no CT slice",
        }
        for kind, reason in reasons.items():
            for folder, headers in group_by(self._sound[kind], lambda header: header.file.parent).items():
                self.problems.append(f"Left out in {folder}: {name_some((h.file.name for h in headers), 3)}: {reason}.")


def _by_series(slices: list[Header]) -> Iterator[list[Header]]:
    """The files of each series, also where an anonymiser gave each slice a series UID or a frame of its own."""
    files = Counter(header.series for header in slices)
    for headers in group_by(slices, lambda h: (h.file.parent, h.patient_id, h.study, h.label, h.made)).values():
        all_lone = all(files[header.series] == 1 and len(header.images) == 1 for header in headers)
        if all_lone and len(headers) >= FEWEST_SLICES and _one_stack(headers):
            for header in headers:
                header.series = headers[0].series
    for headers in group_by(slices, lambda h: (h.patient_id, h.series or (h.file.parent, h.series_number))).values():
        by_frame = group_by(headers, lambda header: header.frames)
        yield from [headers] if len(by_frame) > 1 and _one_stack(headers) else by_frame.values()


def _one_stack(headers: list[Header]) -> bool:
    """Whether slices lie in one folder, are alike, and each have a plane to themselves."""
    forms = {(h.file.parent, h.series_number, h.images[0].spacing, h.images[0].orientation) for h in headers}
    places = {header.images[0].position for header in headers}
    slices = {(header.sop_uid or header.file, header.images[0].position) for header in headers}
    return len(forms) == 1 and len(places) == len(slices)


def _series_of(scan: Scan) -> CtSeries:
    if scan.series is None:
        raise ValueError("the scan has no CT")
    return scan.series


def _precedence(scan: Scan) -> dict[str, object]:
    return {
        "has a structure set": bool(scan.structure_sets),
        "is the plain CT": not scan.header.processed,
        "has the most slices": len(scan.series.images) if scan.series else 0,
        "is the newest": scan.header.made,
    }


def _almost(one: Header, other: Header) -> bool:
    """Whether two CT files say that they are of one series, but for one field."""
    fields = ("patient_id", "frames", "series", "series_number", "label", "made")
    same_place = one.file.parent == other.file.parent and one.images[0].spacing == other.images[0].spacing
    return same_place and sum(getattr(one, name) != getattr(other, name) for name in fields) == 1


def _fits(structure_set: Header, series: CtSeries) -> bool:
    try:
        return lies_on_slices(read_structure_set(structure_set.file, series.frame_of_reference), series.grid)
    except InputError:
        return False


def _once(headers: list[Header]) -> list[Header]:
    """Without copies of slices; of those, the ones in the fullest folder are kept."""
    folders = sorted(group_by(headers, lambda header: header.file.parent).values(), key=len, reverse=True)
    copies = group_by(chain(*folders), lambda h: (h.sop_uid, h.images[0].position, h.images[0].orientation))
    return [header for key, group in copies.items() for header in (group[:1] if key[0] else group)]
