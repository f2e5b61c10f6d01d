"""Which structures a case lacks, as against those that nobody contoured."""

from collections.abc import Sequence
from typing import Literal

from pydantic import ValidationError

from nnunet_pelvic import paths
from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.cohort_table import Statement
from nnunet_pelvic.cohort.label_file import find_table, label_file_dataset
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.image_files import image_stem
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.dataset_info import CaseInfo
from nnunet_pelvic.structures.matching import absent_structures, match_name
from nnunet_pelvic.structures.names import vocabulary
from nnunet_pelvic.structures.protocol import Protocol

CASE_FILE = "nnunet-pelvic-case.json"


class CaseFile(Table):
    """What travels with a held-out mask folder."""

    format_version: Literal[1] = 1
    case: CaseInfo


def recorded_case(source: CaseSource) -> CaseInfo | None:
    """What `convert` recorded, if this is one of a dataset's label files or held-out mask folders."""
    is_reference = source.path.is_file() and source.path.absolute().parent.name in paths.REFERENCE_LABELS
    if is_reference and find_table(source.path):
        dataset = label_file_dataset(source.path)
        return (dataset.cases | dataset.held_out).get(image_stem(source.path) or "") if dataset else None
    file = source.path / CASE_FILE
    try:
        return CaseFile.model_validate_json(file.read_bytes()).case if file.is_file() else None
    except ValidationError as error:
        raise InputError(f"{file} is damaged or comes from a newer release. Restore it, or upgrade.") from error


def lacking(
    source: CaseSource, structures: Sequence[Structure], protocol: Protocol | None, stated: Statement | None = None
) -> tuple[str, ...]:
    """The structures that a case's scan does not hold, so that any contour of them is false.

    Args:
        structures: All the case's ROIs, empty ones included.
        protocol: Without one, organs go by their TG-263 names, or by those that a dataset recorded.
        stated: What a cohort table says of the case.
    """
    stated = stated or Statement()
    recorded = recorded_case(source)
    if protocol is None and recorded:
        return recorded.absent
    protocol = protocol or _organs_of_one_sex()
    said = set(stated.absent) & set(protocol.names)
    if recorded:
        said.update(filter(None, (match_name(name, protocol) for name in recorded.absent)))
        structures = [roi for roi in structures if not roi.shape.empty]  # labels are empty where unknown, too
    sex = stated.sex or source.sex
    return absent_structures(structures, protocol, sex=sex, stated=said, unreadable=source.unreadable())


def _organs_of_one_sex() -> Protocol:
    structures = [{"name": organ.name} for organ in vocabulary() if organ.sex]
    return Protocol.model_validate({"name": "vocabulary", "structures": structures})
