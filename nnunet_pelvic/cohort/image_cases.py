"""Finding mask folders and bare CT images. Whatever looks like input and is not used is named."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.dose_image import is_dose_file
from nnunet_pelvic.cohort.legend import MASKS
from nnunet_pelvic.cohort.mask_files import segments_of
from nnunet_pelvic.cohort.mask_folder import ImageCase
from nnunet_pelvic.cohort.names import PART, Found
from nnunet_pelvic.cohort.tree import Tree
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.hounsfield import why_not_hounsfield
from nnunet_pelvic.geometry.image_files import image_stem, read_as_stored, read_image_header, read_volume

MASK_FOLDERS = (MASKS, "segmentations", "structures")
CHANNEL = re.compile(f"{paths.CHANNEL}$")
MAX_LABEL = 255
OTHER_FORMATS = re.compile(
    r"\.(nii|nrrd|mha)\b|\.(hdr|img|mnc|mgh|mgz|gipl|np[yz]|h5|hdf5|mat|vt[ikp]|stl|obj|ply|raw|zraw|mrb"
    r"|gz|bz2|xz|zst|tar|tgz|7z|rar)$",
    re.IGNORECASE,
)
PICTURES = re.compile(r"\.(png|tiff?|bmp)$", re.IGNORECASE)  # among masks; elsewhere they are screenshots


def _stem(file: Path) -> str:
    return image_stem(file) or ""


def is_ct_file(file: Path) -> bool:
    """Whether it is named as a mask folder's CT is."""
    return _stem(file).lower() == "ct"


@dataclass
class _Home:
    """A folder that may be a case.

    Attributes:
        loose: The images in the folder itself.
        masks: Those in its folders of masks.
        foreign: Files there in other formats.
    """

    loose: list[Path] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)
    foreign: list[Path] = field(default_factory=list)


def find_image_cases(tree: Tree, only: Path | None) -> tuple[list[Found], list[str]]:
    """The cases among the tree's images, and what was left out. With `only`, just the case of that one file."""
    if only and segments_of(only):
        return _cases_in(only.parent, _Home(masks=[only]), tree, []), []
    if only and not is_ct_file(only):
        if not _is_scan(only):
            raise InputError(
                f"{only} is not a CT in Hounsfield units: its values are those of a mask, of labels or of a scaled "
                "picture. Give a CT, or the folder that holds the masks."
            )
        return [_bare(only, tree)], []
    homes, problems = _homes(tree)
    found = []
    for folder in [only.parent] if only else sorted(homes):
        try:
            found += _cases_in(folder, homes[folder], tree, problems)
        except InputError as error:
            problems.append(str(error))
    return found, problems


def _homes(tree: Tree) -> tuple[dict[Path, _Home], list[str]]:
    homes: dict[Path, _Home] = {}
    problems = []
    with_ct = {folder for folder, files in tree.folders.items() if any(map(is_ct_file, files))}
    for folder, files in tree.folders.items():
        images = [file for file in files if image_stem(file)]
        among_masks = folder.name.lower() in MASK_FOLDERS and len(tree.places[folder]) > 1 and folder not in with_ct
        beneath_masks = any(up.name.lower() in MASK_FOLDERS and up.parent in with_ct for up in folder.parents)
        foreign = _in_other_formats(files, pictures=among_masks or beneath_masks)
        if foreign:
            problems.append(
                f"In {folder}, {name_some(file.name for file in foreign)} cannot be read, and is left out. Unpack "
                "archives other than zips, and save images as NIfTI, NRRD or MHA."
            )
        if images and beneath_masks and folder not in with_ct:
            problems.append(
                f"In {folder}, {name_some(file.name for file in images)} is left out: masks lie in the folder of "
                "masks itself, not in folders inside it."
            )
        elif images and among_masks:
            home = homes.setdefault(folder.parent, _Home())
            home.masks += images
            home.foreign += foreign
            tree.places.setdefault(folder.parent, tree.places[folder][:-1])
        elif images:
            homes.setdefault(folder, _Home()).loose += images
    return homes, problems


def _in_other_formats(files: list[Path], *, pictures: bool) -> list[Path]:
    """Images and archives that are not read, other than the voxels of a header beside them."""
    read = set()
    for file in files:
        if file.suffix.lower() in (".mhd", ".nhdr"):
            with suppress(InputError):  # its case reports it
                read.add(read_image_header(file).data_file)
    others = [file for file in files if not image_stem(file) and file not in read]
    suspects = [file for file in others if OTHER_FORMATS.search(file.name) or (pictures and PICTURES.search(file.name))]
    return [file for file in suspects if not _is_dicom(file)]


