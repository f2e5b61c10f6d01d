"""After delivery: the node keeps what it sent, and measures the edits when the structure set comes back."""

import hashlib
import logging
import sqlite3
import time
from collections import Counter
from dataclasses import replace
from datetime import datetime
from math import inf
from pathlib import Path

from pydicom import Dataset

from nnunet_pelvic.cohort.find import find_contours
from nnunet_pelvic.dicom.authorship import authorship
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.elements import code, items, open_dicom
from nnunet_pelvic.dicom.index import Header, read_header
from nnunet_pelvic.dicom.placement import on_one_stack
from nnunet_pelvic.dicom.structure_set import StructureSet, read_structure_set
from nnunet_pelvic.evaluation.monitoring.delivered import read_delivery
from nnunet_pelvic.evaluation.monitoring.edits import InMemory, Unrelated, measure_edits
from nnunet_pelvic.evaluation.monitoring.records import Record
from nnunet_pelvic.evaluation.monitoring.result import Monitoring
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.service.config import NodeConfig
from nnunet_pelvic.service.disk import digest
from nnunet_pelvic.service.intake import DAY_S, Intake
from nnunet_pelvic.service.kept_contours import read_contours, write_contours
from nnunet_pelvic.service.ledger import LedgerEntry
from nnunet_pelvic.service.queue import Job

log = logging.getLogger(__name__)

MOST_KILLS = 3  # of the node while it measures one set, which may be what exhausts its memory
PURGE_EVERY_S = 600


