"""One patient's structures and dose, from the two paths that ``dvh`` is given."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.dose_image import read_dose_image
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.tree import Tree, is_zip
from nnunet_pelvic.dicom.dose import needs_plan
from nnunet_pelvic.dicom.elements import damage
from nnunet_pelvic.dicom.index import Header, read_header
from nnunet_pelvic.dicom.scan import Choice, Scan
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import image_stem
from nnunet_pelvic.geometry.volume import Volume

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Drawing:
    """A patient's structures.

    Attributes:
        header: Their RTSTRUCT's; one with no kind for masks.
        scan: The grid of the CT or the masks, if it came with them.
        keep: Whatever must live as long as their files are read, such as an unpacked zip.
    """

    structures: tuple[Structure, ...]
    header: Header
    scan: Grid | None = None
    keep: object = None


def _require(path: Path, what: str) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give {what}.")


def open_structures(path: Path, structure_set: str | None = None) -> Drawing:
    """From an RTSTRUCT, a folder or zip that holds one, or a mask folder."""
    _require(path, "an RTSTRUCT, a folder that holds one, or a mask folder")
    if path.is_file() and not is_zip(path):
        return Drawing(read_structures(path), read_header(path) or Header(path))
    cohort = find_cases(path, structure_set=structure_set)
    cases = [case for case in cohort.cases if case.has_structures]
    for problem in cohort.problems:
        log.warning("%s", problem)
    if not cases:
        raise InputError(f"{path} holds no RTSTRUCT of its scan, and no masks. Give the RTSTRUCT file itself.")
    if len(cases) > 1:
        raise InputError(f"{path} holds several cases: {name_some(case.name for case in cases)}. Give one of them.")
    case, grid = cases[0], None
    with suppress(InputError):  # a CT only helps
        grid = case.grid()
    if file := case.structure_set_file():
        return Drawing(read_structures(file), read_header(file) or Header(file), grid, case)
    return Drawing(case.structures(), Header(path), grid)


def _files(path: Path, *, deep: bool) -> tuple[list[Path], Tree]:
    tree = Tree()
    if path.is_dir():
        tree.add_folder(path, (path.name,), deep=deep)
    else:
        tree.add_zip(path, (path.stem,))
    return [file for files in tree.folders.values() for file in files], tree


def _headers(files: list[Path], *kinds: str) -> list[Header]:
    return [header for header in map(read_header, files) if header and header.kind in kinds]


def open_dose(path: Path, drawing: Drawing, *, plan: str | None = None, unit: str | None = None) -> Volume:
    """From an RTDOSE, a dose image, or a folder or zip that holds a plan's dose, its beam doses or ``dose.nii.gz``."""
    _require(path, "an RTDOSE, a folder of beam doses, or a NIfTI or NRRD dose")
    files, _unpacked = _files(path, deep=True) if path.is_dir() or is_zip(path) else ([path], None)
    headers = _headers(files, "RTDOSE", "RTPLAN")
    doses = [header for header in headers if header.kind == "RTDOSE"]
    if not doses:
        return _image_dose(path, files, unit)
    if unit:
        raise InputError(f"{path} is DICOM, which states its own unit. Leave out --dose-unit.")
    if damaged := next((header for header in doses if header.damage), None):
        raise damage(damaged.file, damaged.damage)
    ours = drawing.header
    doses = [dose for dose in doses if dose.frames == ours.frames] or doses
    if len({(dose.patient_id, dose.frames) for dose in doses}) > 1:
        raise InputError(f"{path} holds the doses of several scans. Give the one that belongs to these structures.")
    if ours.kind and not (ours.frames and doses[0].frames) and ours.patient_id != doses[0].patient_id:
        raise InputError(f"{doses[0].file} is of another patient than {ours.file}. Give that patient's dose.")
    plans = {header.sop_uid: header for header in headers if header.kind == "RTPLAN"}
    if any(not dose.references <= plans.keys() and needs_plan(dose.file) for dose in doses):
        # The plan may lie beside the files that were named.
        for folder in {doses[0].file.parent, ours.file.parent}:
            plans |= {header.sop_uid: header for header in _headers(_files(folder, deep=False)[0], "RTPLAN")}
    volume = Scan(None, [ours], doses=doses, plans=plans, choice=Choice(plan=plan)).dose()
    if volume is None:
        raise InputError(f"{path} holds no dose. Give an RTDOSE.")
    return volume


def _image_dose(path: Path, files: list[Path], unit: str | None) -> Volume:
    images = [file for file in files if (stem := image_stem(file)) and (file == path or stem.lower() == "dose")]
    if len(images) != 1:
        found = "several dose images" if images else "no RTDOSE with a dose grid, and no dose image"
        raise InputError(f"{path} holds {found}. Give an RTDOSE, a folder of beam doses, or a NIfTI or NRRD dose.")
    return read_dose_image(images[0], unit)
