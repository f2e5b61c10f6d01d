"""A template applied to one patient: its structures, and all that a planner must know of each."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

from nnunet_pelvic.case import CHECK, Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.contours import Contours, locate
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.solid import Solid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures import sources
from nnunet_pelvic.structures.protocol import KINDS
from nnunet_pelvic.structures.sources import PATIENT, TARGET, ModelOutput
from nnunet_pelvic.structures.steps import in_words, take_steps
from nnunet_pelvic.structures.template import Entry, Template

log = logging.getLogger(__name__)

Use = Literal["new", "add", "refresh"]

NO_SHAPE = Contours(())
EDITED_SHARE = 0.02  # of its volume; importing a structure and exporting it again changes less
RECORDED_VOLUME = re.compile(r"; ([\d.]+) cc$")
# Why a source's shape is not known.
MISSING = "is missing"
NOT_DRAWN = "is not drawn yet"
NO_MATCH = "fits no drawn ROI"
SEVERAL = "fits several ROIs"
UNREADABLE = "cannot be read"
OFF_SLICES = "does not lie on the slices of this scan"


@dataclass(frozen=True, eq=False)
class Sources:
    """All that a template can draw on for one scan.

    Attributes:
        patients: The ROIs of the patient's structure set. `unreadable` names those that could not be read.
        body: Computes the body outline, for when nobody has drawn one.
        rejected: Whether a reviewer has rejected the patient's set.
    """

    grid: Grid
    models: Sequence[ModelOutput] = ()
    patients: Sequence[Structure] = ()
    unreadable: Collection[str] = ()
    body: Callable[[], Mask] | None = None
    rejected: bool = False


@dataclass(eq=False, repr=False)
class Piece:
    """A source, or the result of an entry.

    Attributes:
        unknown: Why its shape is not known, as words that follow its name. That differs from being empty.
        doubts: What needs a look in it, or in anything that it comes from: whole sentences.
        notes: What else to know, such as where it was cut.
        roots: The models' structures that it comes from.
        in_set: The ROI of the patient's set that it is, unchanged.
        flags: Of an entry: codes and sentences that name it.
        replaces: The name of the patient's ROI that this program derived before, and that gives way to it.
    """

    structure: Structure
    grid: Grid
    unknown: str = ""
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    roots: list[Structure] = field(default_factory=list)
    in_set: Structure | None = None
    flags: list[tuple[str, str]] = field(default_factory=list)
    replaces: str = ""

    @cached_property
    def solid(self) -> Solid:
        return Solid.of(self.structure.shape, self.grid)

    def flag(self, code: str, words: str) -> None:
        sentence = f"{self.structure.name} {words}."
        self.flags.append((code, sentence))
        self.doubts.insert(0, sentence)

    def inherit(self, others: Sequence["Piece"]) -> None:
        """Take on what is known of the structures that it is derived from."""
        doubts = _each_once(doubt for other in others for doubt in other.doubts)
        if doubts:
            self.flags.append(("source_flagged", f"{self.structure.name} has a flagged source. {' '.join(doubts)}"))
        self.doubts += doubts
        named = (n if ": " in n else f"{other.structure.name}: {n}" for other in others for n in other.notes)
        self.notes += _each_once(named)
        self.roots += dict.fromkeys(root for other in others for root in other.roots)

    @property
    def delivered(self) -> Structure:
        return replace(self.structure, note="\n".join([*(CHECK + doubt for doubt in self.doubts), *self.notes]))


def _each_once(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))


def apply_template(template: Template, given: Sources, use: Use = "new") -> dict[Entry, Piece]:
    """The entries that are delivered, in order.

    Args:
        use: "new" for a set of their own; "add" for a copy of the patient's set; "refresh" to bring that set up to
            date. An ROI that is drawn in it then stands for an entry that only selects, and what this program derived
            there is derived anew, unless someone has edited it.
    """
    deriver = Deriver(template, given)
    return deriver.run(partial(deriver.beside_the_set, use=use))


def report(pieces: Iterable[Piece]) -> None:
    """Log the flags and the notes."""
    pieces = list(pieces)
    for _, sentence in (flag for piece in pieces for flag in piece.flags):
        log.warning("%s", sentence)
    for piece in pieces:
        if piece.structure.recipe and piece.notes and not piece.in_set:
            log.info("%s: %s", piece.structure.name, " ".join(piece.notes))


class Deriver:
    def __init__(self, template: Template, given: Sources) -> None:
        self.template = template
        self.given = given
        self.done: dict[Entry, Piece] = {}
        self._pieces: dict[Structure, Piece] = {}

    def run(self, make: Callable[[Entry], Piece]) -> dict[Entry, Piece]:
        results = {}
        for entry in self.template.structures:
            results[entry] = make(entry)
            self.done.setdefault(entry, results[entry])
        kept = [e for e, piece in results.items() if e.deliver and not (e.optional and piece.unknown)]
        # A model's name for a structure leads to one ROI only.
        claimed = {entry.name.casefold() for entry in kept if not results[entry].structure.original_name}
        for piece in (results[entry] for entry in kept):
            former = piece.structure.original_name.casefold()
            if former in claimed:
                piece.structure = replace(piece.structure, original_name="")
            claimed.add(former)
        return {entry: results[entry] for entry in kept}

    def make(self, entry: Entry) -> Piece:
        return self._derive(entry) if entry.is_derived else self._select(entry)

    def beside_the_set(self, entry: Entry, use: Use) -> Piece:
        """As `make`, with regard to an ROI of the entry's name that is drawn in the patient's set."""
        held = self.held(entry, self.given.patients)
        earlier = [roi for roi in held if roi.ours and roi.recipe]
        if held and use == "refresh":
            would_be_twice = entry.is_made_of_namesake and held[0] in earlier
            if would_be_twice or not entry.is_derived:
                return self.as_it_is(held[0])
        piece = self.make(entry)
        if not held or not entry.is_derived:
            return piece
        if piece.unknown:
            return piece if entry.is_made_of_namesake and use != "refresh" else self._kept(entry, held[0], piece)
        if use == "new":
            return piece
        if use == "refresh" and earlier and not self._is_edited(earlier[-1]):
            piece.replaces = earlier[-1].name
        if piece.replaces != held[0].name:
            self._note_taken_name(entry, piece, held[0])
        return piece

    def _kept(self, entry: Entry, roi: Structure, failed: Piece) -> Piece:
        kept = self.as_it_is(roi)
        kept.structure = replace(_styled(kept.structure, entry), clinical=not roi.ours)
        kept.flag("not_derived", f"stays as it is in the patient's set, and is not derived anew: {failed.unknown}")
        return kept

    def _note_taken_name(self, entry: Entry, piece: Piece, roi: Structure) -> None:
        """Later entries go by the set's ROI if a person has surely shaped it: a target, or an edited structure."""
        is_edited = bool(roi.recipe) and self._is_edited(roi)
        is_target = not roi.recipe and TARGET.match(entry.name) and not entry.is_made_of_namesake
        reason = "was edited since it was derived" if is_edited else "is drawn already"
        piece.flags.append(("name_taken", f"{entry.name} {reason}. It is kept, and the new one gets a number."))
        if is_edited or is_target:
            self.done[entry] = self.as_it_is(roi)
            self.done[entry].notes = ["The one in the patient's set is used, not the new one."]
        else:
            piece.notes.append("This is not the one that was in the patient's set.")

    @staticmethod
    def held(entry: Entry, rois: Sequence[Structure]) -> list[Structure]:
        """The drawn ROIs that bear an entry's name, or did before they were shortened or numbered."""
        name = entry.name.casefold()
        drawn = [roi for roi in rois if not roi.shape.empty]
        own = [roi for roi in drawn if roi.name.casefold() == name]
        return own + [roi for roi in drawn if roi.original_name.casefold() == name and roi not in own]

    def as_it_is(self, roi: Structure) -> Piece:
        piece = self._piece(roi)
        return replace(piece, doubts=list(piece.doubts), flags=[])

    def _is_edited(self, roi: Structure) -> bool:
        recorded = RECORDED_VOLUME.search(roi.recipe)
        piece = self._piece(roi)
        if recorded is None or piece.unknown:
            return True
        return abs(piece.solid.volume_cc - float(recorded[1])) > EDITED_SHARE * float(recorded[1]) + 0.01

    def _select(self, entry: Entry) -> Piece:
        name = f"{PATIENT}:{entry.name}" if entry.is_blank else entry.parts[0]
        (source,) = self._find(name, entry)
        old = source.structure
        is_clinics = not old.ours and (not source.roots or old.shape.empty)
        cause = "is not derived" if old.recipe else source.unknown
        former = "" if is_clinics or old.recipe else old.original_name or old.name
        structure = replace(
            _styled(old, entry), original_name="" if former == entry.name else former, clinical=is_clinics
        )
        piece = replace(source, structure=structure, doubts=list(source.doubts), flags=[], replaces="")
        if old.name.casefold() != entry.name.casefold() and not (source.unknown and source.in_set):
            piece.in_set = None
        is_to_be_drawn = entry.is_blank or (entry.sources is None and TARGET.match(entry.name))
        if source.unknown and not (is_to_be_drawn and source.unknown in (MISSING, NOT_DRAWN)):
            piece.flag("source_missing", f"is left empty: {old.name} {cause}")
        elif source.doubts:
            piece.flags.append(("source_flagged", f"{entry.name} has a flagged source. {' '.join(source.doubts)}"))
        return piece

    def _derive(self, entry: Entry) -> Piece:
        found = {source: self._find(source, entry) for source in (*entry.parts, *entry.guides)}
        used = [piece for pieces in found.values() for piece in pieces]
        like = (
            used[0].structure if entry.is_made_of_namesake else Structure(entry.name, NO_SHAPE, kind=_kind(entry.name))
        )
        structure = Structure(
            entry.name,
            NO_SHAPE,
            like.color,
            like.kind,
            like.fma,
            ours=True,
            model="; ".join(_each_once(model for piece in used for model in piece.structure.model.split("; "))),
            recipe=in_words(entry, {source: [piece.structure.name for piece in found[source]] for source in found}),
        )
        piece = Piece(_styled(structure, entry), self.given.grid)
        levels = {entry.midline, *(cut.of for cut in (entry.cut_above, entry.cut_below) if cut)}
        causes = [cause for source in found for each in found[source] if (cause := _why_not(source, each, levels))]
        if causes:
            piece.unknown = " and ".join(_each_once(causes))
            piece.flag("source_missing", f"is left empty: {piece.unknown}")
            piece.roots = [root for each in used for root in each.roots]
            piece.structure = replace(piece.structure, ours=False, clinical=True)  # someone may now draw it by hand
            return piece

        shaped = take_steps(entry, {source: [each.solid for each in found[source]] for source in found})
        piece.solid = shaped.solid
        recipe = f"{structure.recipe}; {shaped.solid.volume_cc:.2f} cc"
        piece.structure = replace(piece.structure, shape=shaped.solid.contours(), recipe=recipe)
        piece.notes += shaped.notes
        for limit in shaped.limits:
            piece.flag("cut_off", limit)
        if shaped.solid.empty:
            piece.flag("empty", "is empty: its steps leave nothing")
        piece.inherit(used)
        for each in used:
            is_models = each.roots and not each.structure.recipe and not sources.is_outline(each.structure.name)
            if is_models and sources.of_patient(each.structure.name, self._drawn):
                piece.notes.append(f"{each.structure.name}: The model's is used, not the one in the patient's set.")
        return piece

    @cached_property
    def _drawn(self) -> list[Structure]:
        return [roi for roi in self.given.patients if not roi.shape.empty]

    def _find(self, source: str, entry: Entry) -> list[Piece]:
        """An earlier entry, or else a model's structure, or else the patient's. Only a pattern gives several."""
        earlier = self.template.entry_named(source, before=entry)
        if earlier:
            return [self.done[earlier]]
        owner, name = sources.split_owner(source, self.given.models)
        if "*" in name:
            return self._matching(name, entry) or [self._lacking(name, NO_MATCH)]
        drawn = sources.of_models(source, self.given.models)
        if drawn:
            return [self._piece(drawn[0]) if len(drawn) == 1 else self._lacking(name, SEVERAL)]
        rois = [] if owner not in ("", PATIENT) and self.given.models else self._of_patient(source, name, owner)
        has_contours = any(not roi.shape.empty or roi.name in self.given.unreadable for roi in rois)
        if sources.is_outline(name) and not has_contours and self.given.body and not entry.is_blank:
            return [self._outline]
        if len(rois) != 1:
            return [self._lacking(name, SEVERAL if has_contours else NOT_DRAWN if rois else MISSING)]
        return [self._piece(rois[0])]

    def _of_patient(self, source: str, name: str, owner: str) -> list[Structure]:
        """In a set that this template has made, a model's structure bears the name of the entry that selected it."""
        given = self.given
        renamed = [other.name for other in self.template.renaming(source)]
        names = [name] if owner == PATIENT else [*renamed, name] if owner else [name, *renamed, name.partition(":")[2]]
        found = (sources.of_patient(each, given.patients, given.unreadable) for each in names if each)
        return next(filter(None, found), [])

    def _matching(self, pattern: str, entry: Entry) -> list[Piece]:
        """The earlier entries and the patient's ROIs that fit, without those that wait to be drawn."""
        entries = [piece for other, piece in self.done.items() if sources.fits_pattern(other.name, pattern)]
        stood_for = [e for e in self.template.structures if e in self.done or not e.is_made_of_namesake]
        taken = {roi for other in stood_for for roi in self.held(other, self._drawn)}
        taken |= {piece.in_set for piece in entries if piece.in_set}
        rois = [roi for roi in self._drawn if roi not in taken and sources.fits_pattern(roi.name, pattern)]
        lost = [self._lacking(pattern, UNREADABLE) for n in self.given.unreadable if sources.fits_pattern(n, pattern)]
        known = [
            piece for piece in entries if not piece.structure.shape.empty or piece.unknown in (SEVERAL, OFF_SLICES)
        ]
        return [*known, *map(self._piece, rois), *lost]

    @cached_property
    def _outline(self) -> Piece:
        assert self.given.body
        return Piece(Structure("External", self.given.body(), kind="EXTERNAL", ours=True), self.given.grid)

    def _lacking(self, name: str, why: str) -> Piece:
        return Piece(Structure(name, NO_SHAPE, kind=_kind(name)), self.given.grid, why)

    def _piece(self, structure: Structure) -> Piece:
        if structure not in self._pieces:
            self._pieces[structure] = self._examine(structure)
        return self._pieces[structure]

    def _examine(self, structure: Structure) -> Piece:
        """A model's or the patient's structure as a source. Only this program's own remarks are taken over."""
        is_models = any(structure in model.structures for model in self.given.models)
        piece = Piece(structure, self.given.grid, roots=[structure] if is_models else [])
        if not is_models and structure not in self.given.patients:
            return replace(piece, unknown=UNREADABLE)
        piece.in_set = None if is_models else structure
        lines = structure.note.splitlines() if structure.ours or is_models else []
        piece.doubts = [line.removeprefix(CHECK) for line in lines if line.startswith(CHECK)]
        piece.notes = [line for line in lines if not line.startswith(CHECK)]
        if structure.shape.empty:
            was_looked_for = structure.ours and not structure.recipe
            piece.unknown = "" if was_looked_for else NOT_DRAWN
            piece.doubts = (piece.doubts or [f"{structure.name} is empty."]) if was_looked_for else []
        elif not is_models:
            _check_against_scan(piece)
            if self.given.rejected:
                piece.doubts.append("The patient's structure set was rejected.")
        return piece


