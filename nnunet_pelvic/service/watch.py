"""Takes CT from an export folder and the zips in it, which is only ever read."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_pelvic.cohort.tree import Tree, is_zip
from nnunet_pelvic.dicom.index import read_header
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.scratch import PARTIAL_PREFIX
from nnunet_pelvic.service.disk import digest
from nnunet_pelvic.service.intake import Intake, Transfer
from nnunet_pelvic.service.network import OUT_OF_RESOURCES

log = logging.getLogger(__name__)

KINDS = ("CT", "LOCALIZER", "PICTURE", "RTSTRUCT", "")  # the last is too damaged to say
SETTLED_SCANS = 3  # enough to notice a file, see it unchanged, and take it


@dataclass
class _Spell:
    """The files that have appeared in one folder since it was last at rest."""

    transfer: Transfer = field(default_factory=lambda: Transfer("folder"))
    taken: set[str] = field(default_factory=set)
    idle_scans: int = 0
    warned: bool = False


class Watcher:
    """Each `scan` takes the files that have not changed since the one before."""

    def __init__(self, folder: Path, intake: Intake) -> None:
        self.folder, self.intake = folder, intake
        self._previous: set[str] = set()
        self._spells: dict[str, _Spell] = {}
        self._bad_zips: set[str] = set()  # tried again when they change, or when the node is started again

    def scan(self) -> None:
        if not self.folder.is_dir():
            raise OSError(f"The watched folder {self.folder} has gone")
        present = set()
        for folder, subfolders, names in os.walk(self.folder):
            subfolders[:] = [name for name in subfolders if not name.startswith(PARTIAL_PREFIX)]
            for path in (Path(folder, name) for name in sorted(names)):
                if path.is_file():
                    stat = path.stat()
                    version = digest(path, stat.st_size, stat.st_mtime_ns)
                    present.add(version)
                    if version not in self._bad_zips and not self.intake.queue.watched(version):
                        self._consider(path, version, self._spells.setdefault(folder, _Spell()))
        self._previous = present
        for folder, spell in list(self._spells.items()):
            spell.idle_scans += 1
            if spell.idle_scans >= SETTLED_SCANS:
                self.intake.finish(spell.transfer, tuple(spell.taken))
                del self._spells[folder]

    def _consider(self, path: Path, version: str, spell: _Spell) -> None:
        if version in spell.taken:
            return
        if not is_zip(path) and not _is_wanted(path):
            spell.taken.add(version)
            return
        spell.idle_scans = 0
        if version not in self._previous:
            return
        try:
            is_done = self._take_zip(path, spell.transfer) if is_zip(path) else self._take(path, spell.transfer)
        except InputError:  # its message, like any path here, may name the patient
            log.warning("A watched zip cannot be unpacked: it is unfinished, damaged, locked or too large.")
            self._bad_zips.add(version)
        except OSError as error:
            if not spell.warned:
                log.warning("A watched file cannot be read (%s), so the series beside it wait.", error.strerror)
            spell.warned = True
        else:
            if is_done:
                spell.taken.add(version)

    def _take(self, path: Path, transfer: Transfer) -> bool:
        """False if it is worth trying again."""
        with path.open("rb") as file:
            content = file.read(int(self.intake.max_bytes) + 1)  # one byte past the limit is enough to have it refused
        return self.intake.take(content, transfer) != OUT_OF_RESOURCES

    def _take_zip(self, path: Path, transfer: Transfer) -> bool:
        tree = Tree()
        tree.add_zip(path, ())
        if tree.problems:  # with a zip inside it
            raise InputError(tree.problems[0])
        members = [file for files in tree.folders.values() for file in files if _is_wanted(file)]
        refused = [file for file in members if not self._take(file, transfer)]
        return not refused


def _is_wanted(path: Path) -> bool:
    header = read_header(path)
    return header is not None and header.kind in KINDS
