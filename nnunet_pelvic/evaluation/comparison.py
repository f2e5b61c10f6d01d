"""What `evaluate` and `review` both start from: the paired cases, and the rules by which their ROIs meet."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_pelvic.cohort.cohort_table import read_cohort_table
from nnunet_pelvic.evaluation.alignment import Aligner
from nnunet_pelvic.evaluation.naming import Naming, model_labels
from nnunet_pelvic.evaluation.notes import NO_PROTOCOL, Note
from nnunet_pelvic.evaluation.options import PairingOptions
from nnunet_pelvic.evaluation.origin import Origin, given_protocol, joined_protocol
from nnunet_pelvic.evaluation.pairing import Contender, Pair, contenders, pair_cases
from nnunet_pelvic.evaluation.sides import Receiver
from nnunet_pelvic.structures.loading import load_template
from nnunet_pelvic.structures.names import vocabulary
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec
from nnunet_pelvic.structures.received import received_protocol

log = logging.getLogger(__name__)

Paths = Path | str | Sequence[Path | str]


@dataclass(frozen=True, repr=False)
class Comparison:
    """Attributes:
    model_labels: For each model's name, what a page calls it.
    all_protocols_known: Whether it is known of every model which organs it was meant to contour.
    """

    reference: Path
    models: list[Contender]
    pairs: list[Pair]
    aligner: Aligner
    model_labels: dict[str, str]
    all_protocols_known: bool
    notes: list[Note]


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, Path | str) else paths)]


def find_comparison(
    reference: Path, predictions: Sequence[Path], options: PairingOptions, *, bare: bool = False
) -> Comparison:
    """Pair the cases, and settle the protocol. With `bare`, a reference may be a CT without contours."""
    given = None if options.protocol is None else given_protocol(options.protocol)
    template = None if options.template is None else load_template(options.template)
    models = contenders(predictions, options)
    pairs, notes = pair_cases(reference, models, options, bare=bare)
    brought = {model.name: _protocols_of(model.name, pairs) for model in models}
    if given:
        protocol = given.protocol
        _fill_in_training(pairs, given)
    else:
        protocols = [protocol for own in brought.values() for protocol in own]
        protocol = joined_protocol(protocols) if protocols else None
        notes += [_no_protocol(model) for model, own in brought.items() if not own and _is_ours(model, pairs)]
        if protocol:
            log.info("Using the protocol %s, which the predictions bring with them.", protocol.name)
    if options.cohort:
        stated = read_cohort_table(options.cohort, protocol or _all_organs(), [pair.reference for pair in pairs])
        pairs = [replace(pair, stated=stated[pair.reference]) for pair in pairs]

    receiver = None
    if template:
        receiver = Receiver(template, protocol)
        protocol = received_protocol(template, [protocol] if protocol else [])
    naming = Naming(options.suffixes, options.aliases or {})
    suffixes = {model.name: model.suffix for model in models}
    aligner = Aligner(suffixes, naming, protocol, protocol_only=bool(given) and not template, receiver=receiver)
    named_by_user = bool(options.names) or (bool(options.suffixes) and len(predictions) == 1)
    labels = model_labels([model.name for model in models], chosen=named_by_user)
    return Comparison(reference, models, pairs, aligner, labels, bool(given) or all(brought.values()), notes)


def _protocols_of(model: str, pairs: Sequence[Pair]) -> list[Protocol]:
    origins = (pair.origins[model] for pair in pairs if model in pair.origins)
    return [origin.protocol for origin in origins if origin.protocol]


def _is_ours(model: str, pairs: Sequence[Pair]) -> bool:
    return any(pair.origins[model].ours for pair in pairs if model in pair.origins)


def _no_protocol(model: str) -> Note:
    detail = "Its predictions do not hold their protocol, so open ends may be scored. Give the model with -p."
    return Note(NO_PROTOCOL, detail, model=model)


def _fill_in_training(pairs: Sequence[Pair], given: Origin) -> None:
    """A model that the user names speaks for the predictions that do not say what they trained on."""
    for pair in pairs:
        for model, origin in pair.origins.items():
            if origin.trained_on is None and given.ours:
                dataset = origin.dataset or given.dataset
                pair.origins[model] = replace(origin, ours=True, trained_on=given.trained_on, dataset=dataset)


def _all_organs() -> Protocol:
    """For a cohort table to name organs by, where there is no protocol."""
    specs = tuple(StructureSpec.model_construct(name=organ.name) for organ in vocabulary())
    return Protocol.model_construct(name="vocabulary", structures=specs)
