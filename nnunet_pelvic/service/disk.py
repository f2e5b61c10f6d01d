"""Files that survive a power cut, under names that a peer cannot choose."""

import errno
import hashlib
import shutil
from pathlib import Path

from nnunet_pelvic.files import new_file


def digest(*values: object) -> str:
    """A name for these values that is safe as a path and reveals none of them."""
    return hashlib.sha256(repr([str(value) for value in values]).encode()).hexdigest()[:20]


def require_room(folder: Path, size: int, min_free_gb: float) -> None:
    if shutil.disk_usage(folder).free - size < min_free_gb * 2**30:
        raise OSError(errno.ENOSPC, f"less than {min_free_gb:g} GB of the disk would be free")


def write_durably(path: Path, content: bytes) -> None:
    """Once this returns, `path` is whole and on the disk."""
    with new_file(path, overwrite=True) as partial:
        partial.write_bytes(content)
