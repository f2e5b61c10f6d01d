"""What may be learnt from each patient. `inspect` reports it, and `convert` acts on it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from nnunet_pelvic.case import Sex, Structure
from nnunet_pelvic.cohort.absence import lacking
from nnunet_pelvic.cohort.cohort_table import (
    EVERYTHING,
    Reason,
    Statement,
    cases_named,
    named_overrulings,
    read_cohort_table,
)
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.checks import bags, collapse, level_mm, skipped_slices, wrong_sides
from nnunet_pelvic.dataset_conversion.outliers import ContourSize, gross_outliers
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.hounsfield import why_not_hounsfield
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.dataset_info import CaseInfo
from nnunet_pelvic.structures.matching import match_name, protocol_masks, stands_in, whole_structures
from nnunet_pelvic.structures.protocol import Protocol


@dataclass(frozen=True)
class LabelDoubt:
    """A good reason not to learn some structures of one case; of skipped slices, only those slices."""

    reason: Reason
    structures: tuple[str, ...]
    message: str


class Audit(BaseModel):
    """What one case shows by itself. It may quote ROI names.

    Attributes:
        sizes: Of each structure that has a contour of its own.
        informative: Whether it has something to teach even without a contour.
        rois, unmatched: The names of the ROIs that are not empty, and of those that mean no structure.
        stand_ins: For a structure, the ROI of a similar organ that an alias lets stand for it.
        collapses: A sentence for each contour that shrinks abruptly, which a sound one may do.
    """

    scan: str
    sex: Sex | None
    position: str | None
    sizes: dict[str, ContourSize]
    absent: tuple[str, ...]
    skipped: dict[str, tuple[int, ...]]
    informative: bool
    rois: tuple[str, ...]
    unmatched: tuple[str, ...]
    stand_ins: dict[str, str]
    doubts: list[LabelDoubt]
    collapses: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Verdict:
    """What is used of one case.

    Attributes:
        contours: The structures whose own contours are used.
        doubts: Those that were not overruled.
    """

    audit: Audit
    contours: frozenset[str]
    doubts: tuple[LabelDoubt, ...]

    @property
    def usable(self) -> bool:
        return bool(self.contours) or (self.audit.informative and not self.doubts)

    @property
    def skipping(self) -> set[str]:
        """The used contours that have skipped slices."""
        return {name for doubt in self.doubts if doubt.reason == "skipped" for name in doubt.structures} & self.contours

    def as_reference(self) -> "Verdict":
        """A score cannot leave slices out as a loss can, so a contour that skips some is no reference."""
        return replace(self, contours=self.contours - self.skipping)

    def info(self, protocol: Protocol) -> CaseInfo:
        known = {*whole_structures(self.contours, protocol, self.audit.absent), *self.audit.absent}
        skipped = {}
        for name in protocol.names:
            pieces = self.skipping & {name, *protocol.parts(name)}
            if pieces and name in known:
                skipped[name] = tuple(sorted({index for piece in pieces for index in self.audit.skipped[piece]}))
        unknown = tuple(name for name in protocol.names if name not in known)
        facts = self.audit.model_dump(include={"absent", "scan", "sex", "position"})
        return CaseInfo(unknown=unknown, skipped=skipped, **facts)


def statements(
    sources: Sequence[CaseSource], protocol: Protocol, table: Path | str | None, keep: Collection[str]
) -> dict[CaseSource, Statement]:
    """What the user says of each case, in a cohort table and in `keep`: ``WHAT``, ``CASE`` or ``CASE:WHAT``."""
    stated = read_cohort_table(table, protocol, sources, for_splits=True)
    for text in [keep] if isinstance(keep, str) else keep:
        case, colon, what = text.rpartition(":")
        cases = cases_named(text, sources)
        if cases:
            what = EVERYTHING
        else:
            cases = cases_named(case, sources) if colon else list(sources)
        if not cases:
            raise InputError(f"--keep names {case!r}, which is no case here. `nnunet-pelvic inspect` lists them.")
        kept = named_overrulings(what, protocol, f"--keep {text}")
        stated |= {source: replace(stated[source], keep=stated[source].keep | kept) for source in cases}
    return stated


def _standing(doubt: LabelDoubt, stated: Statement) -> LabelDoubt | None:
    """What is left of a doubt after the user's word."""
    names = tuple(name for name in doubt.structures if name not in stated.keep)
    if not names or EVERYTHING in stated.keep or doubt.reason in stated.keep:
        return None
    return replace(doubt, structures=names)


