"""Keeps a model folder's compiled form, and finds it again for as long as the folder stays the same."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from isal import isal_zlib

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import new_file
from nnunet_pelvic.model.folds import CHECKPOINT, REPLACEMENT_PREFIX
from nnunet_pelvic.model.package_file import FORMAT_VERSION, Manifest, compiled_files, read_package, write_package
from nnunet_pelvic.model.profile import PROFILE_FILE
from nnunet_pelvic.model.trained import Model, Shelf
from nnunet_pelvic.model.weights import DIGEST_LENGTH
from nnunet_pelvic.preprocessing import REFINE_FOLDER

log = logging.getLogger(__name__)

FOLDER = "compiled"
# All that a model is read from. Of the folders, only the names count.
SOURCES = ("*.json", "fold_*/", f"fold_*/{CHECKPOINT}", "fold_*/outcomes.json", "fold_*/validation/*.json")
BLOCK_BYTES = 2**22


def shelf_of(folders: Sequence[Path], choice: Sequence[str]) -> Shelf:
    """Another project's folder is never written to. `choice` is the folds, or the classes, that were asked for."""
    parts = [str(FORMAT_VERSION)]
    for folder in folders:
        patterns = [*SOURCES, *(f"{REFINE_FOLDER}/{pattern}" for pattern in SOURCES), f"{REPLACEMENT_PREFIX}*/"]
        for path in sorted({path for pattern in patterns for path in folder.glob(pattern)}, key=Path.as_posix):
            parts += [path.relative_to(folder).as_posix(), "" if path.is_dir() else _checksum(path)]
    fingerprint = f"{_digest(sorted(choice))[:4]}-{_digest(parts)}"
    homes = [folder for folder in folders if (folder / PROFILE_FILE).exists()] + [paths.root("nnUNet_results")]
    return tuple(home / FOLDER / f"{fingerprint}.zip" for home in homes)


def _digest(parts: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:DIGEST_LENGTH]


def _checksum(file: Path) -> str:
    crc = 0
    block = memoryview(bytearray(BLOCK_BYTES))
    with file.open("rb") as stream:
        while size := stream.readinto(block):
            crc = isal_zlib.crc32(block[:size], crc)
        return f"{stream.tell()} {crc}"


def from_shelf(shelf: Shelf, source: Callable[[], Model]) -> Model:
    """The compiled form, which opens without torch; or else what `source` reads from the folders."""
    for file in filter(os.path.isfile, shelf):
        try:
            return replace(read_package(file, cache(source)), shelf=shelf)
        except InputError:
            log.warning("%s is damaged, and is not used. The model will be compiled again.", file)
    return replace(source(), shelf=shelf)


def writable_place(shelf: Shelf) -> Path | None:
    for file in shelf:
        nearest = next(folder for folder in file.parents if folder.exists())
        if nearest.is_dir() and os.access(nearest, os.W_OK):
            return file
    return None


def shelve(model: Model, file: Path) -> None:
    """In a model's own folder, it replaces what was compiled from an earlier state of the same folds."""
    manifest = Manifest.of(model).model_copy(update={"fingerprint": file.stem})
    with new_file(file, overwrite=True) as partial:
        write_package(partial, manifest, compiled_files(model))
    if (file.parent.parent / PROFILE_FILE).exists():
        choice = file.stem.partition("-")[0]
        for stale in set(file.parent.glob(f"{choice}-*.zip")) - {file}:
            stale.unlink(missing_ok=True)
