"""Whether a node is alive. It holds a lock for as long as its process lives, and touches a file while it works."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import write_json
from nnunet_pelvic.schema import Table

LOCK_FILE, PULSE_FILE = "lock", "pulse.json"
PATIENCE_S = 0.5  # a look at the lock takes it for a moment, which must not keep a node from starting
SILENT_S = 60


class Pulse(Table):
    """What a node says of itself.

    Attributes:
        ready: Whether its models are loaded and it takes images.
        troubles: The steps of its work that keep failing.
    """

    format_version: Literal[1] = 1
    ready: bool = False
    models: tuple[str, ...] = ()
    troubles: tuple[str, ...] = ()
    drifts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Health:
    """`seen` is the node's last sign of life, if it has left one. ``str(health)`` says it all in a few lines."""

    state: Literal["running", "starting", "not responding", "down"]
    seen: datetime | None
    pulse: Pulse

    def __str__(self) -> str:
        is_well = self.state in ("running", "starting")
        seen = f" Its last sign of life was at {self.seen:%Y-%m-%d %H:%M}." if self.seen and not is_well else ""
        lines = [f"The node is {self.state if is_well else self.state.upper()}.{seen}"]
        if self.state != "down":
            lines += [f"Model: {model}" for model in self.pulse.models]
            lines += [f"TROUBLE. {trouble}" for trouble in self.pulse.troubles]
        return "\n".join([*lines, *(f"DRIFT. {drift}" for drift in self.pulse.drifts)])


class Heart:
    """The node's side."""

    def __init__(self, state: Path) -> None:
        self.file = state / PULSE_FILE
        self._last: Pulse | None = None

    def beat(self, pulse: Pulse) -> None:
        if pulse != self._last or not self.file.exists():
            write_json(self.file, pulse.model_dump(mode="json"))
            self._last = pulse
        os.utime(self.file)


@contextmanager
def only_node(state: Path) -> Iterator[Heart]:
    """Keep other nodes from a state folder."""
    try:
        lock = FileLock(state / LOCK_FILE).acquire(timeout=PATIENCE_S)
    except Timeout as error:
        raise InputError(f"Another node is using {state}. Stop it, or give another --state.") from error
    with lock:
        heart = Heart(state)
        with suppress(OSError):  # on a full disk the node must still start, to delete what is old
            heart.beat(Pulse())
        yield heart


def _is_locked(file: Path) -> bool:
    if not file.exists():
        return False
    try:
        with FileLock(file, timeout=0):
            return False
    except Timeout:
        return True


def health(state: Path | str) -> Health:
    """How the node with this state folder is doing. Ask on its own machine."""
    file = Path(state) / PULSE_FILE
    pulse = Pulse(ready=True)  # an earlier release's node has only the lock
    seen = None
    with suppress(OSError, ValueError):
        seen = datetime.fromtimestamp(file.stat().st_mtime)
        pulse = Pulse.model_validate_json(file.read_bytes())
    if not _is_locked(Path(state) / LOCK_FILE):
        return Health("down", seen, pulse)
    if not pulse.ready:
        return Health("starting", seen, pulse)
    is_silent = seen is not None and time.time() - seen.timestamp() > SILENT_S
    return Health("not responding" if is_silent else "running", seen, pulse)
