"""From a CT to structures on its own slices, and how far to trust them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnunet_pelvic.case import Sex, Structure
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.hounsfield import require_hounsfield
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.one_model import Drawn, with_one_model
from nnunet_pelvic.inference.open_ends import Target
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.quality import ConfidenceSource, Flag, Quality, StructureQuality
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.structures.names import plain


@dataclass(frozen=True, repr=False)
class Delineation:
    """`structures` are in the protocol's order; one that was not found is there, and empty."""

    structures: tuple[Structure, ...]
    masks: dict[str, Mask]
    quality: Quality

    def __repr__(self) -> str:
        return f"Delineation({name_some(self.masks)}; {len(self.quality.messages)} flags)"


def delineate(
    ct: Volume,
    segmenter: Segmenter | Sequence[Segmenter],
    *,
    smooth: bool = True,
    position: str | None = None,
    sex: Sex | None = None,
    target: Target | None = None,
    force: bool = False,
) -> Delineation:
    """Args:
    ct: In HU, in the canonical orientation.
    segmenter: One model, or several whose structures have different names.
    smooth: Whether structures get sub-voxel contours, traced from the logits, in place of masks.
    position: DICOM's Patient Position, if known.
    target: Open ends are cut 2 cm past it; without one, where the training contours ended.
    force: Whether to contour a scan that seems to be of another body site.
    """
    segmenters = [segmenter] if isinstance(segmenter, Segmenter) else list(segmenter)
    models = [each.model for each in segmenters]
    require_distinct_names(models)
    require_hounsfield(ct)
    patient = Patient(ct, position, sex, target)
    drawn: dict[str, Drawn] = {}
    flags: list[Flag] = []
    for each in segmenters:
        own, doubts = with_one_model(patient, each, smooth=smooth, force=force)
        drawn |= own
        flags += doubts
    specs = [spec for model in models for spec in model.protocol.structures]
    outlines = [spec for spec in specs if spec.outline][:1]
    structures = [
        spec.with_shape(patient.body) if spec.outline else drawn[spec.name].structure
        for spec in specs
        if not spec.outline or spec is outlines[0]
    ]
    assessed = {spec.name: drawn[spec.name].quality for spec in specs if not spec.outline}
    return Delineation(
        structures=tuple(replace(structure, ours=True) for structure in structures),
        masks={name: drawn[name].mask for name in assessed},
        quality=_quality(patient, segmenters, flags, assessed),
    )


def require_distinct_names(models: Sequence[Model]) -> None:
    names = [name for model in models for name in model.protocol.names]
    uses = Counter(key for model in models for key in set(map(plain, model.protocol.names)))
    twice = sorted({name for name in names if uses[plain(name)] > 1})
    if twice:
        raise InputError(f"More than one model draws {name_some(twice)}. Run these models into separate outputs.")


def _quality(
    patient: Patient, segmenters: Sequence[Segmenter], flags: Sequence[Flag], structures: dict[str, StructureQuality]
) -> Quality:
    models = [segmenter.model for segmenter in segmenters]
    name = " + ".join(model.protocol.name for model in models)
    definition = None
    if all(model.profile for model in models):
        definition = models[0].protocol.model_dump(mode="json", exclude_defaults=True)
        definition["name"] = name[:64]
        others = (spec for model in models[1:] for spec in model.protocol.learnt)
        definition["structures"] += [spec.model_dump(mode="json", exclude_defaults=True) for spec in others]
    folds = models[0].coarse.info.folds
    source: ConfidenceSource = "fold disagreement" if len(folds) > 1 else "logits"
    if all(model.calibration for model in models):
        source = "held-out patients"
    return Quality(
        protocol=name,
        folds=folds,
        confidence_from=source,
        flags=tuple(dict.fromkeys(flags)),
        structures=structures,
        models=tuple(s.model.identity_on(s.settings.device, exact=s.settings.exact) for s in segmenters),
        notes=tuple(note for model in models for note in model.notes),
        scan=scan_digest(patient.ct),
        protocol_definition=definition,
        trained_on=tuple(sorted({scan for model in models for scan in model.trained_on})),
    )
