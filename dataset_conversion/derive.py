"""A template applied to a patient's existing structure set."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.find import CaseSource, find_cases
from nnunet_pelvic.cohort.mask_folder import CONTENTS, fill_mask_folder
from nnunet_pelvic.dicom.structure_set import is_our_structure_set
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.files import output_file, output_folder
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.structures.derivation import Piece, Sources, apply_template, report
from nnunet_pelvic.structures.loading import load_template
from nnunet_pelvic.structures.sources import empty_rois_for, require_known_sources
from nnunet_pelvic.structures.template import Template

log = logging.getLogger(__name__)


def derive(
    patient: Path | str,
    template: Template | Path | str,
    output: Path | str,
    *,
    series: str | None = None,
    structure_set: str | None = None,
    keyholes: bool = False,
    xor: bool = False,
    verify: bool = False,
    overwrite: bool = False,
) -> list[str]:
    """Write a copy of a patient's structure set with the template's structures, and return the names of those written.

    Empty ROIs are filled in place, and what an earlier run derived is brought up to date. No drawn ROI changes.

    Args:
        patient: A folder or zip with the CT and its RTSTRUCT, or that RTSTRUCT beside its CT. A mask folder gives a
            mask folder.
        template: A built-in template's name, or a TOML file.
        series, structure_set: Which to use, if the patient has several; as for `find_cases`.
        keyholes, xor, verify: As for `write_structure_set`.
    """
    template = load_template(template)
    case = _find_patient(Path(patient), series, structure_set)
    if case.series is None:
        with output_folder(output, CONTENTS, inputs=case.files(), overwrite=overwrite) as folder:
            return _into_mask_folder(case, template, folder)
    with output_file(output, is_our_structure_set, inputs=case.files(), overwrite=overwrite) as partial:
        existing = case.structures()
        structures, into = _new_structures(case, existing, template)
        return write_structure_set(
            partial,
            case.series,
            structures,
            add_to=case.structure_set_file(),
            into=into,
            keyholes=keyholes,
            xor=xor,
            verify=verify,
        )


def _find_patient(path: Path, series: str | None, structure_set: str | None) -> CaseSource:
    cohort = find_cases(path, series=series, structure_set=structure_set)
    whole = [case for case in cohort.cases if case.has_ct and case.has_structures]
    if len(whole) > 1:
        raise InputError(
            f"{path} holds {len(whole)} CTs with structures. Give the folder of one patient, or choose with --series."
        )
    if not whole:
        lacks = "structure set of its CT" if any(case.has_ct for case in cohort.cases) else "CT for its structures"
        raise InputError(" ".join([f"{path} holds no {lacks}. Export the two together.", *cohort.problems[:3]]))
    for problem in cohort.problems:
        log.warning("%s", problem)
    return whole[0]


def _new_structures(
    case: CaseSource, existing: Sequence[Structure], template: Template
) -> tuple[list[Structure], dict[str, str]]:
    """What the set lacks, and for some of it the name of the ROI whose place it takes."""
    grid = case.grid()
    assert grid is not None
    require_known_sources(template, (), existing, case.unreadable())
    given = Sources(grid, (), existing, case.unreadable(), lambda: body_mask(case.ct()), case.approval() == "REJECTED")
    pieces = list(apply_template(template, given, "refresh").values())
    new = [piece for piece in pieces if not piece.in_set]
    _require_something(case, template, pieces, new)
    report(pieces)
    replaced = {piece.structure.name: piece.replaces for piece in new if piece.replaces}
    if replaced:
        log.info("Derived anew, in place of the earlier ones: %s.", ", ".join(replaced.values()))
    structures = [piece.delivered for piece in new]
    return structures, empty_rois_for(structures, existing) | replaced


def _require_something(case: CaseSource, template: Template, pieces: list[Piece], new: list[Piece]) -> None:
    if any(not piece.unknown or not piece.flags for piece in new):
        return
    causes = [sentence for piece in pieces for _, sentence in piece.flags][:3]
    rois = name_some((roi.name for roi in case.structures() if not roi.shape.empty), 12)
    raise InputError(
        f"The template {template.name} has nothing to add to {case.path}. {' '.join(causes) or 'It is all there.'} "
        f"The drawn ROIs are: {rois or 'none'}. Draw what is lacking, or choose another template."
    )


def _into_mask_folder(case: CaseSource, template: Template, folder: Path) -> list[str]:
    existing = case.structures()
    if case.unreadable():
        raise InputError(" ".join(case.unreadable().values()))  # the copy would lack them
    structures, into = _new_structures(case, existing, template)
    kept = [structure for structure in existing if structure.name not in into.values()]
    approval = "UNAPPROVED" if case.approval() == "APPROVED" else case.approval()
    copy = Case(case.name, case.ct(), (*kept, *structures), case.dose(), case.sex, approval, case.position)
    fill_mask_folder(copy, folder)
    return [structure.name for structure in structures]
