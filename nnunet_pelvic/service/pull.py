"""Bulk export from a query/retrieve service, such as ARIA's DICOM daemon, by C-FIND and C-MOVE."""

import logging
import re
import shutil
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

from filelock import FileLock, Timeout
from pydicom import Dataset, dcmread
from pynetdicom import Association, build_context
from pynetdicom.status import code_to_category

from nnunet_pelvic.dicom.structure_set_header import item
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import PARTIAL_PREFIX
from nnunet_pelvic.service import network
from nnunet_pelvic.service.config import Endpoint, Peer
from nnunet_pelvic.service.disk import digest, remove_partials, require_room, write_durably
from nnunet_pelvic.work import track

log = logging.getLogger(__name__)

FIND, MOVE = "1.2.840.10008.5.1.4.1.2.2.1", "1.2.840.10008.5.1.4.1.2.2.2"  # study root
PREFIXES = {"CT": "CT", "RTSTRUCT": "RS", "RTPLAN": "RP", "RTDOSE": "RD"}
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
        problem: Why the patient's folder is absent or not up to date; empty if all is well.
    """

    patient_id: str
    folder: Path
    objects: Counter[str] = field(default_factory=Counter)
    fetched: int = 0
    problem: str = ""


def pull(patient_ids: Sequence[str], output: Path, config: PullConfig) -> list[Pulled]:
    """Fetch every CT, structure set, plan and dose of these patients, each into a folder of `output`.

    Files appear in a patient's folder only once all of them have come. Running it again fetches only what is missing.
    """
    output.mkdir(parents=True, exist_ok=True)
    inbox, results = _Inbox(config), []
    try:
        with (
            FileLock(output / ".pull.lock", timeout=0),
            network.listening(config, config.host or _address_facing(config.archive), inbox.store, senders=None),
        ):
            for number, patient_id in enumerate(track(patient_ids, "Fetching", len(patient_ids)), 1):
                results.append(result := _pull_patient(patient_id, output / _folder_name(patient_id), inbox))
                done = f"{result.objects.total()} objects, {result.fetched} of them new."
                log.info("Patient %d of %d: %s", number, len(patient_ids), result.problem or done)
    except Timeout as error:
        raise InputError(f"Another pull is writing to {output}. Wait for it, or give another output.") from error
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

    def store(self, association: Association, content: bytes) -> int:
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


def _series(association: Association, patient_id: str) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """The keys of each wanted series, and its file names by SOP Instance UID."""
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
            if len(uids) < int(series.get("NumberOfSeriesRelatedInstances") or 1):
                raise InputError(f"The archive lists only {len(uids)} objects of a series. Raise its limit on answers.")
            yield keys, {uid: _file_name(modality, uid) for uid in sorted(uids)}


def _move(association: Association, config: PullConfig, query: Dataset) -> int | None:
    *_, (last, _) = association.send_c_move(query, config.ae_title, MOVE)
    if last.get("Status") == UNKNOWN_DESTINATION:
        raise network.Unreachable(
            f"{config.archive} does not know {config.ae_title}. Register it there, with this machine's address and "
            f"port {config.port}."
        )
    return last.get("Status")


def _pull_patient(patient_id: str, folder: Path, inbox: _Inbox) -> Pulled:
    config, staging = inbox.config, folder.with_name(PARTIAL_PREFIX + folder.name)
    remove_partials(staging)

    def absent(files: dict[str, str]) -> list[str]:
        return [uid for uid, name in files.items() if not (folder / name).exists() and not (staging / name).exists()]

    contexts = [build_context(service, network.PLAIN_SYNTAXES) for service in (FIND, MOVE)]
    try:
        with network.connected(config, config.archive, contexts, wait_s=MOVE_WAIT_S) as association:
            if association.rejected_contexts:
                raise network.Unreachable(f"{config.archive} offers no study-root C-FIND and C-MOVE. Enable both.")
            series = list(_series(association, patient_id))
            files = {uid: name for _, names in series for uid, name in names.items()}
            needed, failure = absent(files), ""
            inbox.strangers = 0
            inbox.wanted = {(patient_id, uid): staging / name for uid, name in files.items()}
            for keys, names in series:
                uids = absent(names)
                batches = [uids[start : start + UIDS_A_MOVE] for start in range(0, len(uids), UIDS_A_MOVE)]
                moves = [_query("IMAGE", **keys, SOPInstanceUID=batch) for batch in batches]
                for query in [_query("SERIES", **keys)] if len(uids) == len(names) else moves:
                    staging.mkdir(exist_ok=True)
                    status = _move(association, config, query)
                    if status is None or code_to_category(status) != "Success":
                        failure = f" ({_describe(status)})"
                    if inbox.trouble:
                        raise OSError(f"{folder.parent} cannot be written: {inbox.trouble.strerror}.")
    except network.Unreachable:
        raise
    except InputError as error:
        return Pulled(patient_id, folder, problem=str(error))
    except RuntimeError:  # pynetdicom's word for an association that has ended
        return Pulled(patient_id, folder, problem="The archive broke off. Run the command again.")
    finally:
        inbox.wanted = {}

    objects = Counter(modality for name in files.values() for modality in PREFIXES if name[:2] == PREFIXES[modality])
    if not files:
        problem = "The archive has no CT or RT object under this ID. Check it, and its leading zeros."
    elif inbox.strangers and absent(files):
        problem = "The archive sent objects with another patient ID or UID than it had listed. Correct the study there."
    elif lost := len(absent(files)):
        problem = (
            f"{lost} of {len(files)} objects did not come{failure}. Check that the archive sends {config.ae_title} to "
            f"this machine's port {config.port}, and run the command again."
        )
    else:
        problem = ""
        _publish(staging, folder, set(files.values()))
    return Pulled(patient_id, folder, objects, len(needed) - len(absent(files)), problem)


def _publish(staging: Path, folder: Path, names: set[str]) -> None:
    if not staging.exists():
        return
    for path in list(staging.iterdir()):
        if path.name not in names:  # gone from the archive since an earlier run
            path.unlink()
        elif folder.exists():
            path.replace(folder / path.name)
    if folder.exists():
        shutil.rmtree(staging)
    else:
        staging.rename(folder)
