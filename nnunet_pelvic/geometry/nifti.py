"""NIfTI headers, through nibabel. It is imported late, so that work on DICOM alone does not wait for it."""

from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import NDArray

from nnunet_pelvic.geometry.stored_image import StoredImage
from nnunet_pelvic.geometry.volume import Volume

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0])
MM_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}  # metres and microns; files that name no unit are in mm
HEADER_BYTES = 540  # of NIfTI-2; NIfTI-1 has 348
QFORM_PRECISION = 1e-3  # in radians: its quaternion is stored in single precision


def read_nifti_header(path: Path) -> StoredImage:
    import nibabel

    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        block = (igzip.open(file) if gzipped else file).read(HEADER_BYTES)
    kinds = [kind for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header) if kind.may_contain_header(block)]
    if not kinds:
        raise ValueError("it is cut short, or is not a NIfTI file")
    header: Any = kinds[0](block[: kinds[0].sizeof_hdr], check=False)
    try:
        slope, intercept = header.get_slope_inter()
        dtype = header.get_data_dtype()
        affine = _affine(header)
    except (nibabel.spatialimages.HeaderDataError, KeyError) as error:
        raise ValueError(f"its header is damaged ({error})") from error
    return StoredImage(
        sizes=header.get_data_shape(),
        spatial=(0, 1, 2),
        affine=RAS_TO_LPS @ affine * MM_BY_UNIT_CODE.get(header["xyzt_units"] & 7, 1.0),
        dtype=dtype,
        data_file=path,
        encoding="gzip" if gzipped else "raw",
        skip=header.get_data_offset() or header.single_vox_offset,
        slope=slope or 1.0,
        intercept=intercept or 0.0,
        texts={"description": header["descrip"].item().decode(errors="replace")},
    )


def _affine(header: Any) -> NDArray[np.float64]:
    """The sform, or else the qform. Programs differ in which they prefer, so the two must agree."""
    if not header["sform_code"] and not header["qform_code"]:
        raise ValueError("it has neither an sform nor a qform, so nothing says where the patient's left is")
    sform = header.get_sform()[:3]
    if not header["qform_code"]:
        return sform
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard takes 0 for 1
    qform = header.get_qform()[:3]
    if not header["sform_code"]:
        return qform
    sizes = (*header.get_data_shape(), 1, 1)[:3]
    corners = np.array([(*np.multiply(corner, sizes), 1) for corner in np.ndindex(2, 2, 2)])
    apart = np.linalg.norm(corners @ (sform - qform).T, axis=1).max()
    spacing = np.linalg.norm(sform[:, :3], axis=0)
    skew = np.abs(sform[:, :3].T @ sform[:, :3] / np.outer(spacing, spacing) - np.eye(3)).max()  # no qform holds it
    allowed = spacing.min() / 4 + (skew + QFORM_PRECISION) * np.linalg.norm(spacing * sizes)
    if not apart <= allowed:
        raise ValueError(
            f"its two transforms, sform and qform, put it in places up to {apart:.3g} mm apart, and nothing says "
            "which is right"
        )
    return sform


def write_nifti(volume: Volume, path: Path, description: str) -> None:
    import nibabel

    grid = volume.grid
    array = volume.array.view(np.uint8) if volume.array.dtype == bool else volume.array
    affine = np.eye(4)
    affine[:3] = RAS_TO_LPS @ np.column_stack([(np.array(grid.axes).T * grid.spacing)[:, ::-1], grid.origin])
    header: Any = nibabel.Nifti1Header()
    header.set_data_dtype(array.dtype)
    header.set_data_shape(grid.shape[::-1])
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm")
    header["descrip"] = description
    with path.open("wb") as file:
        gzipped = path.name.lower().endswith(".gz")
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) if gzipped else file as sink:  # eight times as fast as zlib
            header.write_to(sink)
            for plane in array:
                sink.write(np.ascontiguousarray(plane).data.cast("B"))
