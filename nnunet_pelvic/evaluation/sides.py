"""One case as it is read: which ROIs are the reference's, which are each model's, and on which grid they meet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.absence import recorded_case
from nnunet_pelvic.cohort.cohort_table import EVERYTHING
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.evaluation.naming import Naming
from nnunet_pelvic.evaluation.notes import BAD_PREDICTION, BAD_ROI, DOUBT, REJECTED, UNREVIEWED, Note
from nnunet_pelvic.evaluation.origin import is_predicted_labels
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.evaluation.scans import Scans
from nnunet_pelvic.evaluation.scoring_grid import grid_without_scan
from nnunet_pelvic.geometry.belonging import require_on_scan
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.structures.received import as_received
from nnunet_pelvic.structures.template import Template


@dataclass(eq=False)
class Sides:
    """The ROIs bear the names that they are treated as, and have those of their files as `original_name`.

    Attributes:
        predicted: By model. A prediction that is missing or cannot be used has no ROIs.
    """

    grid: Grid
    reference: list[Structure]
    predicted: dict[str, list[Structure]]
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class Receiver:
    """Makes of both sides what a clinic receives. `protocol` is the models' own."""

    template: Template
    protocol: Protocol | None

    def __call__(self, pair: Pair, sides: Sides) -> Sides:
        receive = partial(as_received, self.template, grid=sides.grid, ct=cache(pair.ct), protocol=self.protocol)
        reference, failures = receive(sides.reference)
        notes = [Note(DOUBT, f"In the reference, {failure}", pair.reference.name) for failure in failures]
        predicted = {}
        for model, structures in sides.predicted.items():
            predicted[model], own = receive(structures, patients=sides.reference) if structures else ([], [])
            notes += [Note(DOUBT, failure, pair.reference.name, model) for failure in own if failure not in failures]
        return Sides(sides.grid, reference, predicted, sides.notes + notes)


def read_sides(
    pair: Pair,
    suffixes: Mapping[str, str],
    naming: Naming,
    key: Callable[[str], str],
    receiver: Receiver | None = None,
    read_prediction: Callable[[CaseSource], Sequence[Structure]] = lambda source: source.structures(),
) -> Sides:
    """Read a case. `suffixes` has each model's ending, and ROIs with one `key` stand for one structure."""
    case = pair.reference.name
    read: dict[CaseSource, Sequence[Structure]] = {pair.reference: pair.reference.structures()}
    scan = pair.reference.scan_grid()
    scans = Scans(pair)
    predicted: dict[str, list[Structure]] = {model: [] for model in suffixes}
    notes = []
    for model, source in pair.predictions.items():
        try:
            if pair.origins[model].damage:
                raise InputError(pair.origins[model].damage)
            scans.require_same_patient(model)
            if source not in read:
                read[source] = read_prediction(source)
            structures = naming.prediction(read[source], suffixes[model])
            if scan:
                require_on_scan([structure.shape for structure in structures], scan, "A mask")
            notes += scans.training_notes(model)
            predicted[model] = structures
        except InputError as error:
            notes.append(Note(BAD_PREDICTION, f"{source.path}: {error}", case, model))

    offered = {key(structure.name) for structures in predicted.values() for structure in structures} - {""}
    reference, doubts = _believed(pair, naming.reference(read[pair.reference]), lambda name: key(name) in offered)
    notes += doubts
    notes += _unreadable(pair.reference, naming.reference, lambda name: key(name) in offered, case)
    expected = {key(structure.name) for structure in reference} - {""}
    for model, source in pair.predictions.items():
        if source in read:
            select = partial(naming.prediction, suffix=suffixes[model])
            notes += _unreadable(source, select, lambda name: key(name) in expected, case, model)
    shapes = [structure.shape for structures in predicted.values() for structure in structures]
    room_mm = receiver.template.reach_mm if receiver else 0
    sides = Sides(scan or _grid_of_shapes(pair, reference, shapes, list(read), room_mm), reference, predicted, notes)
    return receiver(pair, sides) if receiver else sides


def _unreadable(
    source: CaseSource,
    select: Callable[[list[Structure]], list[Structure]],
    matters: Callable[[str], bool],
    case: str,
    model: str = "",
) -> list[Note]:
    """A note for each ROI of one side that could not be read, and that the other side has."""
    causes = source.unreadable()
    lost = select([Structure(name, Contours(())) for name in causes])
    return [Note(BAD_ROI, causes[roi.original_name], case, model) for roi in lost if matters(roi.name)]


def _grid_of_shapes(
    pair: Pair, reference: list[Structure], predicted: list, sources: list[CaseSource], room_mm: float
) -> Grid:
    """The grid for a reference that has no scan: a prediction's for contours, or else one around all shapes."""
    drawn = [structure.shape for structure in reference if not structure.shape.empty]
    if not drawn:
        raise InputError(f"{pair.reference.path} holds no contours. Give the reference with its structures.")
    scans = filter(None, (source.scan_grid() for source in sources)) if isinstance(drawn[0], Contours) else iter(())
    return next(scans, None) or grid_without_scan(drawn, predicted, room_mm)


def _believed(
    pair: Pair, structures: list[Structure], is_predicted: Callable[[str], bool]
) -> tuple[list[Structure], list[Note]]:
    """The reference's ROIs that may stand as the truth, and notes on any that cannot."""
    source = pair.reference
    notes = []
    recorded = recorded_case(source)
    if recorded:
        incomplete = {*recorded.unknown, *recorded.skipped}
        structures = [structure for structure in structures if structure.name not in incomplete]

    approval = source.approval()
    kept = pair.stated.keep
    if approval == "REJECTED" and kept.isdisjoint({"rejected", EVERYTHING}):
        notes.append(Note(REJECTED, f"{source.path} was rejected. Export the approved set.", source.name))
    vouched = approval == "APPROVED" or not kept.isdisjoint({"unreviewed", EVERYTHING})
    also_a_prediction = source in pair.predictions.values()
    if vouched and not also_a_prediction:
        return structures, notes

    all_ours = is_predicted_labels(source)
    ours = [s for s in structures if (s.ours or all_ours) and not s.shape.empty]
    clinical = [s for s in structures if not (s.ours or all_ours)]
    if ours and any(is_predicted(s.name) for s in clinical if not s.shape.empty):
        names = name_some(structure.original_name for structure in ours)
        return clinical, [*notes, Note(DOUBT, f"This program drew {names}, so they are no reference.", source.name)]
    if ours and not vouched:
        detail = f"This program drew {source.path}, and nobody has approved it. Give the clinic's own contours."
        notes.append(Note(UNREVIEWED, detail, source.name))
    return structures, notes
