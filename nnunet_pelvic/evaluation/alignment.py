"""One case's reference and predictions as masks on one grid, structure against structure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.absence import lacking
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.naming import Naming, by_meaning, choose, meaning
from nnunet_pelvic.evaluation.notes import BAD_PREDICTION, DOUBT, NOT_IN_REFERENCE, Note
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.sides import Receiver, Sides, read_sides
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.annotation import EVERYWHERE, annotated_ranges
from nnunet_pelvic.structures.matching import match_name, protocol_masks
from nnunet_pelvic.structures.protocol import Protocol

NAMESAKE = "="  # begins the key of an ROI that shares its meaning with another, and so goes by its exact name


@dataclass(frozen=True, eq=False)
class Roi:
    """Attributes:
    name: What it is treated as; empty for a union that was built from its parts.
    written: Its name in its file, likewise.
    shape: As it was drawn, which is what a DVH is computed from.
    whole: Its mask before any clipping.
    """

    name: str
    written: str
    mask: Mask
    shape: Contours | Mask
    whole: Mask

    @classmethod
    def of(cls, structure: Structure | None, mask: Mask, *, union: bool = False) -> "Roi":
        if structure is None:
            return cls("", "", mask, mask, mask)
        return cls(structure.name, structure.original_name, mask, mask if union else structure.shape, mask)

    def between(self, first: float, last: float) -> "Roi":
        """Only the part on these slices, both included."""
        mask = self.mask.between(first, last)
        if mask is self.mask:
            return self
        if isinstance(self.shape, Mask):
            return replace(self, mask=mask, shape=mask)
        polygons = (p for p in self.shape.polygons if first - 0.5 <= mask.grid.to_index(p[0])[0] < last + 0.5)
        return replace(self, mask=mask, shape=Contours(tuple(polygons)))


@dataclass(eq=False)
class Aligned:
    """Structures go by a key: the protocol's name, or else the `meaning` of their own.

    Attributes:
        reference: The structures to score, none of them empty.
        predicted: By model. A structure of the reference that is not here was missed.
        absent: The organs that the patient lacks. Any prediction of them is false.
        offered: What the predictions have an ROI for, be it empty.
        unused: The reference's other ROIs that have contours, by name, each with its key.
    """

    grid: Grid
    reference: dict[str, Roi] = field(default_factory=dict)
    predicted: dict[str, dict[str, Roi]] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)
    offered: set[str] = field(default_factory=set)
    unused: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class Aligner:
    """Attributes:
    suffixes: For each model, the ending of its ROIs' names.
    protocol_only: Whether an ROI that the protocol lacks is left out. Otherwise it goes by its meaning.
    wanted: Keys to score even if this case's predictions have no ROI for them.
    """

    suffixes: Mapping[str, str]
    naming: Naming
    protocol: Protocol | None = None
    protocol_only: bool = False
    wanted: Collection[str] = ()
    receiver: Receiver | None = None

    def key(self, name: str) -> str:
        """Empty for an ROI that is left out."""
        return self._in_protocol(name) or ("" if self.protocol_only else meaning(name))

    def _in_protocol(self, name: str) -> str | None:
        return match_name(name, self.protocol) if self.protocol else None

    def absent(self, pair: Pair, sides: Sides) -> set[str]:
        """The keys of the organs that the patient lacks."""
        names = {*lacking(pair.reference, sides.reference, self.protocol, pair.stated)}
        if not self.protocol_only:
            names |= {*lacking(pair.reference, sides.reference, None, pair.stated), *pair.stated.absent}
        unknown = {self.key(name) for name in pair.reference.unreadable()}
        drawn = {self.key(structure.name) for structure in sides.reference if not structure.shape.empty}
        return {self.key(name) for name in names} - unknown - drawn - {""}

    def __call__(self, pair: Pair) -> Aligned:
        sides = read_sides(pair, self.suffixes, self.naming, self.key, self.receiver)
        case = pair.reference.name
        aligned = Aligned(sides.grid, absent=self.absent(pair, sides), notes=sides.notes)
        predicted_names = {s.name for structures in sides.predicted.values() for s in structures}
        aligned.offered = {self.key(name) for name in predicted_names} - {""}
        wanted = {*aligned.offered, *self.wanted, *(self.protocol.names if self.protocol else ())}
        aligned.reference, doubts = self.rois(sides.reference, sides.grid, wanted, predicted_names, aligned.absent)
        aligned.notes += [Note(DOUBT, doubt, case) for doubt in doubts]
        used = {roi.name for roi in aligned.reference.values()}
        spare = (s for s in sides.reference if not s.shape.empty and s.name not in used)
        aligned.unused = {s.original_name: self.key(s.name) for s in spare}
        for model, structures in sides.predicted.items():
            try:
                aligned.predicted[model] = self._against(aligned, structures, case, model)
            except InputError as error:
                aligned.predicted[model] = {}
                aligned.notes.append(Note(BAD_PREDICTION, str(error), case, model))
        if self.protocol:
            _clip(aligned, self.protocol)
        return aligned

    def _against(self, aligned: Aligned, structures: Sequence[Structure], case: str, model: str) -> dict[str, Roi]:
        """One model's ROIs under the keys of the reference's, and of the absent organs."""
        keys = {self.key(roi.name) if roi.name else key for key, roi in aligned.reference.items()} | aligned.absent
        names = {roi.name for roi in aligned.reference.values()}
        rois, doubts = self.rois(structures, aligned.grid, keys, names, aligned.absent)
        spare = (s.original_name for s in structures if not s.shape.empty and self.key(s.name) not in keys)
        aligned.notes += [Note(DOUBT, doubt, case, model) for doubt in doubts]
        aligned.notes += [Note(NOT_IN_REFERENCE, name, case, model) for name in spare]
        rois |= {NAMESAKE + roi.name: roi for roi in rois.values()}
        return {key: rois[key] for key in (*aligned.reference, *sorted(aligned.absent)) if key in rois}

    def rois(
        self,
        structures: Sequence[Structure],
        grid: Grid,
        wanted: Collection[str],
        others: Collection[str] = (),
        absent: Collection[str] = (),
    ) -> tuple[dict[str, Roi], list[str]]:
        """The wanted structures that have voxels, and any doubts. The other side's ROI names break ties."""
        rois: dict[str, Roi] = {}
        doubts: list[str] = []
        if self.protocol:
            outline = any(spec.outline and spec.name in wanted for spec in self.protocol.structures)
            found = protocol_masks(structures, self.protocol, grid, outline=outline, absent=absent)
            doubts += found.notes
            for name, mask in found.masks.items():
                rois[name] = Roi.of(found.chosen.get(name), mask, union=bool(self.protocol[name].union_of))
        rest = [] if self.protocol_only else [s for s in structures if not self._in_protocol(s.name)]
        for key, group in by_meaning(rest).items():
            if key not in wanted:
                continue
            chosen = choose(group, others)
            rivals = [repr(structure.name) for structure in group if not structure.shape.empty]
            if rivals and not chosen:
                doubts.append(f"The ROIs {' and '.join(rivals)} mean the same, so none is used. Give a protocol (-p).")
            for structure in chosen:
                mask = structure.shape.on(grid)
                if not mask.empty:
                    rois.setdefault(key if len(chosen) == 1 else NAMESAKE + structure.name, Roi.of(structure, mask))
        return rois, doubts


def _clip(aligned: Aligned, protocol: Protocol) -> None:
    """Beyond the reference's open ends nobody contoured, so nothing there is scored."""
    extents = {name: (roi.mask.box[0].start, roi.mask.box[0].stop - 1) for name, roi in aligned.reference.items()}
    unknown = [name for name in protocol.names if name not in extents]
    ranges = annotated_ranges(protocol, extents, unknown, aligned.absent)
    for rois in (aligned.reference, *aligned.predicted.values()):
        for name in list(rois):
            rois[name] = rois[name].between(*ranges.get(name, EVERYWHERE))
            if rois[name].mask.empty:
                del rois[name]
