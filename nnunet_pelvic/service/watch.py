"""Takes CT from an export folder, which is only ever read."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_pelvic.files import PARTIAL_PREFIX
from nnunet_pelvic.service.disk import digest
from nnunet_pelvic.service.intake import CT_CLASSES, Intake, Transfer
from nnunet_pelvic.service.network import OUT_OF_RESOURCES

log = logging.getLogger(__name__)

HEAD_BYTES = 4096  # holds the SOP Class UID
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

    def scan(self) -> None:
        if not self.folder.is_dir():
            raise OSError(f"The watched folder {self.folder} has gone")
        present = set()
        for folder, subfolders, names in os.walk(self.folder):
            subfolders[:] = [name for name in subfolders if not name.startswith(PARTIAL_PREFIX)]
            for path in (Path(folder, name) for name in sorted(names)):
                if path.is_file():
                    stat = path.stat()
                    present.add(version := digest(path, stat.st_size, stat.st_mtime_ns))
                    if not self.intake.queue.watched(version):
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
        try:
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES)
                if head and not _is_ct(head):
                    spell.taken.add(version)
                    return
                spell.idle_scans = 0
                if version not in self._previous:
                    return
                # One byte past the limit is enough to have it refused.
                content = head + file.read(int(self.intake.config.max_object_mb * 2**20) + 1)
            if not content or self.intake.take(content, spell.transfer) != OUT_OF_RESOURCES:
                spell.taken.add(version)
        except OSError as error:
            spell.idle_scans = 0
            if not spell.warned:  # its path may name the patient
                log.warning("A watched file cannot be read (%s), so the series beside it wait.", error.strerror)
            spell.warned = True


def _is_ct(head: bytes) -> bool:
    return any(sop_class.encode() in head for sop_class in CT_CLASSES)
