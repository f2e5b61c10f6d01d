"""Hands a structure set, and its quality page, to the planning system."""

from io import BytesIO
from pathlib import Path

from pydicom import Dataset, dcmread
from pynetdicom import build_context
from pynetdicom.status import code_to_category

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.service.config import NodeConfig, Peer
from nnunet_pelvic.service.disk import write_durably
from nnunet_pelvic.service.network import OUT_OF_RESOURCES, PLAIN_SYNTAXES, Unreachable, connected
from nnunet_pelvic.service.page_object import page_object

ALREADY_THERE = 0x0111


def deliver(path: Path, config: NodeConfig) -> None:
    """Raises `Unreachable` if waiting may help, and `InputError` if the destination refuses the structure set."""
    _hand_over(path.read_bytes(), "RS", config)


def deliver_page(path: Path, picture: Path, config: NodeConfig) -> str:
    """Send the quality page of the structure set at `path`. Returns why it did not arrive, if it did not."""
    try:
        content = BytesIO()
        page_object(picture, dcmread(path)).save_as(content, enforce_file_format=True)
        _hand_over(content.getvalue(), "SC", config)
    except Exception as error:  # the structure set is there, and must not wait or go again for this
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}."
        return f"The quality page, a Secondary Capture image, was not delivered: {cause}"
    return ""


def _hand_over(content: bytes, prefix: str, config: NodeConfig) -> None:
    dataset = dcmread(BytesIO(content))
    if config.send_to:
        _store(dataset, config.send_to, config)
    folder = config.import_folder
    if folder:
        try:
            folder.stat()  # never make it again: it may be a share that is not mounted
            write_durably(folder / f"{prefix}.{dataset.SOPInstanceUID}.dcm", content)
        except OSError as error:
            raise Unreachable(f"{folder} cannot be written: {error.strerror}.") from error


def _store(dataset: Dataset, peer: Peer, config: NodeConfig) -> None:
    # A context for each syntax lets the file go as it is: long contours do not fit in explicit VR.
    contexts = [build_context(dataset.SOPClassUID, syntax) for syntax in PLAIN_SYNTAXES]
    with connected(config, peer, contexts) as association:
        status = association.send_c_store(dataset).get("Status")
    if status is None or status & 0xFF00 == OUT_OF_RESOURCES:
        raise Unreachable(f"{peer} broke off or is out of resources.")
    if status != ALREADY_THERE and code_to_category(status) not in ("Success", "Warning"):
        raise InputError(f"{peer} refused it with status 0x{status:04X}. Check that it has the CT.")
