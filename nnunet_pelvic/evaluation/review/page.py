"""Writing the review page and its key."""

import hashlib
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnunet_pelvic.errors import InputError, name_some, spoken
from nnunet_pelvic.evaluation.comparison import Comparison, Paths, as_paths, find_comparison
from nnunet_pelvic.evaluation.naming import case_labels, meaning
from nnunet_pelvic.evaluation.notes import NO_PREDICTION, warn
from nnunet_pelvic.evaluation.options import ReviewOptions
from nnunet_pelvic.evaluation.pages import structure_colors, write_page
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.redaction import Redactor
from nnunet_pelvic.evaluation.review.drawing import LEVELS_HU, Drawing, draw_case
from nnunet_pelvic.evaluation.review.key import REFERENCE, KeyRow, write_key
from nnunet_pelvic.evaluation.review.ratings import FORMAT_VERSION, SCALE, STAGES
from nnunet_pelvic.files import contains, output_file
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)

MAX_PAGE_MB = 400
IS_PAGE = contains("<title>Contour review, stage")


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


def review(
    reference: Path | str,
    predictions: Paths,
    output: Path | str,
    options: ReviewOptions | None = None,
    *,
    overwrite: bool = False,
    **changes: Any,
) -> Review:
    """Write a page for rating `predictions` on the CTs of `reference`; with none, the reference's own contours.

    Args:
        output: The HTML file, or a folder for ``review.html``. The key is written beside it.
        overwrite: Whether to replace an earlier page. Its key always stays.
        changes: Any of the `options` by itself, such as ``blind=True``.
    """
    options = replace(options or ReviewOptions(), **changes)
    page = Path(output) if Path(output).suffix.lower() in (".html", ".htm") else Path(output) / "review.html"
    if options.stage not in STAGES:
        raise InputError(
            f"There is no stage {options.stage}. Give 1 for uncorrected contours, or 2 for corrected ones."
        )
    paths = as_paths(predictions or ([reference] if options.suffixes else []))
    with output_file(page, IS_PAGE, inputs=[reference, *paths, *options.files], overwrite=overwrite) as partial:
        comparison = find_comparison(Path(reference), paths, options, bare=True)
        drawings, failed = _draw_all(_chosen(comparison, options.cases), comparison, blind=options.blind)
        cases, rows = _lay_out(drawings, comparison, blind=options.blind)
        # The same contours give the same page, so ratings in the browser survive writing it again; a new shuffle not.
        identity = "r" + hashlib.sha256(repr((options.stage, cases)).encode()).hexdigest()[:12]
        settings = {"id": identity, "stage": options.stage, "version": FORMAT_VERSION, "levels": LEVELS_HU.tolist()}
        content = {"settings": settings, "cases": cases, "scale": SCALE, "stages": STAGES, "blind": options.blind}
        write_page("review.html", partial, **content)
        key = write_key(page, [replace(row, review=identity) for row in rows])
    return Review(page, key, failed)


def _chosen(comparison: Comparison, cases: Sequence[str]) -> list[Pair]:
    warn([note for note in comparison.notes if note.kind != NO_PREDICTION or note.case in cases or not cases])
    pairs = {pair.reference.name: pair for pair in comparison.pairs if pair.predictions or not comparison.models}
    unknown = [case for case in cases if case not in pairs]
    if unknown:
        raise InputError(f"There is no case {name_some(unknown)} to show. Choose from {name_some(pairs, 20)}.")
    return [pair for name, pair in pairs.items() if name in cases or not cases]


def _draw_all(pairs: Sequence[Pair], comparison: Comparison, *, blind: bool) -> tuple[dict[str, Drawing], list[str]]:
    drawings: dict[str, Drawing] = {}
    failures = {}
    notes = []
    size = 0
    for pair, outcome in each(lambda pair: draw_case(pair, comparison, blind=blind), pairs, "Drawing"):
        case = pair.reference.name
        if isinstance(outcome, InputError):
            failures[case] = str(outcome)
            continue
        notes += outcome.notes
        if blind and not any(outcome.sets.values()):
            failures[case] = spoken(
                "It has no structure in two sets, so there is nothing to blind. Give the reference's contours and a "
                "prediction, or two predictions, or leave --blind out."
            )
            continue
        drawings[case] = outcome
        size += sum(map(len, outcome.picture["slices"]))
        if size * len(pairs) / len(drawings) > MAX_PAGE_MB * 2**20:
            raise InputError(
                f"A page with {len(pairs)} cases would pass the limit of {MAX_PAGE_MB} MB, which browsers cannot open. "
                f"Choose about {max(1, len(drawings) * MAX_PAGE_MB * 2**20 // size)} for each page, with --case."
            )
    warn(list(dict.fromkeys(notes)))
    if not drawings:
        case, cause = next(iter(failures.items()))
        raise InputError(f"No case can be shown. {case}: {cause}")
    for case, cause in failures.items():
        log.warning("%s is left out: %s", case, cause)
    return drawings, list(failures)


