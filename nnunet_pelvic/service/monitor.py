"""`monitor`: the edits that a node has measured, or those between two exports, as control charts."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.monitoring.output import CONTENTS, write_monitoring
from nnunet_pelvic.evaluation.monitoring.result import Monitoring
from nnunet_pelvic.evaluation.options import EvaluationOptions
from nnunet_pelvic.files import output_folder
from nnunet_pelvic.service import ledger, queue
from nnunet_pelvic.service.patient_list import read_patient_ids
from nnunet_pelvic.structures.protocol import Protocol


def monitor(
    delivered: Path | str,
    approved: Path | str | None = None,
    output: Path | str | None = None,
    *,
    protocol: Protocol | Path | str | None = None,
    aliases: Mapping[str, str] | None = None,
    tolerance_mm: float = EvaluationOptions.tolerance_mm,
    patients: Path | str | None = None,
    overwrite: bool = False,
) -> Monitoring:
    """Measure how much the delivered contours were edited, and look for drift.

    Args:
        delivered: A node's state folder; the delivered contours; or one folder of those and the approved sets.
        approved: The contours as the clinicians approved them.
        output: A folder for ``monitor.html`` and the tables.
        protocol: As for `evaluate`, like `aliases` and `tolerance_mm`. They are for folders: a node measures at once.
        patients: For a node, a list of patient IDs. The most-edited patients among them are named.
    """
    source = Path(delivered)
    options = EvaluationOptions(protocol=protocol, aliases=aliases or None, tolerance_mm=tolerance_mm)
    is_node = (source / queue.FILE_NAME).is_file()
    if is_node and (approved or options != EvaluationOptions()):
        raise InputError(
            f"{source} is a node's state folder, whose edits are measured as each set comes back. Send approved sets "
            "to the node, and leave out a second folder, -p, --alias and --tolerance."
        )
    if patients and not is_node:
        raise InputError(f"{source} is no node's state folder, and its cases have names. Leave --patients out.")
    inputs = [source, approved, patients, *options.files]
    guard = (
        output_folder(output, CONTENTS, inputs=inputs, overwrite=overwrite, shared=True) if output else nullcontext()
    )
    with guard as folder:
        redact: Callable[[str], str] = str
        if is_node:
            found = _of_node(source, read_patient_ids(Path(patients)) if patients else [])
        else:
            from nnunet_pelvic.evaluation.monitoring.folders import read_folders

            records, failed, redact = read_folders(source, Path(approved) if approved else None, options)
            found = Monitoring(records, failed)
        if not found.records:
            cause = "No contours of it could be used: see above" if found.failed else "It has delivered nothing yet"
            raise InputError(f"There is nothing to monitor in {source}. {cause}.")
        if folder:
            write_monitoring(folder, found, tolerance_mm, redact)
    return found


def _of_node(state: Path, patient_ids: list[str]) -> Monitoring:
    with ledger.opened(state) as book:
        known = {series: patient for patient in patient_ids for series in book.series_of(patient)}
        return Monitoring(book.records(), patient_ids=known)
