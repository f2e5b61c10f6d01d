"""The offline page on which an oncologist rates contours."""

import base64
import hashlib
import io
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.evaluation.alignment import Aligner
from nnunet_pelvic.evaluation.naming import Naming, case_labels, meaning, model_labels
from nnunet_pelvic.evaluation.pages import Redactor, structure_colors, write_page
from nnunet_pelvic.evaluation.pairing import Pair, pair_cases
from nnunet_pelvic.evaluation.results import NO_PREDICTION
from nnunet_pelvic.evaluation.review.ratings import FORMAT_VERSION, KEY_SUFFIX, REFERENCE, SCALE, STAGES
from nnunet_pelvic.files import new_file, require_free
from nnunet_pelvic.geometry.grid import Box
from nnunet_pelvic.geometry.volume import AIR_HU, Mask
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.tables import write_table
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)

MAX_PAGE_MB = 400
MARGIN_MM = (30, 80, 80)
# The HU of each of a picture's 256 levels: 3 HU apart in soft tissue, and coarser in lung and bone.
LEVELS_HU = np.interp(np.arange(256), [0, 35, 201, 246, 255], [-1000, -200, 298, 1500, 3000]).round()


@dataclass(frozen=True)
class Review:
    """Attributes:
    page: To give to the observers.
    key: Says which case and model each label stands for. It names patients and unblinds: keep it from observers.
    failed: Cases that could not be shown.
    """

    page: Path
    key: Path
    failed: list[str]


@dataclass(frozen=True, eq=False)
class _Shown:
    """One case as the page has it; `sets` holds each model's outlines, by structure key and slice."""

    picture: dict[str, Any]
    sets: dict[str, dict[str, dict[int, list[list[float]]]]]
    names: dict[str, str]


def _png(plane: NDArray) -> str:
    buffer = io.BytesIO()
    middles = (LEVELS_HU[1:] + LEVELS_HU[:-1]) / 2
    Image.fromarray(np.searchsorted(middles, plane).astype(np.uint8)).save(buffer, "PNG", compress_level=3)
    return base64.b64encode(buffer.getvalue()).decode()


def _outlines(mask: Mask, box: Box) -> dict[int, list[list[float]]]:
    """Rings ``x, y, x, y, ...`` in the picture's pixels. All come from voxels, so their style betrays no source."""
    from contourpy import contour_generator

    corner = np.subtract(mask.start, [part.start for part in box])
    return {
        int(corner[0] + k): [
            (np.asarray(ring)[:-1] + corner[:0:-1] - 0.5).ravel().tolist()
            for ring in contour_generator(z=np.pad(plane, 1)).lines(0.5)
        ]
        for k, plane in enumerate(mask.voxels)
        if plane.any()
    }


def _show(pair: Pair, aligner: Aligner) -> _Shown:
    grid, reference, predicted, notes = aligner.read(pair)
    source = next((source for source in (pair.reference, *pair.predictions.values()) if source.has_ct), None)
    if notes or source is None:
        raise InputError(notes[0].detail if notes else f"{pair.reference.path} has no CT. Give the CT's folder first.")
    drawn = [structure for structures in predicted.values() for structure in structures] if predicted else reference
    names = {key: structure.name for structure in drawn if (key := aligner.key(structure.name))}
    names |= {name: name for name in aligner.protocol.names} if aligner.protocol else {}
    sets = {}
    for model, structures in {REFERENCE: reference, **predicted}.items():
        sets[model], doubts = aligner.rois(structures, grid, names, [structure.name for structure in drawn])
        for doubt in doubts:
            log.warning("%s: %s", pair.reference.name, doubt)
    rated = [rois for model, rois in sets.items() if model != REFERENCE or not predicted]
    names |= {key: key if aligner.protocol else roi.name for rois in rated for key, roi in rois.items()}
    masks = [(key, roi.mask) for rois in sets.values() for key, roi in rois.items() if key in names]
    if not masks:
        raise InputError(f"{pair.reference.path} has no contours to rate. Check the protocol, or give a prediction.")
    box = Mask.union([mask for _, mask in masks]).padded_box(MARGIN_MM)
    ct = source.ct().on(grid, outside=AIR_HU).crop(box)
    picture = {"slices": [_png(plane) for plane in ct.array], "shape": ct.grid.shape, "spacing": grid.spacing}
    outlines = {m: {k: _outlines(roi.mask, box) for k, roi in rois.items() if k in names} for m, rois in sets.items()}
    return _Shown(picture, outlines, names)


