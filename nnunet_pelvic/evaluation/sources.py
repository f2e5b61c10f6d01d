"""Where contours come from: whatever `find_cases` finds, and nnU-Net's label files."""

from nnunet_pelvic.cohort.find import CaseSource, Cohort, find_contours
from nnunet_pelvic.cohort.label_file import LabelCase, label_file_protocol
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.structures.protocol import Protocol

__all__ = ["LabelCase", "find_contours", "scan_grid", "stored_protocol"]


def scan_grid(source: CaseSource) -> Grid | None:
    return source.scan_grid()


def stored_protocol(cohorts: list[Cohort]) -> Protocol | None:
    """The protocol of the models that made these label files, if all of them are label files and share one."""
    firsts = [cohort.cases[0] for cohort in cohorts]
    found = {label_file_protocol(case.path) if isinstance(case, LabelCase) else None for case in firsts}
    return found.pop() if len(found) == 1 else None
