"""NIfTI, NRRD and MHA files. SimpleITK is imported late, so that work on DICOM alone does not wait for it."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid, shape3, triple
from nnunet_pelvic.geometry.volume import Volume

IMAGE_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")
BLOCK_BYTES = 2**20


def image_stem(path: Path) -> str | None:
    """The name without its image suffix, or None for any other file."""
    return next((path.name[: -len(s)] for s in IMAGE_SUFFIXES if path.name.lower().endswith(s)), None)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Grid]]:
    """A reader that has read the header, and the grid in the orientation of the file."""
    import SimpleITK as sitk

    try:
        image = sitk.ImageFileReader()
        image.SetFileName(str(path))
        image.ReadImageInformation()
        if image.GetDimension() != 3 or image.GetNumberOfComponents() != 1:
            raise ValueError("it is not a 3D image with one value a voxel")
        a, b, c = map(triple, np.reshape(image.GetDirection(), (3, 3)).T[::-1])
        yield image, Grid(shape3(image.GetSize()[::-1]), triple(image.GetSpacing()[::-1]), image.GetOrigin(), (a, b, c))
    except (RuntimeError, ValueError, EOFError, BadGzipFile, IsalError) as error:  # type: ignore[misc]
        cause = str(error).strip().splitlines()[-1].rstrip(".")
        raise InputError(f"{path} cannot be read: {cause}. Export it again as NIfTI, NRRD or MHA.") from error


def read_layout(path: Path) -> tuple[Grid, bool]:
    """From the header alone: the canonical grid, and whether voxels are single bytes, as no CT's are."""
    import SimpleITK as sitk

    with _opened(path) as (image, grid):
        return grid.reoriented(), image.GetPixelID() in (sitk.sitkUInt8, sitk.sitkInt8)


def read_as_stored(path: Path) -> Volume:
    """A 3D image in the orientation of its file."""
    import SimpleITK as sitk

    with _opened(path) as (image, grid), tempfile.TemporaryDirectory() as scratch:
        # ITK fills a NIfTI file that ends early with zeros, and ignores gzip's checksum.
        if path.name.lower().endswith(".nii.gz"):
            image.SetFileName(str(plain := Path(scratch) / "image.nii"))
            with igzip.open(path) as source, plain.open("wb") as sink:
                shutil.copyfileobj(source, sink, BLOCK_BYTES)
        if image.HasMetaDataKey("vox_offset") and image.GetFileName().lower().endswith(".nii"):
            start, bits = (float(image.GetMetaData(key)) for key in ("vox_offset", "bitpix"))
            if Path(image.GetFileName()).stat().st_size < start + np.prod(grid.shape) * bits / 8:
                raise ValueError("it is cut short")
        return Volume(sitk.GetArrayFromImage(image.Execute()), grid)


def read_volume(path: Path) -> Volume:
    """A 3D image in the canonical orientation."""
    return read_as_stored(path).reoriented()


def write_volume(volume: Volume, path: Path) -> None:
    """Write in the format that the suffix names. These formats cannot hold unevenly spaced slices."""
    import SimpleITK as sitk

    if volume.grid.uneven is not None:
        raise ValueError("resample to grid.even() first")
    image = sitk.GetImageFromArray(volume.array.view(np.uint8) if volume.array.dtype == bool else volume.array)
    image.SetSpacing(volume.grid.spacing[::-1])
    image.SetOrigin(volume.grid.origin)
    image.SetDirection(np.array(volume.grid.axes)[::-1].T.ravel().tolist())
    if not path.name.endswith(".nii.gz"):
        sitk.WriteImage(image, path, useCompression=True, compressionLevel=1)
        return
    with tempfile.TemporaryDirectory() as scratch:  # ISA-L compresses a CT eight times as fast as ITK does
        sitk.WriteImage(image, plain := Path(scratch) / "image.nii")
        with plain.open("rb") as source, path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as sink:
            shutil.copyfileobj(source, sink, BLOCK_BYTES)
