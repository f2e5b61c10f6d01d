"""What the node remembers after the images have gone: whose each series was, what it delivered, and the edits.

A patient ID is short enough to be found again from its plain hash. So IDs and UIDs are stored only as digests under a
private key, which lies in a file of its own: a copy of the ledger, the queue or the log does not tell whose they are.
"""

import hmac
import logging
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.monitoring.records import Record
from nnunet_pelvic.files import private_file
from nnunet_pelvic.service.database import Database

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_NAME, KEY_FILE = "ledger.sqlite", "ledger.key"
KEY_BYTES = 32

_SCHEMA = """
CREATE TABLE IF NOT EXISTS patients (series TEXT PRIMARY KEY, patient TEXT) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS patients_by_patient ON patients (patient);
CREATE TABLE IF NOT EXISTS deliveries (
    id TEXT PRIMARY KEY, series TEXT, frame TEXT, scan TEXT, made REAL, record TEXT
);
CREATE INDEX IF NOT EXISTS deliveries_by_series ON deliveries (series);
CREATE INDEX IF NOT EXISTS deliveries_by_frame ON deliveries (frame);
CREATE TABLE IF NOT EXISTS seen (id TEXT PRIMARY KEY) WITHOUT ROWID;
"""


@dataclass(frozen=True)
class LedgerEntry:
    """One structure set that the node made.

    Attributes:
        id: The private digest of its UID. `frame` and `scan` are those of its patient with its frame, and its CT.
        series: The queue's name for the CT.
        made: In seconds since 1970.
    """

    id: str
    series: str
    frame: str
    scan: str
    made: float
    record: Record


def _entry(record: str, **columns: Any) -> LedgerEntry:
    return LedgerEntry(**columns, record=Record.model_validate_json(record))


class Ledger(Database):
    """It lies beside the queue, which therefore keeps the format that earlier releases read."""

    def __init__(self, state: Path) -> None:
        self.state = state
        super().__init__(state / FILE_NAME, FORMAT_VERSION, _SCHEMA)

    @classmethod
    def create(cls, state: Path) -> "Ledger":
        """For the node, which alone makes the files."""
        if not (state / KEY_FILE).exists():
            if (state / FILE_NAME).exists():
                log.warning("%s is gone, so a new key is made. Earlier patients can no longer be found.", KEY_FILE)
            with private_file(state / KEY_FILE) as partial:
                partial.write_bytes(secrets.token_bytes(KEY_BYTES))
        ledger = cls(state)
        ledger.digest("a damaged key stops the start")
        return ledger

    @cached_property
    def _key(self) -> bytes:
        file = self.state / KEY_FILE
        try:
            key = file.read_bytes()
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}. Run this as the node's user.") from error
        if len(key) != KEY_BYTES:
            raise InputError(f"{file} is damaged. Restore it; or delete it, and lose the way to earlier patients.")
        return key

    def digest(self, *values: object) -> str:
        """A name for these values that nobody can make without the key. Case and padding do not count."""
        texts = [unicodedata.normalize("NFC", str(value or "")).strip(" \0\t\r\n").casefold() for value in values]
        return hmac.new(self._key, repr(texts).encode(), "sha256").hexdigest()[:32]

    def contours(self, entry: str) -> Path:
        return self.state / "delivered" / f"{entry}.npz"

    def note_patient(self, series: str, patient_id: object) -> None:
        with self._transaction() as db:
            db.execute("REPLACE INTO patients VALUES (?, ?)", (series, self.digest(patient_id)))

    def knows(self, series: str) -> bool:
        return bool(self._read("SELECT 1 FROM patients WHERE series = ?", series))

    def series_of(self, patient_id: str) -> list[str]:
        return [row[0] for row in self._read("SELECT series FROM patients WHERE patient = ?", self.digest(patient_id))]

    def add(self, entry: LedgerEntry) -> None:
        values = vars(entry) | {"record": entry.record.model_dump_json()}
        with self._transaction() as db:
            db.execute("INSERT OR IGNORE INTO deliveries VALUES (:id, :series, :frame, :scan, :made, :record)", values)

    def entries(self, **equal: str) -> list[LedgerEntry]:
        """Those with these values, or all, oldest first."""
        where = " AND ".join(f"{column} = ?" for column in equal) or "1"
        rows = self._read(f"SELECT * FROM deliveries WHERE {where} ORDER BY made", *equal.values())
        return [_entry(**row) for row in rows]

    def has_seen(self, structure_set: str) -> bool:
        return bool(self._read("SELECT 1 FROM seen WHERE id = ?", structure_set))

    def note_seen(self, structure_set: str, updated: LedgerEntry | None) -> None:
        """Remember the digest of a structure set that came in, and in the same step what it has changed."""
        with self._transaction() as db:
            db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (structure_set,))
            if updated:
                record = updated.record.model_dump_json()
                db.execute("UPDATE deliveries SET record = ? WHERE id = ?", (record, updated.id))

    def records(self) -> list[Record]:
        """One for each series. Of a series that was contoured again, the latest that has edits, or else the latest."""
        entries = sorted(self.entries(), key=lambda entry: bool(entry.record.edits))
        return list({entry.series: entry.record for entry in entries}.values())


@contextmanager
def opened(state: Path) -> Iterator[Ledger]:
    """The ledger of a node, for a person who asks about its patients."""
    if not (state / FILE_NAME).is_file():
        raise InputError(f"{state} holds no record of patients or edits yet. Start this release's node on it once.")
    with closing(Ledger(state)) as ledger:
        yield ledger
