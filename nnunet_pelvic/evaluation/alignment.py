"""One case's reference and predictions as masks on one grid, structure against structure."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.naming import Naming, by_meaning, choose, meaning
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.results import BAD_PREDICTION, DOUBT, NOT_IN_REFERENCE, Note
from nnunet_pelvic.evaluation.scoring_grid import grid_without_scan, require_same_place
from nnunet_pelvic.evaluation.sources import scan_grid
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.annotation import annotated_ranges
from nnunet_pelvic.structures.matching import match_name, protocol_masks
from nnunet_pelvic.structures.protocol import Protocol


@dataclass(frozen=True, eq=False)
class Roi:
    """Attributes:
    name: Its own name; empty for a union that was built from its parts.
    shape: As it was drawn, which is what a DVH is computed from.
    """

    name: str
    mask: Mask
    shape: Contours | Mask

    def between(self, first: float, last: float) -> "Roi":
        """Only the part on these slices, both included."""
        mask, grid = self.mask, self.mask.grid
        slices = np.arange(len(mask.voxels)) + mask.start[0]
        kept = (slices >= first) & (slices <= last)
        if kept.all():
            return self
        mask = Mask.from_array(mask.voxels & kept[:, None, None], grid, mask.start)
        if isinstance(self.shape, Mask):
            return Roi(self.name, mask, mask)
        polygons = (p for p in self.shape.polygons if first - 0.5 <= grid.to_index(p[0])[0] < last + 0.5)
        return Roi(self.name, mask, Contours(tuple(polygons)))


@dataclass(eq=False)
class Aligned:
    """Structures go by a key: the protocol's name, or else the `meaning` of their own.

    Attributes:
        reference: The structures to score, none of them empty.
        predicted: By model. A structure that is absent was missed.
        offered: What the predictions have an ROI for, be it empty.
        unused: The reference's other ROIs that have contours, by name, each with its key.
    """

    grid: Grid
    reference: dict[str, Roi] = field(default_factory=dict)
    predicted: dict[str, dict[str, Roi]] = field(default_factory=dict)
    offered: set[str] = field(default_factory=set)
    unused: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class Aligner:
    """Attributes:
    suffixes: For each model, the ending of its ROIs' names.
    wanted: Keys to score even if this case's predictions have no ROI for them.
    """

    suffixes: Mapping[str, str]
    naming: Naming
    protocol: Protocol | None = None
    wanted: Collection[str] = ()

    def key(self, name: str) -> str:
        return (match_name(name, self.protocol) or "") if self.protocol else meaning(name)

    def read(self, pair: Pair) -> tuple[Grid, list[Structure], dict[str, list[Structure]], list[Note]]:
        """The grid and each side's ROIs. A prediction that cannot be used has none, and a note says why."""
        read = {pair.reference: pair.reference.structures()}
        reference = self.naming.reference(read[pair.reference])
        scan, predicted, notes = scan_grid(pair.reference), {}, []
        for model, suffix in self.suffixes.items():
            predicted[model] = list[Structure]()
            if (source := pair.predictions.get(model)) is None:
                continue
            try:
                if source not in read:
                    read[source] = source.structures()
                structures = self.naming.prediction(read[source], suffix)
                if scan:
                    require_same_place(scan, [structure.shape for structure in structures])
                predicted[model] = structures
            except InputError as error:
                notes.append(Note(BAD_PREDICTION, f"{source.path}: {error}", pair.reference.name, model))
        drawn = [structure.shape for structure in reference if not structure.shape.empty]
        if not drawn and not scan:
            raise InputError(f"{pair.reference.path} holds no contours. Give the reference with its structures.")
        if scan is None and isinstance(drawn[0], Contours):
            scan = next((grid for source in read if (grid := scan_grid(source))), None)
        grid = scan or grid_without_scan(drawn, [s.shape for structures in predicted.values() for s in structures])
        return grid, reference, predicted, notes

    def __call__(self, pair: Pair) -> Aligned:
        grid, reference, predicted, notes = self.read(pair)
        case = pair.reference.name
        aligned = Aligned(grid, notes=notes)
        aligned.offered = {self.key(s.name) for structures in predicted.values() for s in structures} - {""}
        wanted = aligned.offered | {*self.wanted, *(self.protocol.names if self.protocol else ())}
        named = {s.name for structures in predicted.values() for s in structures}
        aligned.reference, doubts = self.rois(reference, grid, wanted, named)
        notes += [Note(DOUBT, doubt, case) for doubt in doubts]
        used = {roi.name for roi in aligned.reference.values()}
        aligned.unused = {s.name: self.key(s.name) for s in reference if not s.shape.empty and s.name not in used}
        keys = {self.key(roi.name) if roi.name else key for key, roi in aligned.reference.items()}
        for model, structures in predicted.items():
            try:
                aligned.predicted[model], doubts = self.rois(structures, grid, keys, used)
                notes += [Note(DOUBT, doubt, case, model) for doubt in doubts]
                spare = (s.name for s in structures if not s.shape.empty and self.key(s.name) not in keys)
                notes += [Note(NOT_IN_REFERENCE, name, case, model) for name in spare]
            except InputError as error:
                aligned.predicted[model] = {}
                notes.append(Note(BAD_PREDICTION, str(error), case, model))
        if self.protocol:
            _clip(aligned, self.protocol)
        else:
            _pair_namesakes(aligned, predicted)
        return aligned

    def rois(
        self, structures: Sequence[Structure], grid: Grid, wanted: Collection[str], others: Collection[str] = ()
    ) -> tuple[dict[str, Roi], list[str]]:
        """The wanted structures that have voxels, and any doubts. The other side's ROI names break ties."""
        if self.protocol:
            outline = any(spec.outline and spec.name in wanted for spec in self.protocol.structures)
            found = protocol_masks(structures, self.protocol, grid, outline=outline)
            rois = {}
            for name, mask in found.masks.items():
                own, union = found.chosen.get(name), self.protocol[name].union_of
                rois[name] = Roi(own.name if own else "", mask, own.shape if own and not union else mask)
            return rois, list(found.notes)
        rois, doubts = {}, []
        for key, group in by_meaning(structures).items():
            if key not in wanted:
                continue
            chosen = choose(group, others)
            if not chosen and len(names := [repr(s.name) for s in group if not s.shape.empty]) > 1:
                doubts.append(f"The ROIs {' and '.join(names)} mean the same, so none is used. Give a protocol (-p).")
            for structure in chosen:
                if not (mask := structure.shape.on(grid)).empty:
                    rois[key if len(chosen) == 1 else f"={structure.name}"] = Roi(structure.name, mask, structure.shape)
        return rois, doubts


def _pair_namesakes(aligned: Aligned, predicted: Mapping[str, Sequence[Structure]]) -> None:
    """Where the reference has several ROIs of one meaning, each stands against the ROI of exactly its name."""
    for model in predicted:
        rois = aligned.predicted[model]
        rois |= {f"={roi.name}": roi for roi in rois.values()}
        aligned.predicted[model] = {key: rois[key] for key in aligned.reference if key in rois}


def _clip(aligned: Aligned, protocol: Protocol) -> None:
    """Beyond the reference's open ends nobody contoured, so nothing there is scored."""
    extents = {name: (roi.mask.box[0].start, roi.mask.box[0].stop - 1) for name, roi in aligned.reference.items()}
    ranges = annotated_ranges(protocol, extents, [name for name in protocol.names if name not in extents])
    for rois in (aligned.reference, *aligned.predicted.values()):
        for name in list(rois):
            rois[name] = rois[name].between(*ranges.get(name, (-math.inf, math.inf)))
            if rois[name].mask.empty:
                del rois[name]