def _lay_out(
    drawings: Mapping[str, Drawing], comparison: Comparison, *, blind: bool
) -> tuple[list[dict[str, Any]], list[KeyRow]]:
    """The page's cases, and the key's rows."""
    names = {key: name for drawing in reversed(list(drawings.values())) for key, name in drawing.names.items()}
    protocol = comparison.aligner.protocol
    redact = Redactor(comparison.pairs, protocol)
    keys = sorted(names, key=lambda key: (meaning(names[key]) == meaning("External"), names[key].casefold()))
    colors = structure_colors(keys, protocol)
    unions = {spec.name for spec in protocol.structures if spec.union_of} if protocol else set()
    sources = {model.name: model.source for model in comparison.models}
    _warn_of_unshown(drawings, names, blind=blind)

    cases = []
    rows = []
    for case, label in case_labels(list(drawings)).items():
        drawing = drawings[case]
        order = [model for model in drawing.sets if blind or model != REFERENCE or not comparison.models]
        if blind:
            secrets.SystemRandom().shuffle(order)
        listed = [key for key in keys if _is_listed(key, drawing, drawings, blind=blind)]
        sets = []
        for number, model in enumerate(order):
            title = f"Set {chr(ord('A') + number)}" if blind else comparison.model_labels.get(model, "")
            title = title if blind or len(comparison.models) > 1 else ""
            missed = tuple(names[key] for key in keys if blind and key in _missed(drawing, model))
            rows.append(KeyRow("", label, title, case, model, sources.get(model, ""), missed))
            sets.append({"name": title, "outlines": [drawing.sets[model].get(key, {}) for key in listed]})
        guide = {} if REFERENCE in order else drawing.sets.get(REFERENCE, {})
        structures = [{"name": redact(names[key]), "color": colors[key], "union": key in unions} for key in listed]
        index = {"label": label, "structures": structures, "sets": [one["name"] for one in sets]}
        data = {**drawing.picture, "sets": sets, "reference": [guide.get(key, {}) for key in listed] if guide else []}
        cases.append({"index": index, "data": data})
    return cases, rows


def _is_listed(key: str, drawing: Drawing, page: Mapping[str, Drawing], *, blind: bool) -> bool:
    """A structure that a model lacks is listed, to be rated. On a blind page it would betray the model."""
    if any(key in outlines for outlines in drawing.sets.values()):
        return True
    if blind or key in drawing.absent or list(drawing.sets) == [REFERENCE]:
        return False
    return any(key in own for other in page.values() for own in other.has.values()) or REFERENCE not in drawing.sets


def _missed(drawing: Drawing, model: str) -> set[str]:
    """What the reference has and this set lacks; without a reference, what another set has."""
    expected = drawing.has.get(REFERENCE) or set().union(*drawing.has.values())
    return expected - drawing.has[model] - drawing.absent


def _warn_of_unshown(drawings: Mapping[str, Drawing], names: Mapping[str, str], *, blind: bool) -> None:
    unmatched = dict.fromkeys(roi for drawing in drawings.values() for roi in drawing.unmatched)
    if unmatched:
        log.warning("These ROIs match no structure of the protocol, and are not shown: %s.", name_some(unmatched, 20))
    drawn = {key for drawing in drawings.values() for own in drawing.has.values() for key in own}
    nowhere = [name for key, name in names.items() if key not in drawn]
    if nowhere:
        log.warning("No set of any case has a contour of %s.", name_some(nowhere, 20))
    for case, drawing in drawings.items() if blind else ():
        missed = {key for model in drawing.sets for key in _missed(drawing, model)}
        spare = {key for own in drawing.has.values() for key in own} - missed - {*next(iter(drawing.sets.values()))}
        if missed:
            listed = name_some(sorted(names[key] for key in missed), 20)
            log.warning("%s: not shown, as a model missed them; `evaluate` rates that 4: %s.", case, listed)
        if spare:
            listed = name_some(sorted(names[key] for key in spare), 20)
            log.warning("%s: not shown, as the reference has no such ROI: %s.", case, listed)
