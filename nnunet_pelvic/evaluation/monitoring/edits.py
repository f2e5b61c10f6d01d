"""One delivered structure set against the one that came back. The scoring itself is that of `evaluate`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.cohort_table import EVERYTHING, Statement
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.alignment import Aligner
from nnunet_pelvic.evaluation.comparison import Comparison
from nnunet_pelvic.evaluation.criteria import Criteria
from nnunet_pelvic.evaluation.monitoring.delivered import Delivery
from nnunet_pelvic.evaluation.monitoring.records import Edit, Standing
from nnunet_pelvic.evaluation.naming import Naming
from nnunet_pelvic.evaluation.notes import BAD_PREDICTION
from nnunet_pelvic.evaluation.options import EvaluationOptions
from nnunet_pelvic.evaluation.origin import Origin
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.scoring import score_cases
from nnunet_pelvic.evaluation.sides import read_sides
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import dice
from nnunet_pelvic.structures.names import plain

RENAMED_DSC = 0.7  # an ROI of an unknown name that overlaps a vanished one this well is that one
UNTOUCHED_SURFACE_DSC = 0.995  # a planning system that only stores and exports a set may drop a speck
DELIVERED = "delivered"


class Unrelated(InputError):
    """A structure set that has none of the delivered structures, such as one of targets alone."""


@dataclass(eq=False, kw_only=True, repr=False)
class InMemory(CaseSource):
    """Structures that have been read already, as a case without a CT. `status` is their set's approval."""

    rois: Sequence[Structure]
    scan: Grid | None
    status: str = ""
    faulty: Mapping[str, str] = field(default_factory=dict)
    patient_key: str = ""
    has_ct: bool = False
    has_structures: bool = True

    def unchecked_ct(self) -> NoReturn:
        raise self._no_ct()

    def grid(self) -> Grid | None:
        return self.scan

    def scan_grid(self) -> Grid | None:
        return self.scan

    def structures(self) -> tuple[Structure, ...]:
        return tuple(self.rois)

    def dose(self) -> None:
        return None

    def unreadable(self) -> dict[str, str]:
        return dict(self.faulty)


def measure_edits(
    delivery: Delivery, returned: InMemory, options: EvaluationOptions | None = None
) -> tuple[Standing, dict[str, Edit]]:
    """What was done to each delivered structure. One that cannot be read or told from another has no entry."""
    options = options or EvaluationOptions()
    aliases = {**(options.aliases or {}), **{old: new for old, new in delivery.names.items() if old != new}}
    aligner = Aligner({DELIVERED: ""}, Naming(aliases=aliases), delivery.protocol)
    pair = _paired(delivery, replace(returned, rois=_in_use(returned.rois, aligner)))
    vanished = _vanished(delivery, pair.reference, aligner)
    renamed = _renamed(vanished, pair, aligner, delivery.names)
    aligner = replace(aligner, naming=Naming(aliases={**renamed, **aliases}))
    deleted = {structure.name for structure in vanished} - set(renamed.values())
    if deleted == {structure.name for structure in delivery.structures if not structure.shape.empty} and deleted:
        raise Unrelated(f"{returned.path} holds none of the delivered structures. Give the set that was edited.")

    comparison = Comparison(returned.path, [], [pair], aligner, {DELIVERED: DELIVERED}, True, [])
    scoring = score_cases(comparison, options, Criteria())
    for note in scoring.evaluation.notes:
        if note.kind == BAD_PREDICTION:
            raise InputError(note.detail)
    scores = {score.structure: score.metrics for score in scoring.evaluation.scores}
    edits = {}
    for name in (structure.name for structure in delivery.structures):
        metrics = scores.get(scoring.structure_named(name) or "")
        if metrics and not metrics.false_positive:
            edits[name] = Edit(
                outcome="redrawn" if metrics.missed else "renamed" if name in renamed.values() else "kept",
                apl_mm=metrics.apl_mm,
                surface_dsc=metrics.surface_dsc,
                dsc=metrics.dsc,
            )
        elif name in deleted:
            edits[name] = Edit(outcome="deleted")
    return _review(returned.status, edits), edits


def _review(status: str, edits: Mapping[str, Edit]) -> Standing:
    if status == "APPROVED":
        return "approved"
    if status == "REJECTED":
        return "rejected"
    is_edited = any((edit.surface_dsc or 0) < UNTOUCHED_SURFACE_DSC for edit in edits.values())
    return "unapproved" if is_edited else "untouched"


def _paired(delivery: Delivery, returned: InMemory) -> Pair:
    """`evaluate` doubts a reference that this program drew. Here that is the point, and `_review` decides."""
    delivered = InMemory(path=Path(DELIVERED), rois=delivery.structures, scan=delivery.grid)
    return Pair(returned, {DELIVERED: delivered}, {DELIVERED: Origin()}, Statement(keep=frozenset([EVERYTHING])))


def _key(roi: Structure, aligner: Aligner) -> str:
    return aligner.key(aligner.naming.reference([roi])[0].name)


def _in_use(rois: Sequence[Structure], aligner: Aligner) -> list[Structure]:
    """Where the clinic has drawn its own contour beside the delivered one, it is theirs that the plan uses."""
    theirs = {_key(roi, aligner) for roi in rois if not roi.ours and not roi.shape.empty}
    return [roi for roi in rois if not (roi.ours and _key(roi, aligner) in theirs)]


def _vanished(delivery: Delivery, returned: CaseSource, aligner: Aligner) -> list[Structure]:
    """The delivered structures whose names have no contours any more."""
    present = {_key(roi, aligner) for roi in returned.structures() if not roi.shape.empty}
    present |= {aligner.key(aligner.naming.treated_as(name)) for name in returned.unreadable()}
    return [s for s in delivery.structures if not s.shape.empty and aligner.key(s.name) not in present]


def _renamed(vanished: Sequence[Structure], pair: Pair, aligner: Aligner, known: Collection[str]) -> dict[str, str]:
    """For each new ROI that has the shape of a vanished structure, the name of that structure."""
    taken = {aligner.key(aligner.naming.treated_as(name)) for name in known}
    new = [roi for roi in pair.reference.structures() if not roi.shape.empty and _key(roi, aligner) not in taken]
    new = [roi for roi in new if roi.kind not in ("PTV", "EXTERNAL") and "ptv" not in plain(roi.name)]
    if not vanished or not new:
        return {}
    grid = read_sides(pair, aligner.suffixes, aligner.naming, aligner.key).grid
    before = {structure.name: structure.shape.on(grid) for structure in vanished}
    overlaps = []
    for roi in new:
        mask = roi.shape.on(grid)
        overlaps += [(dice(mask, old), roi.name, name) for name, old in before.items() if not mask.empty]
    renamed: dict[str, str] = {}
    for overlap, new_name, name in sorted(overlaps, reverse=True):
        is_free = new_name not in renamed and name not in renamed.values()
        if overlap >= RENAMED_DSC and is_free:
            renamed[new_name] = name
    return renamed
