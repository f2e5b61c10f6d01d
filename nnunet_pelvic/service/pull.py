"""Bulk export from a query/retrieve service, such as ARIA's DICOM daemon, by C-FIND and C-MOVE."""

import logging
import re
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

from pydicom import Dataset, dcmread
from pynetdicom import Association, build_context
from pynetdicom.status import code_to_category

from nnunet_pelvic.dicom.structure_set_header import item
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import exclusive
from nnunet_pelvic.scratch import PARTIAL_PREFIX, clear_dead
from nnunet_pelvic.service import network
from nnunet_pelvic.service.config import Endpoint, Peer
from nnunet_pelvic.service.disk import digest, require_room, write_durably
from nnunet_pelvic.work import track

log = logging.getLogger(__name__)

FIND, MOVE = "1.2.840.10008.5.1.4.1.2.2.1", "1.2.840.10008.5.1.4.1.2.2.2"  # study root
PREFIXES = {"CT": "CT", "RTSTRUCT": "RS", "RTDOSE": "RD", "RTPLAN": "RP"}  # in the order of fetching
MOVE_WAIT_S = 900  # some archives say nothing until a whole series has gone
UIDS_A_MOVE = 100
UNKNOWN_DESTINATION = 0xA801


class PullConfig(Endpoint):
    """Where to fetch from, and where the archive sends to. `host` is by default the address that faces the archive."""

    archive: Peer
    host: str | None = None
    max_object_mb: float = 1000


@dataclass(frozen=True)
class Pulled:
    """What became of one patient.

    Attributes:
        objects: How many the archive has, by modality.
        fetched: How many of them this run fetched.
        problem: Why the patient's folder is absent or lacks something; empty if all is well.
    """

    patient_id: str
    folder: Path
    objects: Counter[str] = field(default_factory=Counter)
    fetched: int = 0
    problem: str = ""


def pull(patient_ids: Sequence[str], output: Path | str, config: PullConfig) -> list[Pulled]:
    """Fetch every CT, structure set, plan and dose of these patients, each into a folder of `output`.

    A CT appears in the patient's folder only once all its slices have come. What the archive cannot send costs only
    itself, and is reported. Running it again fetches only what is missing.
    """
    output = Path(output)
    inbox = _Inbox(config)
    host = config.host or _address_facing(config.archive)
    results = []
    with exclusive(output), network.listening(config, host, inbox.store, senders=None):
        for number, patient_id in enumerate(track(patient_ids, "Fetching", len(patient_ids)), 1):
            result = _pull_patient(patient_id, output / _folder_name(patient_id), inbox)
            done = f"{result.objects.total()} objects, {result.fetched} of them new."
            log.info("Patient %d of %d: %s", number, len(patient_ids), result.problem or done)
            results.append(result)
    return results


def _address_facing(peer: Peer) -> str:
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # only chooses a route: nothing is sent
            return probe.getsockname()[0]
    except OSError as error:
        raise InputError(f"{peer} cannot be reached: {error}. Check its address.") from error


def _folder_name(patient_id: str) -> str:
    """The ID itself where that is safe and distinct on every file system."""
    plain = re.sub(r"[^A-Za-z0-9_-]|^-", "_", patient_id)
    if plain == patient_id.upper() == patient_id and not re.fullmatch(r"CON|PRN|AUX|NUL|(COM|LPT)\d", plain):
        return plain
    return f"{plain}+{digest(patient_id)[:6]}"


def _file_name(modality: str, uid: str) -> str:
    return f"{PREFIXES[modality]}.{uid if re.fullmatch(r'[0-9][0-9.]{0,63}', uid) else digest(uid)}.dcm"


class _Inbox:
    """Stores the objects that were asked for, and refuses any other."""

    def __init__(self, config: PullConfig) -> None:
        self.config = config
        self.wanted: dict[tuple[str, str], Path] = {}  # by patient ID and SOP Instance UID
        self.trouble: OSError | None = None
        self.strangers = 0
        self.has_heard = False  # from the archive, which proves that it knows the way here

    def store(self, association: Association, content: bytes) -> int:
        self.has_heard = True
        header = dcmread(BytesIO(content), stop_before_pixels=True)
        path = self.wanted.get((_text(header, "PatientID"), _text(header, "SOPInstanceUID")))
        if path is None:
            self.strangers += 1
            return network.NOT_AUTHORISED
        try:
            require_room(path.parent, len(content), self.config.min_free_gb)
            write_durably(path, content)
        except OSError as error:
            self.trouble = error
            return network.OUT_OF_RESOURCES
        return network.SUCCESS


