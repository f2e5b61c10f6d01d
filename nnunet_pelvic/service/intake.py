"""Takes objects in, from the network or a folder, and deletes them when their time is up."""

import hashlib
import logging
import shutil
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from io import BytesIO

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, ImplicitVRLittleEndian

from nnunet_pelvic.service.completeness import Slice
from nnunet_pelvic.service.config import NodeConfig
from nnunet_pelvic.service.disk import digest, require_room, write_durably
from nnunet_pelvic.service.network import NOT_UNDERSTOOD, OUT_OF_RESOURCES, SUCCESS
from nnunet_pelvic.service.queue import Queue

log = logging.getLogger(__name__)

CT_CLASSES = (CTImageStorage, EnhancedCTImageStorage)
DAY_S = 86400
_PLACEMENT = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")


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
    """The one writer of the images in the state folder."""

    def __init__(self, config: NodeConfig, queue: Queue) -> None:
        self.config, self.queue = config, queue
        self._lock = threading.Lock()
        self._open: set[Transfer] = set()
        self._unrecorded: dict[Slice, str] = {}  # refused while not even the queue could be written

    def take(self, content: bytes, transfer: Transfer) -> int:
        """Store a DICOM file if it is CT, and return the status to answer with. Other objects are dropped."""
        try:
            dataset = dcmread(BytesIO(content), force=True)
            if (dataset.get("SOPClassUID") or dataset.file_meta.MediaStorageSOPClassUID) not in CT_CLASSES:
                return SUCCESS
            image = _identify(dataset)
        except Exception:  # pydicom has no one error for damaged data
            log.warning("Refused an object from %s whose header is damaged or lacks a UID.", transfer.sender)
            transfer.spoilt = True
            return NOT_UNDERSTOOD
        try:
            image = _measure(image, dataset, len(content), self.config.max_object_mb * 2**20)
        except Exception:
            log.warning("Series %s: refused a slice that is damaged or larger than max_object_mb.", image.series)
        with self._lock:
            self._open.add(transfer)
            transfer.series.add(image.series)
            try:
                return self._store(image, content, transfer)
            except (OSError, sqlite3.Error) as error:
                log.warning("Series %s: refused a slice: %s.", image.series, error)
                if isinstance(error, sqlite3.Error):
                    self._unrecorded[image] = transfer.sender
                return OUT_OF_RESOURCES

    def _store(self, image: Slice, content: bytes, transfer: Transfer) -> int:
        if not self.queue.expect(image, transfer.id, transfer.sender):
            return SUCCESS if image.content else NOT_UNDERSTOOD
        if not image.content:
            return NOT_UNDERSTOOD
        if self.queue.count(image.series) > self.config.max_slices:
            raise OSError(f"the series has more than {self.config.max_slices} slices (max_slices)")
        require_room(self.config.state, len(content), self.config.min_free_gb)
        write_durably(self.queue.images(image.series) / f"{image.name}.dcm", content)
        self.queue.stored(image)
        return SUCCESS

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
        with self._lock:
            for job in self.queue.older_than(time.time() - self.config.keep_days * DAY_S):
                self.queue.forget_images(job)
                folders = [self.queue.images(job.id)] + [self.queue.result(job).parent] * (job.state != "sending")
                for folder in filter(lambda path: path.exists(), folders):
                    shutil.rmtree(folder)
                if job.state in ("receiving", "contouring"):
                    self.queue.update(job, state="set aside", reason="Its images were deleted unused. Send it again.")
                elif job.state != "sending":
                    self.queue.update(job, purged=True)
                    log.info("Series %s: deleted from this node.", job.id)


def _identify(dataset: Dataset) -> Slice:
    if not dataset.SeriesInstanceUID or not dataset.SOPInstanceUID:
        raise ValueError("a UID is empty")
    series = digest(dataset.get("PatientID"), dataset.get("StudyInstanceUID"), dataset.SeriesInstanceUID)
    return Slice(series, digest(dataset.SOPInstanceUID))


def _number(dataset: Dataset, keyword: str) -> float | None:
    """An optional number; one that is malformed counts as absent."""
    try:
        value = float(dataset.get(keyword))
    except (TypeError, ValueError):
        return None
    return value if abs(value) < 2**31 else None


def _measure(image: Slice, dataset: Dataset, size: int, max_bytes: float) -> Slice:
    """`image` with its place in the series, and a digest that does not depend on how its pixels were encoded."""
    frames = int(_number(dataset, "NumberOfFrames") or 1)
    if max(size, 2 * frames * dataset.Rows * dataset.Columns) > max_bytes:
        raise ValueError("too large")
    position = None
    counts = [_number(dataset, keyword) or 0 for keyword in ("ImagesInAcquisition", "NumberOfSeriesRelatedInstances")]
    if dataset.SOPClassUID == EnhancedCTImageStorage:
        position = float(_number(dataset, "ConcatenationFrameOffsetNumber") or 0)
        counts = [_number(dataset, "InConcatenationTotalNumber") or 1 + ("ConcatenationUID" in dataset)]
    elif "LOCALIZER" not in (dataset.get("ImageType") or ()):
        along_row, along_column = np.array(dataset.ImageOrientationPatient, float).reshape(2, 3)
        corner = np.asarray_chkfinite(dataset.ImagePositionPatient, float)
        position = round(float(np.cross(along_row, along_column) @ corner), 3)
    if "TransferSyntaxUID" not in dataset.file_meta:  # a file with no preamble
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    pixels = hashlib.sha256(dataset.pixel_array.astype("<i4").tobytes()).hexdigest()
    scale = [_number(dataset, keyword) for keyword in ("RescaleSlope", "RescaleIntercept")]
    placement = [np.array(dataset.get(keyword) or (), float).round(3).tolist() for keyword in _PLACEMENT]
    number = _number(dataset, "InstanceNumber")
    return replace(
        image,
        content=digest(pixels, scale, placement, dataset.get("FrameOfReferenceUID")),
        number=None if number is None else int(number),
        position=position,
        thickness=_number(dataset, "SliceThickness"),
        announced=int(max(counts)),
        frames=frames,
    )
