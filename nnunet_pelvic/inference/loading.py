"""Opens a model in either of its forms."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.trained import Model

log = logging.getLogger(__name__)


def load_model(model: Model | Path | str, *, folds: Sequence[int | str] = ()) -> Model:
    """Open a model folder or a package, and refuse it if any of its weights are damaged. No code in either is run.

    Args:
        folds: The folds of a model folder to use; by default, the finished ones that belong together.
    """
    if isinstance(model, Model):
        return model
    path = Path(model)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that `train` printed, or a package.")
    if path.is_file() and folds:
        raise InputError(f"{path} is a package, whose folds were checked together. Leave --fold out.")
    try:
        loaded = _read(path, [str(fold) for fold in folds])
    except (KeyError, TypeError, ValueError, FileNotFoundError) as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        raise InputError(f"{path} is not a complete model ({cause}). Copy it again, whole.") from error
    for note in loaded.notes:
        log.warning("%s: %s", path, note)
    return loaded


def _read(path: Path, folds: Sequence[str]) -> Model:
    if path.is_file():
        from nnunet_pelvic.model.package_file import read_package

        return read_package(path)
    from nnunet_pelvic.model.folder import read_model_folder

    return read_model_folder(path, folds)
