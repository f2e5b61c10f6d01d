"""Takes objects in, from the network or a folder, and deletes them when their time is up."""

import logging
import shutil
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

from pydicom import Dataset

from nnunet_pelvic.dicom.elements import open_dicom
from nnunet_pelvic.dicom.index import Header, kind_of, read_header
from nnunet_pelvic.service import arrival
from nnunet_pelvic.service.completeness import Slice
from nnunet_pelvic.service.config import NodeConfig
from nnunet_pelvic.service.disk import digest, require_room, write_durably
from nnunet_pelvic.service.ledger import Ledger
from nnunet_pelvic.service.network import NOT_UNDERSTOOD, OUT_OF_RESOURCES, SUCCESS
from nnunet_pelvic.service.queue import Queue

log = logging.getLogger(__name__)

DAY_S = 86400
MAX_STRUCTURE_SETS = 100  # in one frame of reference


@dataclass(eq=False)
class Transfer:
    """One association, or one spell of writing to a watched folder.

    Attributes:
        alive: Whether more may still come.
        spoilt: Whether it carried something so damaged that its series is unknown.
    """

    sender: str
    alive: Callable[[], bool] = lambda: True
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    series: set[str] = field(default_factory=set)
    spoilt: bool = False


class Intake:
    """The one writer of the images in the state folder. An object lies in `spool` while it is looked at."""

    def __init__(self, config: NodeConfig, queue: Queue, ledger: Ledger, spool: Path) -> None:
        self.config, self.queue, self.ledger, self.spool = config, queue, ledger, spool
        self.inbox = config.state / "inbox"  # structure sets, until it is known whether they answer a delivery
        self.max_bytes = config.max_object_mb * 2**20
        self._lock = threading.Lock()
        self._open: set[Transfer] = set()
        self._unrecorded: dict[Slice, str] = {}  # refused while not even the queue could be written

    def take(self, content: bytes, transfer: Transfer) -> int:
        """Store a DICOM file if it is CT or a structure set, drop any other, and return the status to answer with."""
        try:
            dataset = open_dicom(BytesIO(content), pixels=False)
            if not kind_of(dataset):
                raise ValueError("it does not say what it is")
            if kind_of(dataset) == "RTSTRUCT":
                return self._take_structure_set(content, arrival.may_hold_a_target(dataset))
            if not arrival.is_image(dataset):
                return SUCCESS
            image = arrival.identify(dataset)
        except Exception:  # pydicom has no one error for damaged data
            log.warning("Refused an object from %s whose header is damaged or lacks a UID.", transfer.sender)
            transfer.spoilt = True
            return NOT_UNDERSTOOD
        return self._take_image(image, dataset, content, transfer)

    @contextmanager
    def _spooled(self, content: bytes) -> Iterator[Header]:
        """The object as `contour` would see it. Raises `OSError` if the disk is full."""
        if len(content) > self.max_bytes:
            raise ValueError("too large")
        file = self.spool / uuid.uuid4().hex
        try:
            file.write_bytes(content)
            yield read_header(file) or Header(file, damage="it is not DICOM")
        finally:
            file.unlink(missing_ok=True)

    def _take_structure_set(self, content: bytes, may_hold_a_target: bool) -> int:
        """One with a target may come before its CT or after it, so it also waits under their frame of reference."""
        try:
            with self._spooled(content) as header, self._lock:
                folder = self.queue.structure_sets(arrival.frame_name(header))
                if header.damage or len(list(folder.glob("*.dcm"))) >= MAX_STRUCTURE_SETS:
                    raise ValueError("it cannot be used")
                require_room(self.config.state, len(content), self.config.min_free_gb)
                if may_hold_a_target:
                    write_durably(self._waiting(header), content)
                write_durably(self.inbox / f"{time.time_ns():020}-{uuid.uuid4().hex}.0", content)
        except ValueError:
            log.warning("Refused a structure set that is damaged, larger than max_object_mb, or one of too many.")
            return NOT_UNDERSTOOD
        except OSError as error:
            log.warning("Refused a structure set: %s.", error.strerror)
            return OUT_OF_RESOURCES
        return SUCCESS

    def _waiting(self, structure_set: Header) -> Path:
        return self.queue.structure_sets(arrival.frame_name(structure_set)) / f"{digest(structure_set.sop_uid)}.dcm"

    def forget_structure_set(self, header: Header) -> None:
        """One that came back edited has been measured, and no CT waits for it."""
        with self._lock:
            self._waiting(header).unlink(missing_ok=True)

    def add_structure_sets(self, series: str, image: Header) -> None:
        """Put the structure sets in the frame of reference of `image` with its series, where `contour` finds them."""
        with self._lock:
            for file in self.queue.structure_sets(arrival.frame_name(image)).glob("*.dcm"):
                write_durably(self.queue.images(series) / "structure-sets" / file.name, file.read_bytes())

    def _take_image(self, image: Slice, dataset: Dataset, content: bytes, transfer: Transfer) -> int:
        """A slice that is refused is noted too, so that its series waits for it."""
        refusal = NOT_UNDERSTOOD
        try:
            with self._spooled(content) as header:
                image = arrival.measure(image, header, dataset, self.max_bytes)
        except OSError as error:
            log.warning("Series %s: refused a slice: %s.", image.series, error.strerror)
            refusal = OUT_OF_RESOURCES
        except Exception:
            log.warning("Series %s: refused a slice that is damaged or larger than max_object_mb.", image.series)
        with self._lock:
            self._open.add(transfer)
            transfer.series.add(image.series)
            try:
                is_new = self.queue.expect(image, transfer.id, transfer.sender)
                if not self.ledger.knows(image.series):
                    self.ledger.note_patient(image.series, dataset.get("PatientID"))
                if not image.content:
                    return refusal
                if is_new:
                    self._store(image, content)
            except (OSError, sqlite3.Error) as error:
                log.warning("Series %s: refused a slice: %s.", image.series, error)
                if isinstance(error, sqlite3.Error):
                    self._unrecorded[image] = transfer.sender
                return OUT_OF_RESOURCES
        return SUCCESS

    def _store(self, image: Slice, content: bytes) -> None:
        if self.queue.count(image.series) > self.config.max_slices:
            raise OSError(f"the series has more than {self.config.max_slices} slices (max_slices)")
        require_room(self.config.state, len(content), self.config.min_free_gb)
        write_durably(self.queue.images(image.series) / f"{image.name}.dcm", content)
        self.queue.stored(image)

    def finish(self, transfer: Transfer, files: tuple[str, ...] = ()) -> None:
        """The sender has sent all that it meant to. A transfer that ends in any other way counts as broken off."""
        with self._lock:
            self.queue.finish("" if transfer.spoilt else transfer.id, files)
            self._open.discard(transfer)

    def arriving(self, series: str) -> bool:
        """Whether more of this series may be on its way."""
        with self._lock:
            for image, sender in list(self._unrecorded.items()):
                self.queue.expect(image, uuid.uuid4().hex, sender)
                del self._unrecorded[image]
            self._open = {transfer for transfer in self._open if transfer.alive()}
            return any(series in transfer.series for transfer in self._open)

    def purge(self) -> None:
        """Delete what came more than `keep_days` ago, except a structure set that still waits for its destination."""
        deadline = time.time() - self.config.keep_days * DAY_S
        with self._lock:
            for folder in self.queue.structure_sets().glob("*"):
                if folder.stat().st_mtime < deadline:
                    shutil.rmtree(folder)
            for job in self.queue.older_than(deadline):
                self.queue.forget_images(job)
                folders = [self.queue.images(job.id)] + [self.queue.result(job).parent] * (job.state != "sending")
                for folder in filter(lambda path: path.exists(), folders):
                    shutil.rmtree(folder)
                if job.state in ("receiving", "contouring"):
                    self.queue.update(job, state="set aside", reason="Its images were deleted unused. Send it again.")
                elif job.state != "sending":
                    self.queue.update(job, purged=True)
                    log.info("Series %s: deleted from this node.", job.id)
