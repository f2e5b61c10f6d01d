"""Where a prediction comes from: its model's protocol, identity and training scans."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.label_file import LabelCase, find_table
from nnunet_pelvic.cohort.legend import MASKS, QUALITY_FILE
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dicom.structure_set_header import PRODUCT
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import contains
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.loading import built_in_protocols, load_protocol
from nnunet_pelvic.structures.matching import match_name
from nnunet_pelvic.structures.protocol import Protocol

PREDICTION_RECORD = "predict_from_raw_data_args.json"  # nnUNetv2_predict leaves it with its output
# nnU-Net's folders in which each patient was predicted by the fold that did not train on them.
VALIDATION = re.compile(r".*/(fold_\d+/validation|crossval_results_folds_[\d_]+(/postprocessed)?)")


@dataclass(frozen=True, repr=False)
class Origin:
    """Attributes:
    ours: Whether a model of this program made the prediction.
    identities: The name, date, digest and precision of the model, or of each that drew part of it.
    trained_on: The digests of the scans that it, or a model that it started from, trained on. None if unknown.
    scan: The digest of the CT that was contoured.
    dataset: The model's dataset, if the prediction is a label file.
    held_out: Whether the model is a fold that held this patient out of its dataset.
    damage: Why none of this could be read. The prediction is then not to be used.
    """

    ours: bool = False
    protocol: Protocol | None = None
    identities: Sequence[Mapping[str, Any]] = field(default=(), compare=False)
    trained_on: frozenset[str] | None = None
    scan: str | None = None
    dataset: DatasetInfo | None = None
    held_out: bool = False
    damage: str = ""


def read_origins(sources: Sequence[CaseSource]) -> dict[CaseSource, Origin]:
    """What lies beside each of one model's predictions: ``quality.json``, or nnU-Net's ``dataset.json``."""
    of_folders: dict[Path, Origin] = {}
    origins: dict[CaseSource, Origin] = {}
    for source in sources:
        try:
            if not isinstance(source, LabelCase):
                origins[source] = _of_contours(source)
                continue
            if source.path.parent not in of_folders:
                of_folders[source.path.parent] = _of_label_file(source.path)
            origins[source] = of_folders[source.path.parent]
        except InputError as error:
            origins[source] = Origin(damage=str(error))
    return origins


def quality_file(source: CaseSource) -> Path | None:
    """The ``quality.json`` that `contour` wrote with these contours."""
    structure_set = source.structure_set_file()
    folder = structure_set.parent if structure_set else source.path
    file = (folder.absolute().parent if folder.name == MASKS else folder) / QUALITY_FILE
    return file if file.is_file() else None


def is_predicted_labels(source: CaseSource) -> bool:
    """Whether it is a label file that nnU-Net predicted. Such a file cannot say so itself, as other contours do."""
    if not isinstance(source, LabelCase):
        return False
    return source.path.parent.name == "validation" or source.path.with_name(PREDICTION_RECORD).is_file()


def _of_contours(source: CaseSource) -> Origin:
    file = quality_file(source)
    if file is None:
        return _of_lone_structure_set(source)
    try:
        quality = json.loads(file.read_bytes())
        definition = quality.get("protocol_definition")
        if definition:
            protocol: Protocol | None = Protocol.model_validate(definition)
        else:
            protocol = _built_in(quality["protocol"], quality["structures"])
        return Origin(
            ours=True,
            protocol=protocol,
            identities=[dict(identity) for identity in quality.get("models") or ()],
            trained_on=frozenset(quality.get("trained_on") or ()) or None,
            scan=quality.get("scan"),
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{file} is damaged or from a newer release. Contour again, or remove it.") from error


def _built_in(name: str, drawn: Collection[str]) -> Protocol | None:
    """The built-in protocol of this name, unless the structures show that a clinic's own merely bears the name."""
    if name not in built_in_protocols():
        return None
    protocol = load_protocol(name)
    if not set(drawn) <= set(protocol.names):
        return None
    return protocol.without(set(protocol.names) - set(drawn))


def _of_lone_structure_set(source: CaseSource) -> Origin:
    """A structure set of ours that has exactly the structures of a built-in protocol was made by that protocol."""
    file = source.structure_set_file()
    if file is None or not contains(PRODUCT)(file):
        return Origin()
    drawn = {s.original_name or s.name for s in source.structures() if s.ours}
    protocols = map(load_protocol, built_in_protocols()) if drawn else ()
    fitting = (protocol for protocol in protocols if drawn == {spec.name for spec in protocol.structures})
    return Origin(ours=bool(drawn), protocol=next(fitting, None))


def _of_label_file(file: Path) -> Origin:
    from nnunet_pelvic.model.provenance import Provenance

    table = find_table(file)
    provenance = Provenance.read(table.parent) if table else Provenance()
    folder = file.absolute().parent
    if provenance.info is None:
        return Origin()
    if folder.name in paths.REFERENCE_LABELS:
        return Origin(protocol=provenance.info.protocol)
    origin = Origin(True, provenance.info.protocol, trained_on=provenance.trained_on or None, dataset=provenance.info)
    validation = VALIDATION.fullmatch(folder.as_posix())
    if validation is None or len(provenance.info.cases) == 1:  # a lone patient is both trained and validated on
        return origin
    model = folder.parents[validation[1].count("/")]
    return replace(origin, trained_on=Provenance.read(model).inherited_scans, held_out=True)


def given_protocol(protocol: Protocol | Path | str) -> Origin:
    """What the user names as the protocol. A model folder or package also says what it trained on."""
    if isinstance(protocol, Protocol) or str(protocol).strip().lower() in built_in_protocols():
        return Origin(protocol=load_protocol(protocol))
    path = Path(protocol).expanduser()
    if not (path.is_dir() or (path.is_file() and contains("PK\x03\x04")(path))):
        return Origin(protocol=load_protocol(protocol))
    from nnunet_pelvic.model.provenance import Provenance

    provenance = Provenance.read(path)
    if provenance.info is None:
        raise InputError(
            f"{path} holds no protocol. Give the folder that `train` printed, a package of it, or a TOML file."
        )
    return Origin(True, provenance.info.protocol, trained_on=provenance.trained_on or None, dataset=provenance.info)


def joined_protocol(protocols: Sequence[Protocol]) -> Protocol:
    """One protocol for comparing several models: every structure of any, and open wherever one of them says so."""
    joined, *others = dict.fromkeys(protocols)
    for other in others:
        specs = {spec.name: spec for spec in joined.structures}
        names = {spec.name: match_name(spec.name, joined) or spec.name for spec in other.structures}
        for spec in other.structures:
            name = names[spec.name]
            known = specs.get(name, spec)
            changes = {
                "aliases": tuple(dict.fromkeys((*known.aliases, spec.name, *spec.aliases))),
                "open_ends": tuple(dict.fromkeys((*known.open_ends, *spec.open_ends))),
                "union_of": known.union_of if name in specs else tuple(names[part] for part in spec.union_of),
            }
            specs[name] = known.model_copy(update=changes)
        title = joined.name if other.name in joined.name.split(" + ") else f"{joined.name} + {other.name}"
        joined = joined.model_copy(update={"name": title, "structures": tuple(specs.values())})
    return joined