def _check_against_scan(piece: Piece) -> None:
    name, shape = piece.structure.name, piece.structure.shape
    try:
        is_beyond = isinstance(shape, Contours) and not locate(shape.planes(piece.grid)[0], piece.grid)[2].all()
        is_empty = piece.solid.empty
    except InputError:
        is_beyond = is_empty = True
    if is_empty:
        piece.structure = replace(piece.structure, shape=NO_SHAPE)
        piece.unknown = OFF_SLICES
        return
    if is_beyond:
        piece.doubts.append(f"{name} has contours past the end of the scan, which are left out.")
    if piece.solid.skipped_slices and not piece.structure.ours:
        piece.doubts.append(f"{name} skips {piece.solid.skipped_slices} of its slices, which stay empty.")


def _why_not(source: str, piece: Piece, levels: Collection[str | None]) -> str:
    """Why nothing can be derived with a source, if so. An organ that a model did not find counts as nothing."""
    if piece.unknown:
        return f"{source} {'is not derived' if piece.structure.recipe else piece.unknown}"
    return f"{source} is empty" if source in levels and piece.solid.empty else ""


def _kind(name: str) -> str:
    return name[:3].upper() if name[:3].upper() in KINDS else "ORGAN"


def _styled(structure: Structure, entry: Entry) -> Structure:
    color, kind, fma = entry.color or structure.color, entry.kind or structure.kind, entry.fma or structure.fma
    return replace(structure, name=entry.name, color=color, kind=kind, fma=fma)