def _is_dicom(file: Path) -> bool:
    """Some scanners call their slices ``.img``."""
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"
    return False


def _cases_in(folder: Path, home: _Home, tree: Tree, problems: list[str]) -> list[Found]:
    cts = [file for file in home.loose if is_ct_file(file)]
    doses = [file for file in home.loose if is_dose_file(file)]
    for twins in (cts, doses):
        if len(twins) > 1:
            raise InputError(f"{folder} holds {name_some(f.name for f in twins)}, and is left out. Keep one of them.")
    rest = [file for file in home.loose if file not in cts + doses]
    masks = home.masks
    if not (cts and masks):
        candidates = [file for file in rest if "dose" not in re.split(r"[\W_]", _stem(file).lower())]
        scans = _scans_among(candidates)
        masks = masks or [file for file in candidates if file not in scans]
        if not cts:
            has_rivals = len(scans) > 1 and bool(masks)
            cts = (_in_hounsfield(scans) if has_rivals else []) or scans
        elif not masks:  # otherwise the masks are those of the image that is named as their CT
            cts += _in_hounsfield(scans)
    if not cts and not masks:
        raise InputError(f"{folder} holds a dose, but neither a CT nor masks, and is left out.")
    bare = len(cts) > 1
    if len(cts) == 1 and not masks and not is_ct_file(cts[0]):
        alone = len(tree.places[folder]) == 1 and not PART.fullmatch(_stem(cts[0]))
        bare = alone or bool(CHANNEL.search(_stem(cts[0])))
    used = cts if bare else cts + doses + masks
    unused = [file for file in home.loose + home.masks if file not in used]
    if unused:
        rule = "there are several CTs" if len(cts) > 1 else "the CT is named ct, the dose dose, and masks lie together"
        problems.append(f"In {folder}, {name_some(f.name for f in unused)} is left out: {rule}.")
    if bare:
        return [_bare(file, tree) for file in cts]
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
        foreign_masks=tuple(home.foreign),
        keep=tree,
    )
    return [Found(case, name, "-".join(place[1:]) or name)]


def _bare(file: Path, tree: Tree) -> Found:
    name = CHANNEL.sub("", _stem(file))
    case = ImageCase(path=file, patient_key=name.casefold(), has_ct=True, has_structures=False, ct_file=file, keep=tree)
    return Found(case, name, "-".join([*tree.places[file.parent][1:], name]))


def _may_be_scan(file: Path) -> bool:
    """From the header: no CT's values fit into single bytes."""
    header = read_image_header(file)
    return (header.dtype.itemsize > 1 or header.intercept != 0) and not segments_of(file)


def _is_scan(file: Path) -> bool:
    """Whether it is an image rather than a mask or labels. Whether it is in HU is judged when it is read."""
    if not _may_be_scan(file):
        return False
    values = read_as_stored(file).array
    most = values.max()
    if not values.min() >= 0:
        return True
    return bool(most > MAX_LABEL and ((values > 0) & (values < most)).any())


def _in_hounsfield(scans: list[Path]) -> list[Path]:
    """The CTs among one patient's images; the others may be an MR, a PET or a dose."""
    cts = []
    for file in scans:
        with suppress(InputError):
            if not why_not_hounsfield(read_volume(file)):
                cts.append(file)
    return cts


def _scans_among(files: list[Path]) -> list[Path]:
    """Tell images from masks by their content, reading few: a folder's files are usually all of one kind."""
    marked = [file for file in files if CHANNEL.search(_stem(file))]
    if marked:
        return marked
    candidates: list[Path] = []
    masks: list[Path] = []
    for file in files:
        with suppress(InputError):
            (candidates if _may_be_scan(file) else masks).append(file)
    candidates.sort(key=lambda file: file.stat().st_size)
    verdicts: dict[Path, bool] = {}
    for file in dict.fromkeys([*candidates[:1], *candidates[-1:], *candidates]):
        with suppress(InputError):
            verdicts[file] = _is_scan(file)
        if len(verdicts) == 2 and len(set(verdicts.values())) == 1:
            verdicts = dict.fromkeys(candidates, any(verdicts.values()))
            break
    # A file that cannot be read is taken for what the others are, so that its case reports it.
    if not masks and all(verdicts.values()):
        return files
    return sorted(file for file, is_scan in verdicts.items() if is_scan)