def _text(dataset: Dataset, keyword: str) -> str:
    return str(dataset.get(keyword) or "").strip()


def _query(level: str, **keys: str | list[str]) -> Dataset:
    query = item(QueryRetrieveLevel=level, **keys)
    if not str(keys).isascii():
        query.SpecificCharacterSet = "ISO_IR 192"
    return query


def _find(association: Association, level: str, **keys: str) -> list[Dataset]:
    """All matches. A list that the archive cut short would pass for a smaller patient, so that is an error."""
    answers = list(association.send_c_find(_query(level, **keys), FIND))
    status = answers[-1][0].get("Status")
    matches = [match for _, match in answers[:-1] if match is not None]
    if status != network.SUCCESS or len(matches) != len(answers) - 1:
        raise InputError(f"The archive did not finish a query ({_describe(status)}). Run the command again.")
    return matches


def _describe(status: int | None) -> str:
    return "no answer" if status is None else f"status 0x{status:04X}"


@dataclass(frozen=True)
class _Series:
    """Attributes:
    keys: The UIDs that find it.
    files: File names by SOP Instance UID.
    unlisted: How many more objects the archive counts than it lists.
    """

    modality: str
    keys: dict[str, str]
    files: dict[str, str]
    unlisted: int


def _series(association: Association, patient_id: str) -> Iterator[_Series]:
    for study in _find(association, "STUDY", PatientID=patient_id, StudyInstanceUID=""):
        if _text(study, "PatientID") != patient_id or not (study_uid := _text(study, "StudyInstanceUID")):
            continue  # some archives match loosely
        found = _find(
            association,
            "SERIES",
            StudyInstanceUID=study_uid,
            SeriesInstanceUID="",
            Modality="",
            NumberOfSeriesRelatedInstances="",
        )
        for series in found:
            if (modality := _text(series, "Modality")) not in PREFIXES:
                continue
            keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": _text(series, "SeriesInstanceUID")}
            uids = {_text(image, "SOPInstanceUID") for image in _find(association, "IMAGE", **keys, SOPInstanceUID="")}
            unlisted = max(int(series.get("NumberOfSeriesRelatedInstances") or 1) - len(uids), 0)
            yield _Series(modality, keys, {uid: _file_name(modality, uid) for uid in sorted(uids)}, unlisted)


def _connected(config: PullConfig) -> AbstractContextManager[Association]:
    contexts = [build_context(service, network.PLAIN_SYNTAXES) for service in (FIND, MOVE)]
    return network.connected(config, config.archive, contexts, wait_s=MOVE_WAIT_S)


def _move(association: Association, config: PullConfig, query: Dataset) -> int | None:
    *_, (last, _) = association.send_c_move(query, config.ae_title, MOVE)
    if last.get("Status") == UNKNOWN_DESTINATION:
        raise network.Unreachable(
            f"{config.archive} does not know {config.ae_title}. Register it there, with this machine's address and "
            f"port {config.port}."
        )
    return last.get("Status")


@dataclass(frozen=True)
class _Patient:
    """Objects come into a hidden folder, which a later run goes on with, and move to `folder` when they are whole."""

    folder: Path
    series: list[_Series]

    @property
    def staging(self) -> Path:
        return self.folder.with_name(PARTIAL_PREFIX + self.folder.name)

    def absent(self, series: _Series) -> list[str]:
        present = {path.name for folder in (self.folder, self.staging) for path in folder.glob("*.dcm")}
        return [uid for uid, name in series.files.items() if name not in present]

    def lacking(self) -> Counter[str]:
        """How many objects have not come, by modality."""
        return sum((Counter({s.modality: len(self.absent(s)) + s.unlisted}) for s in self.series), Counter())

    def moves(self) -> Iterator[Dataset]:
        """Requests for what is absent. RT objects are asked for singly if need be, since one may fail its series."""
        for series in self.series:
            if series.files and len(self.absent(series)) == len(series.files):
                yield _query("SERIES", **series.keys)
                if series.modality == "CT" or len(series.files) == 1:
                    continue
            uids = self.absent(series)
            step = UIDS_A_MOVE if series.modality == "CT" else 1
            for start in range(0, len(uids), step):
                yield _query("IMAGE", **series.keys, SOPInstanceUID=uids[start : start + step])

    def publish(self) -> None:
        listed = {name for series in self.series for name in series.files.values()}
        unfinished = [s for s in self.series if s.modality == "CT" and (s.unlisted or self.absent(s))]
        waiting = {name for series in unfinished for name in series.files.values()}
        staged = sorted(self.staging.glob("*.dcm"))
        if staged and not self.folder.exists() and all(path.name in listed - waiting for path in staged):
            self.staging.rename(self.folder)
            return
        for path in staged:
            if path.name not in listed:  # gone from the archive since an earlier run
                path.unlink()
            elif path.name not in waiting:
                self.folder.mkdir(exist_ok=True)
                path.replace(self.folder / path.name)


