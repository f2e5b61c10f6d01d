"""What a model delivered for one scan: which of the ROIs are its own, what drew each, and how sure it was."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from pydantic import BaseModel

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.monitoring.records import UNKNOWN_MODEL, Contour, Record
from nnunet_pelvic.evaluation.origin import quality_file, read_origins
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.model.identity import Identity
from nnunet_pelvic.structures.matching import match_name
from nnunet_pelvic.structures.names import organ_named
from nnunet_pelvic.structures.protocol import Protocol


@dataclass(frozen=True, repr=False)
class Delivery:
    """Attributes:
    structures: Under the protocol's names. The body outline is no model's, and shows a face, so it is left out.
    grid: The scan's, if it is known.
    names: For every name that was in the set, the one that it stands for.
    """

    structures: Sequence[Structure]
    grid: Grid | None
    protocol: Protocol | None
    names: Mapping[str, str]


class _Assessment(BaseModel):
    confidence: float | None = None
    model: str = ""
    sources: tuple[str, ...] = ()
    derived: bool = False


class _Quality(BaseModel):
    """The part of ``quality.json`` that is needed here, from any release."""

    structures: dict[str, _Assessment] = {}
    models: tuple[Identity, ...] = ()
    traits: dict[str, float] = {}


def _read_quality(source: CaseSource) -> _Quality:
    file = quality_file(source)
    try:
        return _Quality.model_validate(json.loads(file.read_bytes())) if file else _Quality()
    except ValueError as error:
        raise InputError(f"{file} is damaged or from a newer release. Contour again, or remove it.") from error


def read_delivery(source: CaseSource, time: datetime | None, only: Protocol | None = None) -> tuple[Record, Delivery]:
    """What `contour`, or any other program, delivered. `only` limits it to a protocol's structures."""
    origin = read_origins([source])[source]
    if origin.damage:
        raise InputError(origin.damage)
    protocol = only or origin.protocol
    quality = _read_quality(source)
    assessed = {_in_protocol(name, protocol) or name: one for name, one in quality.structures.items()}
    identities = {identity.digest: str(identity) for identity in quality.models}
    everything = source.structures()
    names = {roi.name: _meant(roi, protocol, assessed) for roi in everything}

    structures = {}
    contours = {}
    for roi in [roi for roi in everything if roi.ours] or everything:
        name = names[roi.name]
        is_listed = name in assessed if assessed else not (roi.shape.empty and source.structure_set_file())
        is_wanted = only is None or name in only.names
        assessment = assessed.get(name, _Assessment())
        if is_listed and is_wanted and _is_models_own(roi, name, assessment):
            model = identities.get(assessment.model) or roi.model or " + ".join(identities.values()) or UNKNOWN_MODEL
            structures[name] = Structure(name, roi.shape)
            contours[name] = Contour(model=model, confidence=assessment.confidence)
    names = {written: name if name in structures else written for written, name in names.items()}
    record = Record(case=source.name, time=time, models=quality.models, contours=contours, traits=quality.traits)
    return record, Delivery(list(structures.values()), source.scan_grid(), protocol, names)


def _in_protocol(name: str, protocol: Protocol | None) -> str | None:
    return match_name(name, protocol) if protocol and name else None


def _meant(roi: Structure, protocol: Protocol | None, assessed: Collection[str]) -> str:
    """An ROI may have been shortened, numbered, or renamed by a template."""
    if roi.name in assessed:
        return roi.name
    name = roi.original_name or roi.name
    return _in_protocol(name, protocol) or _in_protocol(roi.name, protocol) or name


def _is_models_own(roi: Structure, name: str, assessment: _Assessment) -> bool:
    """A margin or a ring only follows its sources. An organ that a template has trimmed is still edited as an organ."""
    if roi.kind == "EXTERNAL":
        return False
    is_derived = assessment.derived or bool(roi.recipe)
    is_organ = organ_named(name) is not None or name in assessment.sources
    return not is_derived or (is_organ and not roi.shape.empty)
