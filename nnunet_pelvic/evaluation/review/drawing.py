"""One case as the review page has it: the CT's slices, and each contour set's outlines."""

import base64
import io
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from contourpy import contour_generator
from numpy.typing import NDArray
from PIL import Image

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.label_file import LabelCase
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation import notes as kinds
from nnunet_pelvic.evaluation.alignment import NAMESAKE, Aligner, Roi
from nnunet_pelvic.evaluation.comparison import Comparison
from nnunet_pelvic.evaluation.naming import meaning
from nnunet_pelvic.evaluation.notes import Note
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.review.blinding import disguised, usual_open_ends
from nnunet_pelvic.evaluation.review.key import REFERENCE
from nnunet_pelvic.evaluation.sides import Sides, read_sides
from nnunet_pelvic.geometry.grid import Box
from nnunet_pelvic.geometry.volume import AIR_HU, Mask
from nnunet_pelvic.structures.names import could_be_organ

MARGIN_MM = (30, 80, 80)
# The HU of each of a picture's 256 levels: 3 HU apart in soft tissue, and coarser in lung and bone.
LEVELS_HU = np.interp(np.arange(256), [0, 35, 201, 246, 255], [-1000, -200, 298, 1500, 3000]).round()

Outlines = dict[int, list[list[float]]]  # by slice, rings x, y, x, y, ... in the picture's pixels


@dataclass(frozen=True, eq=False, repr=False)
class Drawing:
    """Structures go by their keys.

    Attributes:
        sets: The outlines of each model, and of the reference if it has any.
        names: The structures that this case's contours should have, or do have.
        has: Which of them each set has, be they shown or not.
        absent: The organs that the patient lacks.
        unmatched: The ROIs to be rated that mean no structure of the protocol.
    """

    picture: dict[str, Any]
    sets: dict[str, dict[str, Outlines]]
    names: dict[str, str]
    has: dict[str, set[str]]
    absent: set[str]
    unmatched: list[str]
    notes: list[Note]


def draw_case(pair: Pair, comparison: Comparison, *, blind: bool) -> Drawing:
    """With `blind`, only the structures that every set has are drawn, in a form that betrays no set."""
    aligner = comparison.aligner
    sides = _read(pair, aligner)
    rated = [s for structures in sides.predicted.values() for s in structures] if sides.predicted else sides.reference
    names = {aligner.key(structure.name): structure.name for structure in rated}
    if not comparison.all_protocols_known:  # then any organ of the reference may be one that the model missed
        organs = (s for s in sides.reference if could_be_organ(s.name) and not s.shape.empty)
        names = {aligner.key(structure.name): structure.name for structure in organs} | names
    names |= {name: name for name in (aligner.protocol.names if aligner.protocol else ())}
    names.pop("", None)
    absent = aligner.absent(pair, sides)

    sets: dict[str, dict[str, Roi]] = {}
    notes = list(sides.notes)
    for model, structures in {REFERENCE: sides.reference, **sides.predicted}.items():
        rois, doubts = aligner.rois(structures, sides.grid, names, [structure.name for structure in rated], absent)
        notes += [Note(kinds.DOUBT, doubt, pair.reference.name) for doubt in doubts]
        names |= {key: roi.name for key, roi in rois.items() if key.startswith(NAMESAKE)}
        if rois or model in pair.predictions:
            sets[model] = {key: roi for key, roi in rois.items() if key in names}
    masks = [roi.mask for rois in sets.values() for roi in rois.values()]
    if not masks:
        raise InputError(f"{pair.reference.path} has no contours to rate. Check the protocol, or give a prediction.")

    box = Mask.union(masks).padded_box(MARGIN_MM)
    outlines = _blind_outlines(sets, names, aligner, box) if blind else _plain_outlines(sets, box)
    unmatched = [s.original_name for s in rated if not s.shape.empty and not aligner.key(s.name)]
    has = {model: set(rois) for model, rois in sets.items()}
    return Drawing(_picture(pair, sides, box), outlines, names, has, absent, unmatched, notes)