def _fetch(patient: _Patient, config: PullConfig, inbox: _Inbox) -> str:
    """Ask for all that is absent, on a new association whenever one breaks. Returns the last failure, if any."""
    moves = patient.moves()
    query = next(moves, None)
    failure = ""
    while query is not None:
        patient.staging.mkdir(parents=True, exist_ok=True)
        with _connected(config) as association:
            while query is not None:
                status = _move(association, config, query)
                if inbox.trouble:
                    raise OSError(f"{patient.folder.parent} cannot be written: {inbox.trouble.strerror}.")
                if status is None or code_to_category(status) != "Success":
                    failure = f" ({_describe(status)})"
                query = next(moves, None)
                if status is None or not association.is_established:
                    break
    return failure


def _pull_patient(patient_id: str, folder: Path, inbox: _Inbox) -> Pulled:
    config = inbox.config
    inbox.strangers = 0
    try:
        with _connected(config) as association:
            if association.rejected_contexts:
                raise network.Unreachable(f"{config.archive} offers no study-root C-FIND and C-MOVE. Enable both.")
            found = sorted(_series(association, patient_id), key=lambda series: list(PREFIXES).index(series.modality))
        patient = _Patient(folder, found)
        clear_dead(patient.staging)
        needed = patient.lacking()
        inbox.wanted = {(patient_id, uid): patient.staging / name for s in found for uid, name in s.files.items()}
        failure = _fetch(patient, config, inbox)
    except network.Unreachable:
        raise
    except InputError as error:
        return Pulled(patient_id, folder, problem=str(error))
    except RuntimeError:  # pynetdicom's word for an association that has ended
        return Pulled(patient_id, folder, problem="The archive broke off. Run the command again.")
    finally:
        inbox.wanted = {}

    objects = sum((Counter({s.modality: len(s.files) + s.unlisted}) for s in found), Counter[str]())
    lacking = patient.lacking()
    if not found:
        problem = "The archive has no CT or RT object under this ID. Check it, and its leading zeros."
    elif inbox.strangers and lacking:
        problem = "The archive sent objects with another patient ID or UID than it had listed. Correct the study there."
    else:
        patient.publish()
        problem = _explain(patient, objects, failure, inbox) if lacking else ""
    with suppress(OSError):
        patient.staging.rmdir()
    return Pulled(patient_id, folder, objects, needed.total() - lacking.total(), problem)


def _explain(patient: _Patient, objects: Counter[str], failure: str, inbox: _Inbox) -> str:
    """What did not come, the likely cause, and what became of the rest."""
    config = inbox.config
    lacking = patient.lacking()
    kinds = ", ".join(f"{count} {modality}" for modality, count in lacking.items())
    words = [f"{lacking.total()} of {objects.total()} objects did not come{failure}: {kinds}."]
    only_plans = set(lacking) == {"RTPLAN"}
    if any(series.unlisted for series in patient.series):
        words.append("The archive counts more than it lists; raise its limit on answers.")
    elif only_plans:
        words.append("The archive cannot export them; ARIA cannot export a plan that has no beams.")
    elif inbox.has_heard:
        words.append("The archive could not send them. Look in its log, and run the command again.")
    else:
        words.append(
            f"Check that the archive sends {config.ae_title} to this machine's port {config.port} and can export them, "
            "and run the command again."
        )
    if patient.folder.exists():
        words.append("All that is whole is in the patient's folder.")
    return " ".join(words)