def examine(
    source: CaseSource, protocol: Protocol, stated: Statement, *, all_rois: bool = True
) -> tuple[Audit, Volume, dict[str, Mask]]:
    """Read one case.

    Args:
        all_rois: Whether the audit is to list the ROIs that the protocol has no use for, even if it has found its own.

    Returns:
        Its audit, its CT on even slices, and each structure's own contour there.
    """
    rois = () if all_rois else source.structures_named(lambda name: match_name(name, protocol))
    rois = rois or source.structures()
    if not rois and lacking(source, rois, protocol, stated) != protocol.names:
        raise InputError("It has no structure set or masks. Export its contours with the CT.")
    read = compact(source.unchecked_ct())
    ct = read.evened()
    trusted, doubts = _trusted(rois, source.approval(), protocol, stated)
    absent = lacking(source, trusted, protocol, stated)
    found = protocol_masks(trusted, protocol, read.grid, outline=False, absent=absent)
    masks = {name: mask.on(ct.grid) for name, mask in found.own.items()}
    masks = {name: mask for name, mask in masks.items() if not mask.empty}

    cause = why_not_hounsfield(read)
    if cause:
        doubts.append(LabelDoubt("units", protocol.names, f"Its CT is not in Hounsfield units (HU): {cause}."))
    else:
        doubts += [LabelDoubt("swapped", names, text) for names, text in wrong_sides(masks, protocol, ct).items()]
        doubts += [LabelDoubt("bag", (name,), text) for name, text in bags(masks, protocol, ct, absent).items()]
    skipped = {name: skipped_slices(mask, protocol[name], ct) for name, mask in masks.items()}
    for name in filter(skipped.get, masks):
        places = name_some(f"{level_mm(masks[name], index):.1f}" for index in skipped[name])
        doubts.append(LabelDoubt("skipped", (name,), f"{name} skips {len(skipped[name])} slice(s): z = {places} mm."))

    notes = list(found.notes)
    notes += [f"{name} is said to be absent, but has a contour, which wins." for name in masks if name in stated.absent]
    if read.grid.uneven is not None:
        notes.append(f"Its slices are unevenly spaced, and were resampled to {ct.grid.spacing[0]:.3g} mm.")
    audit = Audit(
        scan=scan_digest(read),
        sex=stated.sex or source.sex,
        position=source.position,
        sizes={name: ContourSize.of(mask, len(skipped[name])) for name, mask in masks.items()},
        absent=absent,
        skipped=skipped,
        informative=absent == protocol.names or any(n in stated.absent or not protocol[n].only_in for n in absent),
        rois=tuple(roi.name for roi in rois if not roi.shape.empty),
        unmatched=found.unmatched,
        stand_ins={name: roi.name for name, roi in found.chosen.items() if stands_in(roi.name, protocol)},
        doubts=doubts,
        collapses=list(filter(None, (collapse(mask, protocol[name]) for name, mask in masks.items()))),
        notes=notes,
    )
    return audit, ct, masks


def compact(ct: Volume) -> Volume:
    """The CT as 16-bit integers if that loses nothing, and otherwise as float32."""
    if ct.array.dtype == np.int16:
        return ct
    whole = np.clip(ct.array, -(2**15), 2**15 - 1, dtype=np.float32).astype(np.int16)
    return Volume(whole if np.array_equal(whole, ct.array) else ct.array.astype(np.float32), ct.grid)


def _trusted(
    rois: Sequence[Structure], approval: str, protocol: Protocol, stated: Statement
) -> tuple[list[Structure], list[LabelDoubt]]:
    """The ROIs that nobody rejected and that a person drew or approved, and the doubt about the others."""
    if approval == "APPROVED":
        return list(rois), []
    rejected = approval == "REJECTED"
    trusted, withheld = [], set()
    for roi in rois:
        name = match_name(roi.name, protocol)
        reasons: dict[Reason, bool] = {"rejected": rejected, "unreviewed": roi.ours}
        doubted = any(_standing(LabelDoubt(reason, (name or "",), ""), stated) for reason in reasons if reasons[reason])
        if not doubted:
            trusted.append(roi)
        elif not roi.shape.empty:
            withheld.add(name)
    withheld -= {match_name(roi.name, protocol) for roi in trusted if not roi.shape.empty}
    names = tuple(name for name in protocol.names if name in withheld)
    if not names:
        return trusted, []
    if rejected and "rejected" not in stated.keep:
        return trusted, [LabelDoubt("rejected", names, "Its structure set is REJECTED.")]
    message = f"nnunet-pelvic itself drew {name_some(names)}, and the set is not approved, so it counts as unreviewed."
    return trusted, [LabelDoubt("unreviewed", names, message)]


def judge(
    audits: Mapping[CaseSource, Audit], protocol: Protocol, stated: Mapping[CaseSource, Statement]
) -> dict[CaseSource, Verdict]:
    """Compare the cases with each other, and let the user overrule."""
    doubts = {source: list(audit.doubts) for source, audit in audits.items()}
    for spec in protocol.learnt:
        sizes = {
            source: audit.sizes[spec.name]
            for source, audit in audits.items()
            if spec.name in audit.sizes and spec.name not in _left_out(audit.doubts)
        }
        for source, message in gross_outliers(sizes, spec).items():
            doubts[source].append(LabelDoubt("outlier", (spec.name,), message))
    verdicts = {}
    for source, audit in audits.items():
        standing = tuple(filter(None, (_standing(doubt, stated[source]) for doubt in doubts[source])))
        verdicts[source] = Verdict(audit, frozenset(audit.sizes) - _left_out(standing), standing)
    return verdicts


def mixed_definitions(verdicts: Collection[Verdict], protocol: Protocol) -> Iterator[str]:
    """A sentence for each structure that is learnt from another organ's ROI in some cases, or in all."""
    for name in protocol.names:
        drawn = [verdict.audit for verdict in verdicts if name in verdict.contours]
        rois = [audit.stand_ins[name] for audit in drawn if name in audit.stand_ins]
        if rois:
            yield (
                f"{name} is taken from {name_some(map(repr, sorted(set(rois))), 3)} in {len(rois)} of {len(drawn)} "
                "cases. Its definition differs, and a model learns it as drawn. Remove the alias to keep it out."
            )


def _left_out(doubts: Sequence[LabelDoubt]) -> set[str]:
    return {name for doubt in doubts if doubt.reason != "skipped" for name in doubt.structures}
