"""What the name of a source in a template means: a model's structure, or one of the patient's."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

from nnunet_pelvic.case import Structure
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.structures.matching import match_name
from nnunet_pelvic.structures.names import PLANNING_AID, organ_named, plain, spellings
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.structures.template import Entry, Template

PATIENT, ANY_MODEL = "patient", "model"
TARGET = re.compile(r"[gcip]tv", re.IGNORECASE)
# How closely a structure fits a name; the closest is used.
EXACT, OTHER_CASE, FORMER_NAME, RESPELT, SAME_ORGAN = range(5)


@dataclass(frozen=True)
class ModelOutput:
    """What one model drew.

    Attributes:
        is_joined: Whether it was read from a file, and so stands for whichever model a template names.
    """

    structures: Sequence[Structure]
    protocol: Protocol | None = None
    is_joined: bool = False

    @classmethod
    def planned(cls, protocol: Protocol) -> "ModelOutput":
        return cls([spec.with_shape(Contours(())) for spec in protocol.structures], protocol)


def split_owner(source: str, models: Sequence[ModelOutput]) -> tuple[str, str]:
    """``patient``, ``model``, a model's number or protocol, or nothing; and the name after it."""
    owner, colon, name = (part.strip() for part in source.partition(":"))
    protocols = [model.protocol.name.casefold() for model in models if model.protocol]
    is_owner = owner.casefold() in (PATIENT, ANY_MODEL, *protocols) or owner.isdecimal()
    return (owner.casefold(), name) if colon and is_owner else ("", source)


def closeness(name: str, structure: Structure, protocol: Protocol | None = None) -> int | None:
    """None if the name does not mean the structure. Nothing fits for being merely similar."""
    if structure.name == name:
        return EXACT
    if structure.name.casefold() == name.casefold():
        return OTHER_CASE
    if structure.original_name.casefold() == name.casefold():
        return FORMER_NAME
    if _numbers(name) == _numbers(structure.name) and plain(structure.name) in spellings(name):
        return RESPELT
    meant = protocol and match_name(name, protocol)
    if protocol and meant and meant == match_name(structure.name, protocol):
        return SAME_ORGAN
    organ = organ_named(name)
    if organ and organ in (organ_named(structure.name), organ_named(structure.original_name)):
        return SAME_ORGAN
    return SAME_ORGAN if is_outline(name) and structure.kind == "EXTERNAL" else None


def _numbers(name: str) -> list[str]:
    """With their signs, which tell ``PTV-3`` from ``PTV_3``, and ``PTV_5.0`` from ``PTV_50``."""
    return re.findall(r"-?\d+", name)


def is_outline(name: str) -> bool:
    organ = organ_named(name)
    return organ is not None and organ.name == "External"


def _closest(fits: Sequence[tuple[int | None, Structure]]) -> list[Structure]:
    best = min((fit for fit, _ in fits if fit is not None), default=-1)
    return [structure for fit, structure in fits if fit == best]


def of_models(source: str, models: Sequence[ModelOutput]) -> list[Structure]:
    """The models' structures that a source may mean. All models have one body outline."""
    owner, name = split_owner(source, models)
    fits = []
    for number, model in enumerate(models, 1):
        is_meant = owner in ("", ANY_MODEL, str(number), model.protocol and model.protocol.name.casefold())
        if is_meant or (model.is_joined and owner != PATIENT):
            fits += [(closeness(name, structure, model.protocol), structure) for structure in model.structures]
    found = _closest(fits)
    if not found and ":" in name and any(model.is_joined for model in models):
        return of_models(name.partition(":")[2], models)
    return found[:1] if is_outline(name) else found


def of_patient(name: str, structures: Sequence[Structure], unreadable: Collection[str] = ()) -> list[Structure]:
    """The patient's ROIs that a name may mean; an empty one only if no other is. One that is `unreadable` is empty."""
    lost = [Structure(roi, Contours(())) for roi in unreadable]
    drawn = [structure for structure in structures if not structure.shape.empty]
    for candidates in (drawn + lost, structures):
        if found := _closest([(closeness(name, structure), structure) for structure in candidates]):
            return found
    return []


