"""NIfTI, NRRD and MetaImage files. Python opens them all, so any path will do and every write is checked."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from isal.igzip_lib import IsalError

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import MAX_SKEW, Grid, shape3, triple
from nnunet_pelvic.geometry.limits import MAX_VOXELS, require_plausible
from nnunet_pelvic.geometry.nifti import read_nifti_header, write_nifti
from nnunet_pelvic.geometry.stored_image import StoredImage
from nnunet_pelvic.geometry.text_headers import read_meta_header, read_nrrd_header
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.scratch import scratch_folder

IMAGE_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")  # these are written too
_HEADER_READERS = {
    ".nii.gz": read_nifti_header,
    ".nii": read_nifti_header,
    ".nrrd": read_nrrd_header,
    ".nhdr": read_nrrd_header,
    ".mha": read_meta_header,
    ".mhd": read_meta_header,
}


def _suffix(path: Path) -> str | None:
    name = path.name.lower()
    if not name.endswith(tuple(_HEADER_READERS)):
        return None
    return next(suffix for suffix in _HEADER_READERS if name.endswith(suffix))


def image_stem(path: Path) -> str | None:
    """The name without its image suffix, or None for any other file."""
    suffix = _suffix(path)
    return path.name[: -len(suffix)] if suffix else None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # a damaged header gives numbers that the grid then refuses
            yield
    except MemoryError as error:
        raise InputError(f"{path} does not fit into the memory that is free. Crop it, or free some.") from error
    except (ValueError, LookupError, OverflowError, EOFError, OSError, IsalError) as error:  # type: ignore[misc]
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        if isinstance(error, EOFError):
            cause = "it is cut short"
        if isinstance(error, KeyError):
            cause = f"its header lacks {error}"
        raise InputError(f"{path} cannot be read: {cause}. Export it again as NIfTI, NRRD or MHA.") from error


def read_image_header(path: Path) -> StoredImage:
    suffix = _suffix(path)
    with _reading(path):
        if suffix is None:
            raise ValueError("its name ends in none of " + ", ".join(_HEADER_READERS))
        return _HEADER_READERS[suffix](path)


def _stored_grid(header: StoredImage, path: Path) -> Grid:
    """The grid in the orientation of the file, if it is one that a scan can have."""
    with _reading(path):
        if len(header.sizes) <= max(header.spatial):
            raise ValueError("it is not a 3D image")
        if header.dtype.kind not in "iuf":
            raise ValueError("its voxels are colours or complex numbers")
        steps = header.affine[:, 2::-1].T
        spacing = np.linalg.norm(steps, axis=1)
        axes = steps / spacing[:, None] + 0.0
        skew = np.abs(axes @ axes.T - np.eye(3)).max()
        if skew > MAX_SKEW:
            angle = np.degrees(np.arcsin(min(skew, 1)))
            raise ValueError(f"its axes are {angle:.1f} degrees off square, as after a gantry tilt, so resample it")
        shape = [header.sizes[axis] for axis in reversed(header.spatial)]
        slices, rows, columns = map(triple, axes)
        grid = Grid(shape3(shape), triple(spacing), triple(header.affine[:, 3]), (slices, rows, columns))
    require_plausible(grid.reoriented(), path)
    return grid


def read_grid(path: Path) -> Grid:
    """The canonical grid, from the header alone."""
    return _stored_grid(read_image_header(path), path).reoriented()


def read_layers(path: Path) -> list[Volume]:
    """Each of the volumes that a file holds, in the canonical orientation."""
    header = read_image_header(path)
    grid = _stored_grid(header, path)
    with _reading(path):
        if math.prod(header.sizes) > MAX_VOXELS:
            raise ValueError(f"its {header.layers} layers are past the limit of {MAX_VOXELS:,} voxels in all")
        return [Volume(layer, grid).reoriented() for layer in header.read()]


def read_as_stored(path: Path) -> Volume:
    """A 3D image in the orientation of its file."""
    header = read_image_header(path)
    grid = _stored_grid(header, path)
    if header.layers != 1:
        raise InputError(f"{path} holds {header.layers} volumes or channels, not one. Save each as a file of its own.")
    with _reading(path):
        return Volume(header.read()[0], grid)


def read_volume(path: Path) -> Volume:
    """A 3D image in the canonical orientation."""
    stored = read_as_stored(path)
    order, flips = stored.grid.reorientation()
    if order != (0, 1, 2) or not flips:
        with _reading(path):
            return stored.reoriented()
    # Most files only need flipping. That is done in place, two slices at a time, so that a long CT is held once.
    array = stored.array
    for k in range((len(array) + 1) // 2):
        ends = [k, len(array) - 1 - k]
        array[ends] = np.flip(array[ends], flips)
    return Volume(array, stored.grid.reoriented())


def write_volume(volume: Volume, path: Path, description: str = "") -> None:
    """Write in the format that the suffix names. These formats cannot hold unevenly spaced slices.

    Args:
        description: Up to 80 characters, which NIfTI alone keeps.
    """
    if volume.grid.uneven is not None:
        raise ValueError("resample to grid.even() first")
    suffix = _suffix(path)
    if suffix in (".nii.gz", ".nii"):
        write_nifti(volume, path, description)
    elif suffix in IMAGE_SUFFIXES:
        _write_with_itk(volume, path, suffix)
    else:
        raise InputError(f"{path} cannot be written. Give a name that ends in one of {', '.join(IMAGE_SUFFIXES)}.")


def _write_with_itk(volume: Volume, path: Path, suffix: str) -> None:
    """ITK takes only some paths and passes over a failed write, so its file is read back and then copied."""
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(volume.array.view(np.uint8) if volume.array.dtype == bool else volume.array)
    image.SetSpacing(volume.grid.spacing[::-1])
    image.SetOrigin(volume.grid.origin)
    image.SetDirection(np.array(volume.grid.axes)[::-1].T.ravel().tolist())
    with scratch_folder() as scratch:
        trial = scratch / f"image{suffix}"
        if not str(trial).isascii():
            raise InputError(f"{path} cannot be written while the temporary folder's name is not ASCII. Use .nii.gz.")
        try:
            sitk.WriteImage(image, trial, useCompression=True, compressionLevel=1)
            read_image_header(trial).read()
        except (RuntimeError, InputError, ValueError, EOFError) as error:
            raise InputError(f"{path} could not be written whole. Free some space in {scratch.parents[1]}.") from error
        shutil.copyfile(trial, path)
