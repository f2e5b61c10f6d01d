"""Atomic output that never replaces a user's file unasked."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunet_pelvic.errors import InputError

PARTIAL_PREFIX = ".partial-"


def require_free(path: Path, *, overwrite: bool = False) -> None:
    """Refuse a path that holds something. Call it before long work; an empty folder counts as free."""
    if not overwrite and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Choose another output, or pass --overwrite to replace it.")


@contextmanager
def _staging(path: Path, overwrite: bool) -> Iterator[Path]:
    require_free(path, overwrite=overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as scratch:
        yield Path(scratch) / path.name


@contextmanager
def new_file(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path with the same name, which becomes `path` only if the block succeeds."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of the file to write.")
    with _staging(path, overwrite) as partial:
        yield partial
        partial.replace(path)


@contextmanager
def new_folder(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch folder whose content appears in `path` only if the block succeeds.

    With `overwrite`, entries of the same name are replaced; whatever else `path` holds is left alone.
    """
    path = path.resolve()
    if path.is_file():
        raise InputError(f"{path} is a file. Give the name of a folder to write.")
    with _staging(path, overwrite) as partial:
        partial.mkdir()
        yield partial
        if not path.exists():
            partial.rename(path)
            return
        for entry in list(partial.iterdir()):
            if (path / entry.name).is_dir():
                shutil.rmtree(path / entry.name)
            entry.replace(path / entry.name)


def write_json(path: Path, content: object) -> None:
    """Replace a file of our own in one step."""
    with new_file(path, overwrite=True) as partial:
        partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
