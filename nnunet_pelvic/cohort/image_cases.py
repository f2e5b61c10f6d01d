"""Finding mask folders and bare CT images."""

import re
from pathlib import Path

from nnunet_pelvic.cohort.mask_folder import MASKS, ImageCase
from nnunet_pelvic.cohort.names import PART, Found
from nnunet_pelvic.cohort.tree import Tree
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.image_files import image_stem, read_as_stored, read_layout

MASK_FOLDERS = (MASKS, "segmentations", "structures")
CHANNEL = re.compile(r"_0000$")  # nnU-Net's mark of a case's first image
CT_REACHES_HU = -20  # every CT has fat or air, and no mask or dose is negative


def _stem(file: Path) -> str:
    return image_stem(file) or ""


def _named(files: list[Path], stem: str) -> list[Path]:
    return [file for file in files if _stem(file).lower() == stem]


def find_image_cases(tree: Tree, only: Path | None) -> tuple[list[Found], list[str]]:
    """The cases among the tree's images, and what was left out. With `only`, just the case of that one file."""
    if only and not _named([only], "ct"):
        if not _is_ct(only):
            raise InputError(f"{only} is not a CT in Hounsfield units. Give a CT, or the folder that holds the masks.")
        return [_bare(only, tree)], []
    images = {folder: [file for file in files if image_stem(file)] for folder, files in tree.folders.items()}
    loose = {folder: files for folder, files in images.items() if files}
    masks: dict[Path, list[Path]] = {}
    for folder in [f for f in loose if f.name.lower() in MASK_FOLDERS and len(tree.places[f]) > 1]:
        if not _named(loose[folder], "ct"):
            masks.setdefault(folder.parent, []).extend(loose.pop(folder))
            tree.places.setdefault(folder.parent, tree.places[folder][:-1])
    found, problems = [], []
    for folder in [only.parent] if only else sorted({*loose, *masks}):
        try:
            found += _cases_in(folder, loose.get(folder, []), masks.get(folder, []), tree)
        except InputError as error:
            problems.append(str(error))
    return found, problems


def _cases_in(folder: Path, files: list[Path], masks: list[Path], tree: Tree) -> list[Found]:
    cts, doses = _named(files, "ct"), _named(files, "dose")
    rest = [file for file in files if file not in cts + doses]
    if len(cts) > 1 or len(doses) > 1:
        twins = name_some(file.name for file in (cts if len(cts) > 1 else doses))
        raise InputError(f"{folder} holds {twins}, and is left out. Keep one of them.")
    if not (cts and masks):
        more = _cts_among(rest)
        rest = [file for file in rest if file not in more]
        if more and not (cts and rest):  # otherwise the masks are those of the image that is named as their CT
            cts += more
            alone = len(tree.places[folder]) == 1 and not PART.fullmatch(_stem(cts[0]))
            if len(cts) > 1 or (not (masks or rest) and (alone or CHANNEL.search(_stem(cts[0])))):
                return [_bare(file, tree) for file in cts]
    masks = masks or [file for file in rest if "dose" not in re.split(r"[\W_]", _stem(file).lower())]
    if not cts and not masks:
        raise InputError(f"{folder} holds a dose, but neither a CT nor masks, and is left out.")
    place = tree.places[folder]
    name = place[-2] if len(place) > 1 and place[-1].lower() in ("ct", "nifti") else place[-1]
    case = ImageCase(
        path=folder,
        patient_key=name.casefold(),
        has_ct=bool(cts),
        has_structures=bool(masks),
        ct_file=next(iter(cts), None),
        mask_files=tuple(masks),
        dose_file=next(iter(doses), None),
        keep=tree,
    )
    return [Found(case, name, "-".join(place[1:]) or name)]


def _bare(file: Path, tree: Tree) -> Found:
    name = CHANNEL.sub("", _stem(file))
    case = ImageCase(path=file, patient_key=name.casefold(), has_ct=True, has_structures=False, ct_file=file, keep=tree)
    return Found(case, name, "-".join([*tree.places[file.parent][1:], name]))


def _is_ct(file: Path) -> bool:
    return not read_layout(file)[1] and bool((read_as_stored(file).array <= CT_REACHES_HU).any())


def _cts_among(files: list[Path]) -> list[Path]:
    """Tell CTs from masks by their content, reading few: a folder's images are usually all of one kind."""
    if marked := [file for file in files if CHANNEL.search(_stem(file))]:
        return marked
    verdicts: dict[Path, bool] = {}
    candidates, unreadable = [], []
    for file in files:
        try:
            candidates += [] if read_layout(file)[1] else [file]
        except InputError:
            unreadable.append(file)
    candidates.sort(key=lambda file: file.stat().st_size)
    for file in dict.fromkeys([*candidates[:1], *candidates[-1:], *candidates]):
        try:
            verdicts[file] = _is_ct(file)
        except InputError:
            unreadable.append(file)
        if len(verdicts) == 2 and len(set(verdicts.values())) == 1:
            verdicts = dict.fromkeys(candidates, any(verdicts.values()))
            break
    # A file that cannot be read is taken for what the others are, so that its case reports it.
    cts = {file for file, is_ct in verdicts.items() if is_ct}
    return files if cts and len(cts | set(unreadable)) == len(files) else sorted(cts)
