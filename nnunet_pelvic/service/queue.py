"""The node's memory: the state of every series. It holds no patient identifier."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.service.completeness import Slice
from nnunet_pelvic.service.database import Database

if TYPE_CHECKING:
    from nnunet_pelvic.evaluation.monitoring.records import Record

FORMAT_VERSION = 1
FILE_NAME = "queue.sqlite"

State = Literal["receiving", "contouring", "sending", "sent", "skipped", "set aside"]

_SCHEMA = """
CREATE TABLE series (
    id TEXT PRIMARY KEY, sender TEXT, received REAL, state TEXT DEFAULT 'receiving', reason TEXT DEFAULT '',
    revision INTEGER DEFAULT 0, arrivals INTEGER DEFAULT 0, attempts INTEGER DEFAULT 0, due REAL DEFAULT 0,
    accepted INTEGER DEFAULT 0, offered INTEGER DEFAULT 0, purged INTEGER DEFAULT 0, notes TEXT DEFAULT ''
);
CREATE INDEX series_by_state ON series (state);
CREATE TABLE slices (
    series TEXT, name TEXT, content TEXT, number INTEGER, position REAL, thickness REAL, announced INTEGER,
    frames INTEGER, stored INTEGER, PRIMARY KEY (series, name)
) WITHOUT ROWID;
CREATE TABLE transfers (
    series TEXT, id TEXT, first INTEGER, last INTEGER, finished INTEGER DEFAULT 0, PRIMARY KEY (series, id)
) WITHOUT ROWID;
CREATE INDEX transfers_by_id ON transfers (id);
CREATE TABLE watched (file TEXT PRIMARY KEY) WITHOUT ROWID;
"""
_JOBS = "SELECT *, (SELECT count(*) FROM slices WHERE slices.series = series.id) AS slices FROM series"


@dataclass(frozen=True)
class Job:
    """One series in the queue.

    Attributes:
        received: When its latest slice came, in seconds since 1970.
        reason: Why it waits, failed or was skipped.
        revision: Rises with each new or changed slice. A result belongs to one revision.
        arrivals: How many slices have come, repeats included.
        due: No attempt is made before this time.
        accepted: The revision that a person declared whole.
        offered: The first revision whose result may have reached the destination, or 0.
        purged: Whether its images have been deleted.
        notes: What the reader of its structure set should know, such as quality flags.
        record: Which models drew its structure set, and what came back. Only `status` fills it in.
    """

    id: str
    sender: str
    received: float
    state: State
    reason: str
    slices: int
    revision: int
    arrivals: int
    attempts: int
    due: float
    accepted: int
    offered: int
    purged: bool
    notes: str
    record: "Record | None" = field(default=None, compare=False)

    @property
    def replaces(self) -> bool:
        """Whether a structure set went out before the series last changed."""
        return 0 < self.offered < self.revision


class Queue(Database):
    """The queue in a state folder."""

    def __init__(self, state: Path, *, create: bool = False) -> None:
        self.state = state
        if not create and not (state / FILE_NAME).is_file():
            raise InputError(f"{state} holds no queue. Give the folder that `serve` has as --state.")
        super().__init__(state / FILE_NAME, FORMAT_VERSION, _SCHEMA if create else None)

    def images(self, series: str) -> Path:
        return self.state / "images" / series

    def structure_sets(self, frame: str = "") -> Path:
        return self.state / "structure-sets" / frame

    def result(self, job: Job) -> Path:
        return self.state / "results" / job.id / f"{job.revision}.dcm"

    def jobs(self, *states: State) -> list[Job]:
        """The series in these states, or all, oldest first."""
        where = f"WHERE state IN ({', '.join('?' * len(states))})" if states else ""
        return [Job(**row) for row in self._read(f"{_JOBS} {where} ORDER BY received", *states)]

    def older_than(self, moment: float) -> list[Job]:
        """The series that came before `moment` and still have images."""
        return [Job(**row) for row in self._read(f"{_JOBS} WHERE received < ? AND NOT purged", moment)]

    def slices(self, series: str) -> list[Slice]:
        return [Slice(**row) for row in self._read("SELECT * FROM slices WHERE series = ?", series)]

    def count(self, series: str) -> int:
        return self._read("SELECT count(*) FROM slices WHERE series = ?", series)[0][0]

    def expect(self, image: Slice, transfer: str, sender: str) -> bool:
        """Note a slice before it is written, so that failing to write it leaves a trace. False if we have it."""
        values = asdict(image) | {"transfer": transfer, "sender": sender, "now": time.time()}
        with self._transaction() as db:
            db.execute("INSERT OR IGNORE INTO series (id) VALUES (:series)", values)
            db.execute(
                "UPDATE series SET sender = :sender, received = :now, arrivals = arrivals + 1, purged = 0 "
                "WHERE id = :series",
                values,
            )
            db.execute(
                "INSERT INTO transfers (series, id, first, last) SELECT id, :transfer, arrivals, arrivals FROM series "
                "WHERE id = :series ON CONFLICT (series, id) DO UPDATE SET last = excluded.last",
                values,
            )
            known = db.execute("SELECT * FROM slices WHERE series = :series AND name = :name", values).fetchone()
            changed = not known or image.content not in ("", known["content"])
            if changed:
                db.execute(
                    "REPLACE INTO slices VALUES "
                    "(:series, :name, :content, :number, :position, :thickness, :announced, :frames, 0)",
                    values,
                )
            db.execute(
                "UPDATE series SET state = 'receiving', reason = '', attempts = 0, due = 0, revision = revision + ?1 "
                "WHERE id = ?2 AND (?1 OR state IN ('set aside', 'skipped'))",
                (changed, image.series),
            )
        return changed or not known["stored"]

    def stored(self, image: Slice) -> None:
        with self._transaction() as db:
            db.execute("UPDATE slices SET stored = 1 WHERE series = :series AND name = :name", asdict(image))

    def finish(self, transfer: str, files: Iterable[str] = ()) -> None:
        """Note that a transfer ended as its sender meant it to, and which watched files it has dealt with."""
        with self._transaction() as db:
            db.execute("UPDATE transfers SET finished = 1 WHERE id = ?", (transfer,))
            db.executemany("INSERT OR IGNORE INTO watched VALUES (?)", [(file,) for file in files])

    def watched(self, file: str) -> bool:
        return bool(self._read("SELECT 1 FROM watched WHERE file = ?", file))

    def interrupted(self, series: str) -> bool:
        """Whether a transfer broke off, and no transfer that began after it has finished."""
        query = "SELECT max(last * (1 - finished)) > max(first * finished) FROM transfers WHERE series = ?"
        return bool(self._read(query, series)[0][0])

    def update(self, job: Job, **changes: object) -> bool:
        """Change a job, unless it has moved on or a new slice has come since it was read."""
        columns = ", ".join(f"{name} = ?" for name in changes)
        with self._transaction() as db:
            query = f"UPDATE series SET {columns} WHERE id = ? AND revision = ? AND state = ?"
            return db.execute(query, (*changes.values(), job.id, job.revision, job.state)).rowcount == 1

    def forget_images(self, job: Job) -> None:
        """The slices stay known: a repeat then gives no second result, and a straggler is not taken for a series."""
        with self._transaction() as db:
            db.execute("UPDATE slices SET stored = 0 WHERE series = ?", (job.id,))
