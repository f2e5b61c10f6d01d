"""Opens a model in any of its forms."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model import totalsegmentator
from nnunet_pelvic.model.package_file import read_package
from nnunet_pelvic.model.plans import PLANS_FILE
from nnunet_pelvic.model.shelf import from_shelf, shelf_of
from nnunet_pelvic.model.trained import Model, require_torch


def read_model(path: Path, folds: Sequence[str] = (), classes: Collection[str] = totalsegmentator.CLASSES) -> Model:
    """A folder, a package or TotalSegmentator, whose weights have all been checked. The caller tells of its notes.

    Args:
        classes: Those that TotalSegmentator is to draw.
    """
    variant = totalsegmentator.variant_named(path)
    if variant is None and not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that `train` printed, or a package.")
    if folds and variant:
        raise InputError("TotalSegmentator has one fold. Leave --fold out.")
    if folds and path.is_file():
        raise InputError(f"{path} is a package, whose folds were checked together. Leave --fold out.")
    with _explained(path):
        if variant:
            folders = variant.folders(classes)

            def assembled() -> Model:
                return variant.assembled({number: _read(folders[number], ["0"]) for number in folders}, classes)

            return from_shelf(shelf_of(list(folders.values()), list(classes)), assembled)
        if path.is_file():
            return read_package(path)
        if not (path / PLANS_FILE).is_file():
            inside = [str(file.parent) for file in path.glob(f"*/{PLANS_FILE}")]
            remedy = (
                f"Give {' or '.join(inside)}" if inside else "Give the folder that `train` printed as its last line"
            )
            raise InputError(f"{path} is not a model folder: it has no plans.json. {remedy}.")
        return from_shelf(shelf_of([path], folds), lambda: _read(path, folds))


def _read(folder: Path, folds: Sequence[str]) -> Model:
    require_torch(f"reading {folder}")
    from nnunet_pelvic.model.folder import read_model_folder

    with _explained(folder):
        return read_model_folder(folder, folds)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise InputError(f"{error.filename} may not be read by this user. Change its permissions.") from error
    except (KeyError, TypeError, ValueError, FileNotFoundError) as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        raise InputError(f"{path} is not a complete model ({cause}). Copy it again, whole.") from error