def fits_pattern(name: str, pattern: str) -> bool:
    """``PTV*`` means every PTV, and no ring or shell around one unless the pattern asks for those."""
    is_aid = bool(PLANNING_AID.search(plain(name))) and not PLANNING_AID.search(plain(pattern))
    literal = re.sub(r"([?\[])", r"[\1]", pattern.casefold())
    return fnmatchcase(name.casefold(), literal) and not is_aid


def empty_rois_for(structures: Sequence[Structure], existing: Sequence[Structure]) -> dict[str, str]:
    """For new structures, the name of the set's empty ROI that waits for each, however that spells it."""
    waiting: dict[str, str] = {}
    own_names = {structure.name.casefold() for structure in structures}
    for structure in structures:
        others = [roi for roi in existing if roi.name.casefold() not in own_names - {structure.name.casefold()}]
        found = _closest([(closeness(structure.name, roi), roi) for roi in others])
        if len(found) == 1 and found[0].shape.empty and found[0].name not in waiting.values():
            waiting[structure.name] = found[0].name
    return waiting


def require_known_sources(
    template: Template,
    models: Sequence[Protocol | ModelOutput],
    patients: Sequence[Structure] | None = (),
    unreadable: Collection[str] = (),
) -> None:
    """Refuse a source that two models draw, or that seems mistyped, and a template that takes nothing from the models.

    An organ or a target that nobody has drawn is merely missing, and so is whatever is marked as the patient's.

    Args:
        patients: The patient's ROIs; None while these are not known, and any name may be one of them.
    """
    outputs = [ModelOutput.planned(model) if isinstance(model, Protocol) else model for model in models]
    offered = [structure.name for output in outputs for structure in output.structures]
    uses_models = False
    for entry in template.structures:
        for source in (*entry.parts, *entry.guides):
            if template.entry_named(source, before=entry):
                continue
            found = of_models(source, outputs)
            uses_models |= bool(found)
            if len(found) > 1:
                raise _refusal(template, entry, _ambiguous(source, outputs))
            owner, name = split_owner(source, outputs)
            if found or owner == PATIENT:
                continue
            if owner and not any(output.is_joined for output in outputs) and outputs:
                raise _refusal(template, entry, f"{source!r}, which no such model draws. {_hint(name, offered)}")
            if patients is not None and not _may_be_missing(name, entry, template, patients, unreadable):
                known = [*offered, *(roi.name for roi in patients)]
                cause = f"{source!r}, which is no earlier entry and no structure of a model or the patient."
                remedy = f'Write "{PATIENT}:{name}" for an ROI that only some patients have.'
                raise _refusal(template, entry, f"{cause} {_hint(name, known)} {remedy}")
    if outputs and not uses_models:
        raise InputError(
            f"The template {template.name} takes none of these structures: {name_some(offered, 12)}. "
            "Choose a template of their site."
        )


def _may_be_missing(
    name: str, entry: Entry, template: Template, patients: Sequence[Structure], unreadable: Collection[str]
) -> bool:
    if "*" in name or organ_named(name) or TARGET.match(name):
        return True
    if entry.sources is None and not entry.is_derived:
        return True
    # In a set that this template has made, a model's structure has another name, or only its results are left.
    names = [name, name.rpartition(":")[2], entry.name, *(other.name for other in template.renaming(name))]
    return any(of_patient(each, patients, unreadable) for each in names)


def _ambiguous(source: str, models: Sequence[ModelOutput]) -> str:
    name = split_owner(source, models)[1]
    numbers = [number for number, model in enumerate(models, 1) if of_models(name, [model])]
    if len(numbers) < 2:
        return f"{source!r}, which several structures fit. Write the exact name of one."
    choices = " or ".join(f'"{number}:{name}"' for number in numbers)
    return f"{source!r}, which more than one model draws. Write {choices}, in the order of the models."


def _hint(name: str, known: Sequence[str]) -> str:
    close = get_close_matches(name, known, 1)
    return f"Did you mean {close[0]}?" if close else f"There are: {name_some(dict.fromkeys(known), 12) or 'none'}."


def _refusal(template: Template, entry: Entry, cause: str) -> InputError:
    return InputError(f"In the template {template.name}, {entry.name} needs {cause}")
