"""From a CT to structures on its own slices, and how far to trust them."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnunet_pelvic.case import CHECK, Sex, Structure
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.hounsfield import require_hounsfield
from nnunet_pelvic.geometry.traits import scan_traits
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.one_model import Drawn, with_one_model
from nnunet_pelvic.inference.open_ends import Target
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.quality import ConfidenceSource, Flag, Quality, StructureQuality
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.trained import Identity, Model
from nnunet_pelvic.structures.names import plain
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.structures.received import received_protocol
from nnunet_pelvic.structures.sources import ModelOutput, require_known_sources
from nnunet_pelvic.structures.template import Template


@dataclass(frozen=True, repr=False)
class Delineation:
    """`structures` are in the protocols' order, or the template's; one that was not found is there, and empty."""

    structures: tuple[Structure, ...]
    masks: dict[str, Mask]
    quality: Quality

    def __repr__(self) -> str:
        return f"Delineation({name_some(self.masks)}; {len(self.quality.messages)} flags)"


@dataclass(frozen=True, repr=False)
class OwnRois:
    """The patient's structure set: its ROIs, the names of those that cannot be read, and whether it was rejected."""

    structures: Sequence[Structure] = ()
    unreadable: Collection[str] = ()
    rejected: bool = False


def delineate(
    ct: Volume,
    segmenter: Segmenter | Sequence[Segmenter],
    *,
    smooth: bool = True,
    position: str | None = None,
    sex: Sex | None = None,
    target: Target | None = None,
    force: bool = False,
    template: Template | None = None,
    own: OwnRois | None = None,
    add: bool = False,
) -> Delineation:
    """Args:
    ct: In HU, in the canonical orientation.
    segmenter: One model, or several. Without a template, their structures must have different names.
    smooth: Whether structures get sub-voxel contours, traced from the logits, in place of masks.
    position: DICOM's Patient Position, if known.
    target: Open ends are cut 2 cm past it; without one, where the training contours ended.
    force: Whether to contour a scan that seems to be of another body site.
    template: What to deliver, from the models' structures and from the patient's `own` ROIs.
    add: Whether the structures are to join the patient's, which the template then does not repeat.
    """
    segmenters = [segmenter] if isinstance(segmenter, Segmenter) else list(segmenter)
    protocols = [each.model.protocol for each in segmenters]
    own = own or OwnRois()
    if template:
        require_known_sources(template, protocols, own.structures, own.unreadable)
    else:
        require_distinct_names(protocols)
    require_hounsfield(ct)
    patient = Patient(ct, position, sex, target)
    outputs: list[ModelOutput] = []
    drawn: dict[Structure, Drawn] = {}
    flags: list[Flag] = []
    for each in segmenters:
        by_name, doubts = with_one_model(patient, each, smooth=smooth or template is not None, force=force)
        flags += doubts
        identity = str(_identity(each))
        structures = []
        for spec in each.model.protocol.structures:
            if not spec.outline:
                structures.append(_signed(by_name[spec.name], identity))
                drawn[structures[-1]] = replace(by_name[spec.name], structure=structures[-1])
            elif not any(other.outline for protocol in protocols[: len(outputs)] for other in protocol.structures):
                structures.append(replace(spec.with_shape(patient.body), ours=True))
        outputs.append(ModelOutput(structures, each.model.protocol))

    delivered = [structure for output in outputs for structure in output.structures]
    assessed = {structure.name: drawn[structure] for structure in drawn}
    if template:
        from nnunet_pelvic.inference.templated import Sources, under_template  # it brings Shapely with it

        given = Sources(ct.grid, outputs, own.structures, own.unreadable, lambda: patient.body, own.rejected)
        pieces, assessed = under_template(template, given, drawn, add=add)
        delivered = [piece.delivered for piece in pieces if not (add and piece.in_set)]
    return Delineation(
        structures=tuple(delivered),
        masks={name: assessed[name].mask for name in assessed},
        quality=_quality(patient, segmenters, template, flags, {name: assessed[name].quality for name in assessed}),
    )


def _identity(segmenter: Segmenter) -> Identity:
    return segmenter.model.identity_on(segmenter.settings.device, exact=segmenter.settings.exact)


def _signed(drawn: Drawn, model: str) -> Structure:
    """With what drew it and with its flags, which then travel in the structure set."""
    lines = [*(CHECK + flag.message for flag in drawn.quality.flags), drawn.structure.note]
    return replace(drawn.structure, ours=True, model=model, note="\n".join(filter(None, lines)))


def require_distinct_names(protocols: Sequence[Protocol]) -> None:
    names = [name for protocol in protocols for name in protocol.names]
    uses = Counter(key for protocol in protocols for key in set(map(plain, protocol.names)))
    twice = sorted({name for name in names if uses[plain(name)] > 1})
    if twice:
        raise InputError(
            f"More than one model draws {name_some(twice)}. Give a template (-t) that says whose to take, such as "
            f'from = ["1:{twice[0]}"] for the first model\'s.'
        )


def _definition(models: Sequence[Model], template: Template | None, name: str) -> dict[str, Any] | None:
    """One protocol for all that is delivered."""
    if not all(model.profile for model in models):
        return None
    if template:
        protocol = received_protocol(template, [model.protocol for model in models])
        return protocol.model_dump(mode="json", exclude_defaults=True) if protocol else None
    definition = models[0].protocol.model_dump(mode="json", exclude_defaults=True)
    definition["name"] = name[:64]
    others = (spec for model in models[1:] for spec in model.protocol.learnt)
    definition["structures"] += [spec.model_dump(mode="json", exclude_defaults=True) for spec in others]
    return definition


def _quality(
    patient: Patient,
    segmenters: Sequence[Segmenter],
    template: Template | None,
    flags: Sequence[Flag],
    structures: dict[str, StructureQuality],
) -> Quality:
    models = [segmenter.model for segmenter in segmenters]
    name = " + ".join(model.protocol.name for model in models)
    folds = models[0].coarse.info.folds
    source: ConfidenceSource = "fold disagreement" if len(folds) > 1 else "logits"
    if all(model.calibration for model in models):
        source = "held-out patients"
    return Quality(
        protocol=name,
        template=template.name if template else None,
        folds=folds,
        confidence_from=source,
        flags=tuple(dict.fromkeys(flags)),
        structures=structures,
        models=tuple(map(_identity, segmenters)),
        notes=tuple(note for model in models for note in model.notes),
        scan=scan_digest(patient.ct),
        traits=scan_traits(patient.ct, patient.body),
        protocol_definition=_definition(models, template, name),
        trained_on=tuple(sorted({scan for model in models for scan in model.trained_on})),
    )
