"""Opens a model in either of its forms."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.package_file import read_package
from nnunet_pelvic.model.trained import Model


def read_model(path: Path, folds: Sequence[str] = ()) -> Model:
    """A folder or a package, whose weights have all been checked. The caller tells the user of its notes."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that `train` printed, or a package.")
    if path.is_file() and folds:
        raise InputError(f"{path} is a package, whose folds were checked together. Leave --fold out.")
    try:
        if path.is_file():
            return read_package(path)
        from nnunet_pelvic.model.folder import read_model_folder

        return read_model_folder(path, folds)
    except (KeyError, TypeError, ValueError, FileNotFoundError) as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        raise InputError(f"{path} is not a complete model ({cause}). Copy it again, whole.") from error
