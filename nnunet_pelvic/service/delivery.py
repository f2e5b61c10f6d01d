"""Hands a structure set to the planning system."""

from pathlib import Path

from pydicom import dcmread
from pynetdicom import build_context
from pynetdicom.status import code_to_category

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.service.config import NodeConfig
from nnunet_pelvic.service.disk import write_durably
from nnunet_pelvic.service.network import OUT_OF_RESOURCES, PLAIN_SYNTAXES, Unreachable, connected

ALREADY_THERE = 0x0111


def deliver(path: Path, config: NodeConfig) -> None:
    """Raises `Unreachable` if waiting may help, and `InputError` if the destination refuses this object."""
    structure_set = dcmread(path)
    if peer := config.send_to:
        # A context for each syntax lets the file go as it is: long contours do not fit in explicit VR.
        contexts = [build_context(structure_set.SOPClassUID, syntax) for syntax in PLAIN_SYNTAXES]
        with connected(config, peer, contexts) as association:
            status = association.send_c_store(structure_set).get("Status")
        if status is None or status & 0xFF00 == OUT_OF_RESOURCES:
            raise Unreachable(f"{peer} broke off or is out of resources.")
        if status != ALREADY_THERE and code_to_category(status) not in ("Success", "Warning"):
            raise InputError(f"{peer} refused the structure set with status 0x{status:04X}. Check that it has the CT.")
    if folder := config.import_folder:
        try:
            folder.stat()  # never make it again: it may be a share that is not mounted
            write_durably(folder / f"RS.{structure_set.SOPInstanceUID}.dcm", path.read_bytes())
        except OSError as error:
            raise Unreachable(f"{folder} cannot be written: {error.strerror}.") from error
