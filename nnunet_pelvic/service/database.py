"""An SQLite file in the node's state folder, in which every step is a transaction."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunet_pelvic.errors import InputError


class Database:
    """Threads may share one, and other processes may open their own. An empty file gets `schema`, if there is one."""

    def __init__(self, path: Path, version: int, schema: str | None) -> None:
        self._lock = threading.Lock()
        try:
            self._db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            if schema and not self._read("SELECT name FROM sqlite_master"):
                self._db.executescript(f"BEGIN IMMEDIATE; {schema} PRAGMA user_version = {version}; COMMIT;")
            found = self._read("PRAGMA user_version")[0][0]
        except sqlite3.Error as error:
            raise InputError(f"{path} cannot be opened: {error}. Check its owner, or use another --state.") from error
        if found != version:
            self.close()
            raise InputError(
                f"{path} has format version {found}, and this program reads version {version}. "
                "Use the version of nnunet-pelvic that wrote it, or another --state."
            )

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _read(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield self._db
