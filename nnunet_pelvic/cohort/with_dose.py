"""One case whose structures and dose are named by two separate paths."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.dicom_cases import DicomCase
from nnunet_pelvic.cohort.dose_image import is_dose_file, read_dose_image
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.cohort.tree import Tree, is_zip
from nnunet_pelvic.dicom.index import Header, read_header
from nnunet_pelvic.dicom.scan import Choice, Scan
from nnunet_pelvic.dicom.structure_set import read_structure_set
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import image_stem
from nnunet_pelvic.geometry.volume import Volume

log = logging.getLogger(__name__)

PLAN_FOLDER = re.compile(r"(rp|(rt.?)?plans?)([\W_\d].*)?", re.IGNORECASE)


@dataclass(frozen=True, eq=False, repr=False)
class DosedCase:
    """Structures and their dose.

    Attributes:
        unreadable: The ROIs or masks that are left out, with the cause.
        assumption: What had to be assumed of the dose; empty if nothing.
        scan: The grid of the CT or the masks, if it came with them.
        structure_set: The RTSTRUCT; None for masks.
        files: Every file that was found under the two paths.
        keep: Whatever must live as long as those are read, such as an unpacked zip.
    """

    structures: tuple[Structure, ...]
    unreadable: dict[str, str]
    dose: Volume
    assumption: str
    scan: Grid | None
    structure_set: Path | None
    files: list[Path]
    keep: object


def read_with_dose(structures: Path, dose: Path, choice: Choice, unit: str | None = None) -> DosedCase:
    """Read both. A CT only helps, so ROIs need not lie on its slices, and its faults stop nothing.

    Args:
        structures: An RTSTRUCT, a folder or zip that holds one, or masks.
        dose: An RTDOSE, a dose image, or a folder or zip that holds a plan's dose, its beam doses or ``dose.nii.gz``.
        unit: Of a dose image.
    """
    if not structures.exists():
        raise InputError(f"{structures} does not exist. Give an RTSTRUCT, a folder that holds one, or a mask folder.")
    if not dose.exists():
        raise InputError(f"{dose} does not exist. Give an RTDOSE, a folder of beam doses, or a NIfTI or NRRD dose.")
    case = _one_case(structures, choice)
    drawn = case.scan.structure_set if isinstance(case, DicomCase) else None
    if case is None:
        drawn = read_header(structures) or Header(structures)
    scan = Scan(None, [drawn or Header(structures)], choice=choice)
    files, tree = _files(dose)
    if isinstance(case, DicomCase) and case.scan.doses and dose.samefile(structures):
        scan.doses, scan.plans = case.scan.doses, case.scan.plans
        scan.series = case.series
    else:
        _find_doses(scan, dose, files)

    if case is not None and drawn is None:
        found, unreadable = case.structures(), case.unreadable()
    else:
        frames = (case.frame_of_reference if case else None, *(f for header in scan.doses for f in header.frames))
        rois = read_structure_set(scan.structure_sets[0].file, *(frame for frame in frames if frame))
        rois.announce()
        found, unreadable = rois.structures, rois.unreadable

    if scan.doses and unit:
        raise InputError(f"{dose} is DICOM, which states its own unit. Leave out --dose-unit.")
    volume = scan.dose() or read_dose_image(_dose_image(dose, files), unit, found)
    assumed = scan.dose_assumption()
    grid = None
    try:
        if case is not None:
            files += case.files()
            grid = case.grid()
    except InputError as error:
        log.warning("The DVHs are computed without the CT. %s", error)
    return DosedCase(found, unreadable, volume, assumed, grid, drawn.file if drawn else None, files, (case, tree))


def _one_case(path: Path, choice: Choice) -> CaseSource | None:
    """None for an RTSTRUCT that is named by itself: nothing beside it is needed."""
    if path.is_file() and not is_zip(path) and not image_stem(path):
        return None
    cohort = find_cases(path, structure_set=choice.structure_set)
    cases = [case for case in cohort.cases if case.has_structures]
    for problem in cohort.problems:
        log.warning("%s", problem)
    if not cases:
        for case in cohort.cases:
            case.structures()  # which tells why a structure set beside it is not its own
        raise InputError(f"{path} holds no RTSTRUCT of its scan, and no masks. Give the RTSTRUCT file itself.")
    if len(cases) > 1:
        raise InputError(f"{path} holds several cases: {name_some(case.name for case in cases)}. Give one of them.")
    return cases[0]


def _files(path: Path, *, deep: bool = True) -> tuple[list[Path], Tree]:
    tree = Tree()
    if path.is_dir():
        tree.add_folder(path, (path.name,), deep=deep)
    elif is_zip(path):
        tree.add_zip(path, (path.stem,))
    else:
        return [path], tree
    return [file for files in tree.folders.values() for file in files], tree


def _find_doses(scan: Scan, path: Path, files: list[Path]) -> None:
    """Give the scan those of the files that are its doses, and their plans."""
    headers = [header for header in map(read_header, files) if header]
    doses = [header for header in headers if header.kind == "RTDOSE"]
    if not doses:
        return
    for dose in doses:
        if dose.damage:
            raise dose.error()
    drawn = scan.header
    doses = [dose for dose in doses if set(dose.frames) & set(drawn.frames)] or doses
    if len({(dose.patient_id, dose.frames) for dose in doses}) > 1:
        raise InputError(f"{path} holds the doses of several scans. Give the one that belongs to these structures.")
    frames_can_tell = drawn.frames and doses[0].frames
    if drawn.kind and not frames_can_tell and drawn.patient_id != doses[0].patient_id:
        raise InputError(f"{doses[0].file} is of another patient than {drawn.file}. Give that patient's dose.")
    scan.doses = doses
    scan.plans = {header.sop_uid: header for header in headers if header.kind == "RTPLAN"}
    if any(dose.groups and not dose.references <= scan.plans.keys() for dose in doses):
        _look_around(scan)


def _look_around(scan: Scan) -> None:
    """A dose may be of a part of its plan. The files beside those that were named can show what the rest is."""
    home = scan.doses[0].file.resolve().parent
    folders = {home, scan.header.file.resolve().parent}
    around = []
    with suppress(OSError):
        folders |= {path for path in home.parent.iterdir() if PLAN_FOLDER.fullmatch(path.name) and path.is_dir()}
    for folder in folders:
        around += [header for header in map(read_header, _files(folder, deep=False)[0]) if header]
    scan.plans |= {header.sop_uid: header for header in around if header.kind == "RTPLAN"}
    for dose in scan.doses:
        given = {group for other in scan.doses if other.references == dose.references for group in other.groups}
        rest = [other for other in around if other.references == dose.references and other.groups - given]
        if dose.groups and rest and dose.references.isdisjoint(scan.plans):
            raise InputError(
                f"{dose.file} is not its plan's whole dose: {rest[0].file.name} is that of another fraction group. "
                "Give a folder that holds them all with the RTPLAN, or export the plan's total dose."
            )


def _dose_image(path: Path, files: list[Path]) -> Path:
    images = [file for file in files if is_dose_file(file) or (file == path and image_stem(file))]
    if len(images) != 1:
        found = "several dose images" if images else "no RTDOSE with a dose grid, and no dose image"
        raise InputError(f"{path} holds {found}. Give an RTDOSE, a folder of beam doses, or a NIfTI or NRRD dose.")
    return images[0]
