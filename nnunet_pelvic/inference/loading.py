"""Opens a model for use."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nnunet_pelvic.model.reading import read_model
from nnunet_pelvic.model.trained import Model

log = logging.getLogger(__name__)


def load_model(model: Model | Path | str, *, folds: Sequence[int | str] = ()) -> Model:
    """Open a model folder or a package, and warn of folds that are missing or left out. No code in either is run.

    Args:
        folds: The folds of a model folder to use; by default, the finished ones that belong together.

    Raises:
        InputError: If any of its weights are damaged.
    """
    if isinstance(model, Model):
        return model
    loaded = read_model(Path(model), [str(fold) for fold in folds])
    for note in loaded.notes:
        log.warning("%s: %s", model, note)
    return loaded
