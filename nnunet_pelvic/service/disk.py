"""Files that survive a power cut, under names that a peer cannot choose."""

import errno
import hashlib
import os
import shutil
from pathlib import Path

from nnunet_pelvic.files import PARTIAL_PREFIX, new_file


def digest(*values: object) -> str:
    """A name for these values that is safe as a path and reveals none of them."""
    return hashlib.sha256(repr([str(value) for value in values]).encode()).hexdigest()[:20]


def require_room(folder: Path, size: int, min_free_gb: float) -> None:
    if shutil.disk_usage(folder).free - size < min_free_gb * 2**30:
        raise OSError(errno.ENOSPC, f"less than {min_free_gb:g} GB of the disk would be free")


def write_durably(path: Path, content: bytes) -> None:
    """Once this returns, `path` is whole and on the disk."""
    folders = [path.parent] if path.parent.exists() else [path.parent, path.parent.parent]
    with new_file(path, overwrite=True) as partial, partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    for folder in folders if os.name == "posix" else ():  # Windows cannot open a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def remove_partials(folder: Path) -> None:
    """Delete what a killed process left half written, at any depth."""
    for path in list(folder.rglob(f"{PARTIAL_PREFIX}*")):
        shutil.rmtree(path, ignore_errors=True)
