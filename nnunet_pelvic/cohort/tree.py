"""The files under a folder, with zip files opened as if they were folders."""

import errno
import os
import shutil
import weakref
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.scratch import scratch_folder

MAX_ZIP_BYTES = 200 * 2**30
MAX_ZIP_FILES = 1_000_000
MAX_ZIP_NESTING = 3
MAX_ZIP_DEPTH = 64
MAX_ZIP_RATIO = 200  # beyond RATIO_FROM_BYTES; CT shrinks 2 to 20 times
RATIO_FROM_BYTES = 2**31

FolderNames = tuple[str, ...]


@dataclass(eq=False)
class Tree:
    """Zips are unpacked into a private temporary folder, which lasts as long as this object.

    Attributes:
        folders: The files of each folder that has any.
        places: Each folder's names from the top, the top's own included; a zip's name stands for its content.
        problems: Zips and folders that could not be opened.
    """

    folders: dict[Path, list[Path]] = field(default_factory=dict)
    places: dict[Path, FolderNames] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    _seen: set[Path] = field(default_factory=set)
    _bytes: int = 0
    _files: int = 0

    def add_folder(self, folder: Path, place: FolderNames, *, nesting: int = 0, deep: bool = True) -> None:
        """Hidden entries are passed over. Links are followed, and each folder is visited once."""
        real = folder.resolve()
        if real in self._seen:
            return
        self._seen.add(real)
        with os.scandir(folder) as listing:
            entries = sorted((e for e in listing if e.name[0] != "." and e.name != "__MACOSX"), key=lambda e: e.name)
        for entry in entries:
            path = folder / entry.name
            try:
                if entry.is_dir():
                    if deep:
                        self.add_folder(path, (*place, entry.name), nesting=nesting)
                elif is_zip(path) and entry.is_file():
                    if deep:
                        self.add_zip(path, (*place, path.stem), nesting=nesting)
                elif entry.is_file() or not path.exists():  # a dangling link is a lost file; a pipe would block
                    self.folders.setdefault(folder, []).append(path)
                    self.places[folder] = place
            except InputError as error:
                self.problems.append(str(error))
            except OSError as error:
                self.problems.append(f"{path} cannot be opened ({error.strerror}), and is left out.")

    def add_zip(self, file: Path, place: FolderNames, *, nesting: int = 0) -> None:
        if nesting >= MAX_ZIP_NESTING:
            raise InputError(f"{file} is past the limit of {MAX_ZIP_NESTING} zips inside each other. Unpack it first.")
        held = ExitStack()
        remove = weakref.finalize(self, held.close)
        scratch = held.enter_context(scratch_folder())
        folder = scratch / file.name
        try:
            with zipfile.ZipFile(file) as archive:
                self._admit(file, archive.infolist(), scratch)
                folder.mkdir()
                _unpack(archive, folder)
        except InputError:
            remove()
            raise
        except Exception as error:  # each compression method has errors of its own
            remove()
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
                raise InputError(
                    f"{file} cannot be unpacked into {scratch.parents[1]}: {error.strerror}. "
                    "Make room there, or set TMPDIR to another folder."
                ) from error
            cause = "it needs a password" if "password" in str(error) else error
            raise InputError(f"{file} cannot be unpacked ({cause}). Copy it again, or unpack it first.") from error
        self.add_folder(folder, place, nesting=nesting + 1)

    def _admit(self, file: Path, members: list[zipfile.ZipInfo], scratch: Path) -> None:
        """Judge a zip by its table of contents; zipfile never yields more bytes than that declares."""
        size = sum(member.file_size for member in members)
        escaping = [member.filename for member in members if _escapes(member.filename)]
        if self._files + len(members) > MAX_ZIP_FILES or self._bytes + size > MAX_ZIP_BYTES:
            cause = f"is past the limit of {MAX_ZIP_FILES:,} zipped files or {MAX_ZIP_BYTES // 2**30} GiB unpacked"
        elif size > max(RATIO_FROM_BYTES, MAX_ZIP_RATIO * file.stat().st_size):
            cause = f"is past the limit of growing {MAX_ZIP_RATIO} times when unpacked, which no scan does"
        elif size > 0.9 * shutil.disk_usage(scratch).free:
            cause = f"needs {size / 2**30:.1f} GiB, more than is free in {scratch.parents[1]}"
        elif any(len(PureWindowsPath(member.filename).parts) > MAX_ZIP_DEPTH for member in members):
            cause = f"is past the limit of {MAX_ZIP_DEPTH} folders inside each other"
        elif escaping:
            cause = f"has an entry that points outside its folder ({escaping[0]!r})"
        else:
            self._files += len(members)
            self._bytes += size
            return
        raise InputError(f"{file} {cause}. If you trust it, unpack it yourself and give the folder.")


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _escapes(name: str) -> bool:
    path = PureWindowsPath(name)  # which knows both separators, and drives
    return bool(path.anchor) or any(".." in part and not part.strip(". ") for part in path.parts)


def _unpack(archive: zipfile.ZipFile, folder: Path) -> None:
    """Write plain files only, so no entry can plant a link; entries of one name are all kept."""
    from pathvalidate import sanitize_filename

    for index, member in enumerate(archive.infolist()):
        if member.filename.endswith(("/", "\\")):
            continue
        target = folder.joinpath(*(sanitize_filename(p) or "_" for p in PureWindowsPath(member.filename).parts))
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            target = target.with_name(f"{index}-{target.name}")
        with archive.open(member) as source, target.open("xb") as sink:
            shutil.copyfileobj(source, sink)