def review(
    reference: Path | str,
    predictions: Sequence[Path | str],
    output: Path | str,
    *,
    protocol: Protocol | Path | str | None = None,
    names: Sequence[str] = (),
    suffixes: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
    pseudonyms: Path | None = None,
    structure_set: str | None = None,
    cases: Sequence[str] = (),
    stage: int = 1,
    blind: bool = False,
    overwrite: bool = False,
) -> Review:
    """Write a page for rating `predictions` on the CTs of `reference`; with none, the reference's own contours.

    The first options are those of `evaluate`.

    Args:
        output: The HTML file, or a folder for ``review.html``. The key is written beside it.
        cases: The names of the cases to show; by default all that have a prediction.
        stage: 1 for uncorrected contours, 2 for corrected ones.
        blind: Rate the reference too, with the sets of each case under shuffled letters.
    """
    page = Path(output) if Path(output).suffix.lower() in (".html", ".htm") else Path(output) / "review.html"
    key = page.with_name(page.stem + KEY_SUFFIX)
    if stage not in STAGES:
        raise InputError(f"There is no stage {stage}. Give 1 for uncorrected contours, or 2 for corrected ones.")
    for path in (page, key):
        require_free(path, overwrite=overwrite)
    rules = None if protocol is None else load_protocol(protocol)
    paths = [Path(path) for path in predictions or ([reference] if suffixes else [])]
    pairing = pair_cases(
        Path(reference),
        paths,
        names=names,
        suffixes=suffixes,
        pseudonyms=pseudonyms,
        structure_set=structure_set,
        bare=True,
    )
    for note in pairing.notes:
        if note.kind != NO_PREDICTION or note.case in cases or not cases:
            log.warning("%s", note)
    pairs = {pair.reference.name: pair for pair in pairing.pairs if pair.predictions or not paths}
    if unknown := [case for case in cases if case not in pairs]:
        raise InputError(f"There is no case {name_some(unknown)} to show. Choose from {name_some(pairs, 20)}.")
    chosen = [pair for name, pair in pairs.items() if name in cases or not cases]
    shown, failed = _show_all(chosen, Aligner(pairing.suffixes, Naming(suffixes, aliases or {}), rules))

    labels = model_labels(list(pairing.suffixes), chosen=bool(names or (suffixes and len(paths) == 1)))
    content, rows = _lay_out(shown, labels, Redactor(pairs[name].reference for name in shown), blind=blind)
    # The same contours give the same page, so ratings in the browser survive writing it again; a new shuffle does not.
    identity = "r" + hashlib.sha256(repr((stage, content)).encode()).hexdigest()[:12]
    settings = {"id": identity, "stage": stage, "version": FORMAT_VERSION, "levels": LEVELS_HU.tolist()}
    with new_file(page, overwrite=overwrite) as partial:
        write_page("review.html", partial, settings=settings, cases=content, scale=SCALE, stages=STAGES, blind=blind)
        stamped = [{"review": identity, **row, "format_version": FORMAT_VERSION} for row in rows]
        write_table(key, stamped, overwrite=overwrite)
    return Review(page, key, failed)


def _show_all(pairs: Sequence[Pair], aligner: Aligner) -> tuple[dict[str, _Shown], list[str]]:
    shown, failures, size = {}, {}, 0
    for pair, outcome in each(lambda pair: _show(pair, aligner), pairs, "Drawing"):
        if isinstance(outcome, InputError):
            failures[pair.reference.name] = outcome
            continue
        shown[pair.reference.name] = outcome
        size += sum(map(len, outcome.picture["slices"]))
        if size * len(pairs) / len(shown) > MAX_PAGE_MB * 2**20:
            raise InputError(
                f"A page with {len(pairs)} cases would pass the limit of {MAX_PAGE_MB} MB, which browsers cannot open. "
                f"Choose about {max(1, len(shown) * MAX_PAGE_MB * 2**20 // size)} for each page, with --case."
            )
    if not shown:
        raise InputError(f"No case can be shown. {next(iter(failures.values()))}")
    for name, error in failures.items():
        log.warning("%s is left out: %s", name, error)
    return shown, list(failures)


def _lay_out(
    shown: Mapping[str, _Shown], models: Mapping[str, str], redact: Redactor, *, blind: bool
) -> tuple[list[dict[str, Any]], list[dict[str, str]]]:
    """The page's cases, and the key's rows. A structure that a model lacks is listed all the same, to be rated."""
    titles = {key: redact(name) for case in reversed(list(shown.values())) for key, name in case.names.items()}
    drawn = {key for case in shown.values() for m in models or [REFERENCE] for key in case.sets[m]}
    keys = sorted(drawn, key=lambda key: (meaning(titles[key]) == meaning("External"), titles[key].casefold()))
    colors = structure_colors(keys)
    content, rows = [], []
    for name, label in case_labels(list(shown)).items():
        case = shown[name]
        order = [*models, REFERENCE] if not models or (blind and case.sets[REFERENCE]) else list(models)
        # Blind, only what the reference has is listed: a gap in one set alone would give that set away.
        listed = [key for key in keys if REFERENCE not in order or key in case.sets[REFERENCE]]
        if blind:
            secrets.SystemRandom().shuffle(order)
        sets = []
        for number, model in enumerate(order):
            letter = "" if len(order) == 1 else f"Set {chr(ord('A') + number)}" if blind else models[model]
            rows.append({"label": label, "set": letter, "case": name, "model": model})
            sets.append({"name": letter, "outlines": [case.sets[model].get(key, {}) for key in listed]})
        guide = [case.sets[REFERENCE].get(key, {}) for key in listed] if models and not blind else []
        structures = [{"name": titles[key], "color": colors[key]} for key in listed]
        index = {"label": label, "structures": structures, "sets": [one["name"] for one in sets]}
        content.append({"index": index, "data": {**case.picture, "sets": sets, "reference": guide}})
    return content, rows