class FollowUp:
    """No error's own words reach the log from here: they may quote an ROI name, and people type surnames into those.

    Attributes:
        drifts: A sentence on each drift that lasts.
    """

    def __init__(self, config: NodeConfig, intake: Intake) -> None:
        self.config = config
        self.intake = intake
        self.queue = intake.queue
        self.ledger = intake.ledger
        self.drifts: dict[tuple[object, ...], str] = {}
        self._is_caught_up = False
        self._has_news = True
        self._purged = -inf

    def keep(self, job: Job) -> None:
        """Enter a series' result in the ledger, once. Whatever goes wrong here must not hold up its delivery."""
        try:
            self._keep(job, self.queue.result(job))
        except Exception as error:
            log.warning("Series %s: its contours cannot be kept for monitoring (%s).", job.id, type(error).__name__)

    def _keep(self, job: Job, result: Path) -> None:
        dataset, header = _headers(result)
        name = self.ledger.digest(header.sop_uid)
        if self.ledger.entries(id=name):
            return
        made = result.stat().st_mtime
        (source,) = find_contours(result).cases
        record, delivery = read_delivery(source, datetime.fromtimestamp(made))
        slices = [self.queue.images(job.id) / f"{digest(uid)}.dcm" for uid in header.references]
        if all(file.exists() for file in slices):
            write_contours(self.ledger.contours(name), delivery, CtSeries.from_files(slices).grid)
        frame = self.ledger.digest(dataset.get("PatientID"), header.frames[0])
        scan = self.ledger.digest(dataset.get("PatientID"), header.series[0])
        self.ledger.add(LedgerEntry(name, job.id, frame, scan, made, record.model_copy(update={"case": job.id})))
        self._has_news = True

    def follow_up(self) -> None:
        """Measure the structure sets that have come to rest, and look for drift."""
        if not self._is_caught_up:
            self._catch_up()
        for file in sorted(self.intake.inbox.glob("*.*")):
            if file.is_file() and time.time() - file.stat().st_mtime >= self.config.quiet_seconds:
                self._take(file)
        if self._has_news:
            self._has_news = False
            self._look_for_drift()
        if time.time() - self._purged > PURGE_EVERY_S:
            self._purge()

    def _catch_up(self) -> None:
        """Enter what an earlier release, or a node that was killed, has left on the disk."""
        for job in self.queue.older_than(inf):
            result = self.queue.result(job)
            files = [result] if result.exists() else list(self.queue.images(job.id).glob("*.dcm"))
            header = read_header(files[0]) if files and not self.ledger.knows(job.id) else None
            if header and not header.damage:
                self.ledger.note_patient(job.id, open_dicom(header.file, pixels=False).get("PatientID"))
            if job.offered and result.exists():
                self.keep(job)
        self._is_caught_up = True

    def _take(self, file: Path) -> None:
        """The file's ending counts the attempts, each before it is made."""
        kills = int(file.suffix[1:])
        attempt = file.replace(file.with_suffix(f".{kills + 1}"))
        try:
            if kills >= MOST_KILLS:
                raise MemoryError
            self._measure(attempt)
        except (OSError, sqlite3.Error):  # the disk's fault, and not the set's
            attempt.replace(file)
            raise
        except Exception as error:
            log.warning("A structure set that came back cannot be measured (%s).", type(error).__name__)
        attempt.unlink()

    def _measure(self, file: Path) -> None:
        """Each set is looked at once. So one that came with the CT is no edit, even if it is sent again later."""
        dataset, header = _headers(file)
        entry, frame = self._delivered(dataset, header, arrived=file.stat().st_mtime) or (None, None)
        returned = read_structure_set(file, *filter(None, [frame, *header.frames]))
        name = self.ledger.digest(dataset.get("PatientID"), header.sop_uid, header.series, _content(returned))
        if not self.ledger.has_seen(name):
            self.ledger.note_seen(name, entry and self._updated(entry, on_one_stack(returned)))
            self._has_news = True
        if entry and entry.scan in self._scans(dataset, header):
            self.intake.forget_structure_set(header)

    def _updated(self, entry: LedgerEntry, returned: StructureSet) -> LedgerEntry | None:
        """The entry with the edits in a set that answers it. None if there is nothing to measure."""
        contours = self.ledger.contours(entry.id)
        if not contours.exists():
            log.warning("Series %s: a structure set came back after keep_contours_days, too late.", entry.series)
            return None
        delivery = read_contours(contours)
        source = InMemory(
            path=returned.file,
            rois=returned.structures,
            scan=delivery.grid,
            status=returned.approval,
            faulty=returned.unreadable,
        )
        try:
            review, edits = measure_edits(delivery, source)
        except Unrelated:
            log.info("Series %s: a structure set came with none of the delivered structures.", entry.series)
            return None
        record = entry.record.after(review, edits)
        outcome = f"The {record.review} one before it stands." if record is entry.record else _summary(record)
        log.info("Series %s: its structure set came back %s. %s", entry.series, review, outcome)
        return replace(entry, record=record)

    def _scans(self, dataset: Dataset, header: Header) -> set[str]:
        return {self.ledger.digest(dataset.get("PatientID"), series) for series in header.series}

    def _delivered(self, dataset: Dataset, header: Header, arrived: float) -> tuple[LedgerEntry, str] | None:
        """The delivery that a structure set answers, and their frame of reference. None if it came with a CT."""
        for frame in header.frames:
            entries = self.ledger.entries(frame=self.ledger.digest(dataset.get("PatientID"), frame))
            entry = self._among([entry for entry in entries if entry.made < arrived], dataset, header)
            if entry:
                return entry, frame
        return None

    def _among(self, entries: list[LedgerEntry], dataset: Dataset, header: Header) -> LedgerEntry | None:
        """Of the earlier deliveries in its frame: the one that it names, or the latest on its CT.

        A planning system may resample a CT, or give it new UIDs. Then the frame must do, if it has only one delivered
        CT, and the set is not simply that of another CT that the node has been sent.
        """
        predecessors = items(dataset, "PredecessorStructureSetSequence")
        uids = [header.sop_uid, *(code(item, "ReferencedSOPInstanceUID") for item in predecessors)]
        named = [entry for entry in entries if entry.id in map(self.ledger.digest, uids)]
        on_its_ct = [entry for entry in entries if entry.scan in self._scans(dataset, header)]
        if named or on_its_ct:
            return (named or on_its_ct)[-1]
        if len({entry.series for entry in entries}) != 1:
            return None
        names = (digest(dataset.get("PatientID"), header.study, series) for series in header.series)
        is_of_another_ct = any(self.ledger.knows(name) for name in names)
        has_our_rois = any(roi.ours for roi in authorship(dataset))
        return entries[-1] if has_our_rois or not is_of_another_ct else None

    def _look_for_drift(self) -> None:
        drifts: dict[tuple[object, ...], str] = {}
        for drift in Monitoring(self.ledger.records()).current_drifts:
            chart = drift.chart
            key = (chart.subject, chart.model, chart.measure, drift.run.rose)
            drifts[key] = str(drift)
            if key not in self.drifts:
                log.warning("Drift with the model %s. %s See `nnunet-pelvic monitor`.", chart.model, drift)
        self.drifts = drifts

    def _purge(self) -> None:
        deadline = time.time() - self.config.keep_contours_days * DAY_S
        for file in self.ledger.contours("").parent.glob("*.npz"):
            if file.stat().st_mtime < deadline:
                file.unlink()
        self._purged = time.time()


def _headers(file: Path) -> tuple[Dataset, Header]:
    header = read_header(file)
    if header is None or header.damage:
        raise ValueError("it is damaged")
    return open_dicom(file, pixels=False), header


def _content(structure_set: StructureSet) -> str:
    """A digest that does not depend on how the set was encoded."""
    content = hashlib.sha256(structure_set.approval.encode())
    for roi in structure_set.structures:
        content.update(roi.name.encode(errors="replace"))
        for polygon in roi.shape.polygons if isinstance(roi.shape, Contours) else ():
            content.update(polygon.tobytes())
    return content.hexdigest()


def _summary(record: Record) -> str:
    if not record.edits:
        return "It is not counted."
    outcomes = Counter(edit.outcome for edit in record.edits.values())
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    return f"Added path: {record.apl_mm:.0f} mm. Structures: {counts}."
