"""Working folders that their process holds a lock on, so that what a killed one left can be told from a live one's.

A folder's name says what it is for and which machine made it. Its lock lies inside it, and goes with it.
"""

import os
import platform
import re
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

PARTIAL_PREFIX = ".partial-"
TEMPORARY_PREFIX = "nnunet-pelvic-"
LOCK = ".lock"
PRIVATE, SHARED = 0o700, 0o777  # a shared folder follows the umask, and on Windows inherits its parent's ACL

_NAME = re.compile(r"(\.partial-|nnunet-pelvic-)(?P<purpose>[0-9a-f]{8})-(?P<host>[0-9a-f]{8})-[0-9a-f]{12}")
_UNLOCKED_NAME = re.compile(r"\.partial-(?=.*[a-z])[a-z0-9_]{8}")  # version 0.1's; `pull`'s have no lower case


def _tag(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(os.path.normcase(text))):08x}"


def _lock(folder: Path) -> "BaseFileLock | None":
    """The folder's lock, acquired; None if another holds it."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / LOCK, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


def _remove(folder: Path, lock: "BaseFileLock") -> None:
    """The lock goes last, and nothing is deleted after it: by then the folder's maker may have locked it anew."""
    with suppress(OSError):
        for entry in folder.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != LOCK:
                entry.unlink()
    if os.name == "nt":  # where a file cannot be deleted while anybody has it open
        lock.release()
    with suppress(OSError):
        (folder / LOCK).unlink()
    lock.release()
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def held_folder(parent: Path, purpose: str, prefix: str = PARTIAL_PREFIX, mode: int = SHARED) -> Iterator[Path]:
    """Yield a new folder in `parent` that holds only its lock, and remove it afterwards."""
    while True:
        folder = parent / f"{prefix}{_tag(purpose)}-{_tag(platform.node())}-{secrets.token_hex(6)}"
        folder.mkdir(mode, parents=True)
        with suppress(FileNotFoundError, FileExistsError):  # until it is locked, `clear_dead` may take it away
            lock = _lock(folder)
            if lock and (folder / LOCK).exists():
                break
    if mode == PRIVATE:
        folder.chmod(PRIVATE)  # filelock makes a folder again if it has gone
    owner = os.getpid()
    try:
        yield folder
    finally:
        if os.getpid() == owner:  # and not a fork of it
            _remove(folder, lock)


def _is_left_by_first_release(folder: Path) -> bool:
    """Its name could be a user's too, so it must also be as `tempfile` made it: private, with one output in it."""
    if not _UNLOCKED_NAME.fullmatch(folder.name):
        return False
    try:
        is_private = os.name == "nt" or folder.stat().st_mode & 0o777 == PRIVATE
        return is_private and len(list(folder.iterdir())) <= 1
    except OSError:
        return False


def clear_dead(parent: Path, purpose: str | None = None) -> list[Path]:
    """Remove the working folders in `parent` that no process holds, and return the live ones for `purpose`.

    Another machine's are examined only if they are for `purpose`, as some network disks lock for one machine alone.
    """
    try:
        names = [name for name in os.listdir(parent) if name.startswith((PARTIAL_PREFIX, TEMPORARY_PREFIX))]  # noqa: PTH208
    except OSError:
        return []
    live = []
    for name in names:
        folder, parts = parent / name, _NAME.fullmatch(name)
        if parts is None:
            if _is_left_by_first_release(folder):
                shutil.rmtree(folder, ignore_errors=True)
            continue
        is_rival = purpose is not None and parts["purpose"] == _tag(purpose)
        is_local = parts["host"] == _tag(platform.node())
        if folder.is_symlink() or not (is_rival or is_local):
            continue
        with suppress(OSError):  # it is another account's
            lock = _lock(folder)
            if lock:
                _remove(folder, lock)
        if is_rival and folder.exists():
            live.append(folder)
    return live


def clear_dead_scratch() -> None:
    """Remove what killed runs left in the system's temporary folder."""
    clear_dead(Path(tempfile.gettempdir()))


_cleared: set[str] = set()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty, private, temporary folder. If this process is killed, the next one removes it."""
    temporary = tempfile.gettempdir()
    if temporary not in _cleared:
        _cleared.add(temporary)
        clear_dead_scratch()
    with held_folder(Path(temporary), "scratch", TEMPORARY_PREFIX, PRIVATE) as folder:
        (folder / "files").mkdir()
        yield folder / "files"
