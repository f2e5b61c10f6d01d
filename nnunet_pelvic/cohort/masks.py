"""DICOM exports to mask folders."""

import logging
from dataclasses import replace
from pathlib import Path

from nnunet_pelvic.case import Case
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import CONTENTS, ImageCase, fill_mask_folder
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.files import output_folder, require_free, require_writable
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.work import track

log = logging.getLogger(__name__)


def export_masks(
    export: Path | str,
    output: Path | str,
    *,
    series: str | None = None,
    structure_set: str | None = None,
    plan: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a CT with its structures and dose as a mask folder, and return the folders written.

    One patient goes into `output`, several into ``output/<case>``. If some of several fail, the others are written
    before `InputError` is raised. `series`, `structure_set` and `plan` are as for `find_cases`.
    """
    output = Path(output)
    require_free(output, overwrite=overwrite)
    cohort = find_cases(export, series=series, structure_set=structure_set, plan=plan)
    for problem in cohort.problems:
        log.warning("%s", problem)
    cases = _worth_trying(cohort.cases)
    mask_folders = [case.path for case in cohort.cases if isinstance(case, ImageCase)]

    def write(source: CaseSource, folder: Path) -> Path:
        inputs = [*source.files(), *mask_folders]
        with output_folder(folder, CONTENTS, inputs=inputs, overwrite=overwrite) as partial:
            fill_mask_folder(_read(source), partial)
        return folder

    if len(cases) == 1:
        return [write(cases[0], output)]
    require_writable(output)
    written, failed = [], []
    for source in track(cases, "Writing masks", len(cases)):
        try:
            written.append(write(source, output / source.name))
        except InputError as error:
            log.warning("%s is left out: %s", source.name, error)
            failed.append(source.name)
    if failed:
        raise InputError(
            f"{len(written)} of {len(cases)} cases were written to {output}. See above for why these were not: "
            f"{name_some(failed)}."
        )
    return written


def _worth_trying(cases: list[CaseSource]) -> list[CaseSource]:
    """Without the spare parts that come with a complete case; of a lone patient who has none, the CT."""
    whole = [case for case in cases if case.has_ct and case.has_structures]
    with_ct = [case for case in cases if case.has_ct]
    if not whole and len(with_ct) == 1:
        return with_ct
    served = {case.patient_key for case in whole}
    homes = {case.path for case in whole}
    spare = [c for c in cases if c.patient_key in served or (c.path.is_file() and c.path.parent in homes)]
    kept = [case for case in cases if case in whole or case not in spare]
    for case in (case for case in cases if case not in kept):
        log.warning("%s is left out: it has no %s.", case.path, "structure set" if case.has_ct else "CT")
    return kept


def _read(source: CaseSource) -> Case:
    structures = source.structures()
    ct = source.ct()
    if not source.has_structures:
        raise InputError(f"{source.path} has a CT, but no structure set (RTSTRUCT). Export the two together.")
    masks, empty = [], []
    for structure in structures:
        mask = structure.shape.on(ct.grid)
        # No file means "not contoured". An empty one may claim that the organ is absent, which an empty ROI does not.
        was_empty_file = isinstance(structure.shape, Mask) and structure.shape.empty
        if mask.empty and not was_empty_file:
            empty.append(structure.name)
        else:
            masks.append(replace(structure, shape=mask))
    if empty:
        log.warning("%s: no mask for ROIs that hold no voxel: %s.", source.name, name_some(empty, 20))
    try:
        dose = source.dose()
    except InputError as error:
        log.warning("%s: no dose is written. %s", source.name, error)
        dose = None
    return Case(source.name, ct, tuple(masks), dose, source.sex, source.approval(), source.position)
