"""Finding the cases in whatever the user points at."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.dicom_cases import find_dicom_cases
from nnunet_pelvic.cohort.image_cases import MASK_FOLDERS, find_image_cases, is_ct_file
from nnunet_pelvic.cohort.mask_files import segments_of
from nnunet_pelvic.cohort.names import Found, name_cases
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.cohort.tree import Tree, is_zip
from nnunet_pelvic.dicom.scan import Choice
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.image_files import image_stem

__all__ = ["CaseSource", "Cohort", "find_cases", "find_contours"]


@dataclass(frozen=True)
class Cohort:
    """What was found.

    Attributes:
        cases: At least one, in the order of their names.
        problems: What was left out and why, a sentence each, for the caller to show.
    """

    cases: list[CaseSource]
    problems: list[str]

    def __repr__(self) -> str:
        return f"<Cohort of {name_some((case.name for case in self.cases), 3)}; {len(self.problems)} problems>"


def find_cases(
    path: Path | str, *, series: str | None = None, structure_set: str | None = None, plan: str | None = None
) -> Cohort:
    """Find every case in a folder, a zip or one file, reading headers only. Raises `InputError` if there is none.

    A case is a DICOM CT with its structure set and dose, a mask folder, a CT image, or structures without a CT.
    The options choose where a patient has several; they ignore case, and know the wildcards ``*`` and ``?``.

    Args:
        path: A folder or zip of any depth, an RTSTRUCT, one file of a CT series, or a NIfTI, NRRD or MHA CT.
        series: The CT's series description, number or UID.
        structure_set: The structure set's file name, label or UID.
        plan: The plan's label, file name or UID, or the name of its dose file.
    """
    path = Path(path)
    tree, only = _open(path)
    found: list[Found] = []
    problems = tree.problems
    if not (only and image_stem(only)):
        files = [file for files in tree.folders.values() for file in files if not image_stem(file)]
        found, left_out = find_dicom_cases(tree, files, Choice(series, structure_set, plan), only)
        problems += left_out
    if not only or image_stem(only):
        homes = {item.case.path for item in found if item.case.has_ct and (len(found) == 1 or item.case.path != path)}
        images, left_out = find_image_cases(tree, only)
        problems += left_out
        for item in images:
            if homes.isdisjoint([item.case.path, *item.case.path.parents]):
                found.append(item)
            else:
                problems.append(f"The images in {item.case.path} are left out: they lie in a DICOM patient's folder.")
    if not found:
        causes = " ".join(problems[:3]) or "Give a DICOM export, a zip of one, mask folders, or NIfTI, NRRD or MHA CTs."
        raise InputError(f"{path} holds no CT, structure set or masks that can be used. {causes}")
    return Cohort(name_cases(found), problems)


def find_contours(path: Path, *, structure_set: str | None = None, plan: str | None = None) -> Cohort:
    """As `find_cases`, but nnU-Net's label files are cases too, and one image file is taken for labels."""
    from nnunet_pelvic.cohort.label_file import TABLE_NAME, LabelCase, find_table  # it brings pydantic with it

    entries = sorted(path.iterdir()) if path.is_dir() else [path]
    images = [file for file in entries if image_stem(file) and not file.name.startswith(".") and file.is_file()]
    is_one_file = images == [path] and not is_ct_file(path) and not segments_of(path)
    if is_one_file or (images and find_table(images[0])):
        return Cohort([LabelCase.from_file(file) for file in images], [])
    if (path / TABLE_NAME).is_file() and (path / paths.TRAINING_LABELS).is_dir():
        raise InputError(f"{path} is a whole dataset. Give its folder labelsTs or labelsTr.")
    return find_cases(path, structure_set=structure_set, plan=plan)


def _open(path: Path) -> tuple[Tree, Path | None]:
    """The files to look at, and the one that the user named, if it is neither a folder nor a zip."""
    tree = Tree()
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder, zip or file of an export.")
    if path.is_file() and is_zip(path):
        tree.add_zip(path, (path.stem,))
        return tree, None
    folder = path if path.is_dir() else path.parent
    name = folder.name if folder.name not in ("", "..") else folder.resolve().name
    tree.add_folder(folder, (name,), deep=path.is_dir())
    if path.is_dir():
        return tree, None
    for masks in sorted(folder.iterdir()) if is_ct_file(path) else ():
        if masks.name.lower() in MASK_FOLDERS and masks.is_dir():
            tree.add_folder(masks, (name, masks.name))
    if path.is_file() and path not in tree.folders.setdefault(folder, []):  # a hidden file counts if it is named
        tree.folders[folder].append(path)
    tree.places[folder] = (name,)
    return tree, path