def _read(pair: Pair, aligner: Aligner) -> Sides:
    """Predictions as they would be delivered, and the reference only if it can stand as one."""
    with_ct = next((source for source in (pair.reference, *pair.predictions.values()) if source.has_ct), None)
    if with_ct is None:
        raise InputError(f"{pair.reference.path} has no CT. Give the CT's folder first.")

    def delivered(source: CaseSource) -> Sequence[Structure]:
        if not isinstance(source, LabelCase):
            return source.structures()
        from nnunet_pelvic.inference.label_files import as_delivered

        return as_delivered(source.structures(), source.path, with_ct, force=True)

    sides = read_sides(pair, aligner.suffixes, aligner.naming, aligner.key, aligner.receiver, delivered)
    for note in sides.notes:
        if note.kind == kinds.BAD_PREDICTION:
            raise InputError(note.detail)
    no_reference = (kinds.REJECTED, kinds.UNREVIEWED)
    if not sides.predicted:  # its own contours are to be rated, whoever drew them
        sides.reference = [structure for structure in sides.reference if structure.ours] or sides.reference
        sides.notes = [note for note in sides.notes if note.kind != kinds.UNREVIEWED]
    elif any(note.kind in no_reference for note in sides.notes):
        sides.reference = []
    return sides


def _picture(pair: Pair, sides: Sides, box: Box) -> dict[str, Any]:
    ct = pair.ct()
    assert ct
    shown = ct.on(sides.grid, outside=AIR_HU).crop(box)
    edges = np.concatenate([[0], np.cumsum(sides.grid.thicknesses[box[0]])])
    slices = [_png(plane) for plane in shown.array]
    return {
        "slices": slices,
        "shape": shown.grid.shape,
        "spacing": sides.grid.spacing,
        "edges": edges.round(2).tolist(),
    }


def _png(plane: NDArray) -> str:
    buffer = io.BytesIO()
    middles = (LEVELS_HU[1:] + LEVELS_HU[:-1]) / 2
    Image.fromarray(np.searchsorted(middles, plane).astype(np.uint8)).save(buffer, "PNG", compress_level=3)
    return base64.b64encode(buffer.getvalue()).decode()


def _plain_outlines(sets: Mapping[str, Mapping[str, Roi]], box: Box) -> dict[str, dict[str, Outlines]]:
    return {
        model: {key: _outlines(roi.mask.voxels - np.float32(0.5), roi.mask.box, box) for key, roi in rois.items()}
        for model, rois in sets.items()
    }


def _blind_outlines(
    sets: Mapping[str, Mapping[str, Roi]], names: Mapping[str, str], aligner: Aligner, box: Box
) -> dict[str, dict[str, Outlines]]:
    declared = {spec.name: spec.open_ends for spec in aligner.protocol.structures} if aligner.protocol else {}
    outlines: dict[str, dict[str, Outlines]] = {model: {} for model in sets}
    for key, name in names.items():
        if len(sets) < 2 or not all(key in rois for rois in sets.values()):
            continue
        open_ends = declared[key] if key in declared else usual_open_ends().get(meaning(name), ())
        fields, own = disguised({model: sets[model][key].mask for model in sets}, open_ends, secrets.SystemRandom())
        for model, field in fields.items():
            outlines[model][key] = _outlines(field, own, box)
    return outlines


def _outlines(field: NDArray, own: Box, picture: Box) -> Outlines:
    """Where a field on the box `own` turns positive."""
    first, row, column = (a.start - b.start for a, b in zip(own, picture, strict=True))
    corner = np.array([column, row]) - 0.5
    outlines = {}
    for k, plane in enumerate(field, first):
        if plane.max() > 0:
            rings = contour_generator(z=np.pad(plane, 1, constant_values=-0.5)).lines(0)
            outlines[k] = [(np.asarray(ring)[:-1] + corner).round(2).ravel().tolist() for ring in rings]
    return outlines
