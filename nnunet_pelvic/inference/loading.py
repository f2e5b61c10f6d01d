"""Opens a model for use."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model import totalsegmentator
from nnunet_pelvic.model.reading import read_model
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.structures.loading import load_template
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec
from nnunet_pelvic.structures.sources import PATIENT, ModelOutput, of_models, split_owner
from nnunet_pelvic.structures.template import Template

log = logging.getLogger(__name__)


def load_model(
    model: Model | Path | str, *, folds: Sequence[int | str] = (), template: Template | Path | str | None = None
) -> Model:
    """Open a model folder or a package, and warn of folds that are missing or left out. No code in either is run.

    Args:
        model: It may also be "totalsegmentator" or "totalsegmentator-3mm", whose weights must be on this machine.
        folds: The folds of a model folder to use; by default, the finished ones that belong together.
        template: For TotalSegmentator, what its classes are for. Only those that it needs are drawn.

    Raises:
        InputError: If any of its weights are damaged.
    """
    if isinstance(model, Model):
        return model
    classes = totalsegmentator.CLASSES
    variant = totalsegmentator.variant_named(Path(model))
    if variant:
        classes = _classes_for(load_template(template or totalsegmentator.DEFAULT_TEMPLATE), variant.name)
    loaded = read_model(Path(model), [str(fold) for fold in folds], classes)
    for note in loaded.notes:
        log.warning("%s: %s", model, note)
    return loaded


def _classes_for(template: Template, model_name: str) -> tuple[str, ...]:
    specs = tuple(StructureSpec.model_construct(name=name) for name in totalsegmentator.CLASSES)
    offer = [ModelOutput.planned(Protocol.model_construct(name=model_name, structures=specs))]
    classes = set()
    for entry in template.structures:
        for source in (*entry.parts, *entry.guides):
            owner, name = split_owner(source, offer)
            if owner != PATIENT and not template.entry_named(source, before=entry):
                classes |= {structure.name for structure in of_models(name, offer)}
    if not classes:
        raise InputError(
            f"The template {template.name} takes none of TotalSegmentator's classes. "
            f"`nnunet-pelvic protocols {totalsegmentator.DEFAULT_TEMPLATE}` prints one that does."
        )
    return tuple(name for name in totalsegmentator.CLASSES if name in classes)
