import bz2
import gzip
import os
import tracemalloc

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import read_as_stored, read_grid, read_volume, write_volume
from nnunet_pelvic.geometry.volume import Volume

VALUES = np.random.default_rng(0).integers(-1000, 1000, (4, 6, 8)).astype(np.int16)
RAS = np.array([[-1.0, 0, 0, -5], [0, -2, 0, 7], [0, 0, 3, 11], [0, 0, 0, 1]])
GRID = Grid((4, 6, 8), (3, 2, 1), (5, -7, 11))
TURN = Rotation.from_euler("xyz", (10, 20, 100), degrees=True).as_matrix()
CORNERS = np.array([(0, 0, 0), (3, 0, 0), (0, 5, 0), (3, 5, 7)])
NRRD = {
    "type": "short",
    "dimension": "3",
    "space": "left-posterior-superior",
    "sizes": "8 6 4",
    "space directions": "(1,0,0) (0,2,0) (0,0,3)",
    "space origin": "(5,-7,11)",
    "endian": "little",
    "encoding": "raw",
}


def nifti(file, values=VALUES.T, sform=RAS, qform=None, kind=nibabel.Nifti1Image, **fields):
    image = kind(values, None)
    image.set_qform(qform)
    image.set_sform(sform)
    nibabel.save(image, file)
    header = image.header.from_fileobj(file.open("rb"))
    for key, value in fields.items():
        header[key] = value
    file.write_bytes(header.binaryblock + file.read_bytes()[len(header.binaryblock) :])
    return file


def nrrd(file, payload=None, **fields):
    lines = NRRD | {key.replace("_", " "): value for key, value in fields.items()}
    header = "NRRD0004\n" + "".join(f"{key}: {value}\n" for key, value in lines.items()) + "\n"
    file.write_bytes(header.encode() + (VALUES.tobytes() if payload is None else payload))
    return file


def assert_standard(file):
    volume = read_volume(file)
    assert volume.grid.matches(GRID)
    assert np.array_equal(volume.array, VALUES)


def in_patient(indices, affine):
    return nibabel.affines.apply_affine(affine, indices[:, ::-1]) * (-1, -1, 1)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_an_oblique_image_lies_where_simpleitk_puts_it(tmp_path, suffix, compressed):
    image = sitk.GetImageFromArray(VALUES)
    image.SetSpacing((1, 2, 3))
    image.SetOrigin((5, -7, 11))
    image.SetDirection(TURN.ravel())
    sitk.WriteImage(image, tmp_path / f"a{suffix}", compressed)
    volume = read_as_stored(tmp_path / f"a{suffix}")
    expected = [image.TransformIndexToPhysicalPoint(index[::-1]) for index in CORNERS.tolist()]
    assert np.allclose(volume.grid.to_patient(CORNERS), expected, atol=1e-4)
    assert np.array_equal(volume.array, VALUES)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha"])
def test_simpleitk_finds_a_written_image_where_it_was(tmp_path, suffix):
    grid = Grid(GRID.shape, GRID.spacing, GRID.origin, tuple(map(tuple, TURN)))
    write_volume(Volume(VALUES, grid), tmp_path / f"a{suffix}")
    image = sitk.ReadImage(tmp_path / f"a{suffix}")
    found = [image.TransformIndexToPhysicalPoint(index[::-1]) for index in CORNERS.tolist()]
    assert np.allclose(found, grid.to_patient(CORNERS), atol=1e-4)
    assert np.array_equal(sitk.GetArrayFromImage(image), VALUES)


@pytest.mark.parametrize("shear", [0.0008, 0.02])
def test_nearly_square_axes_keep_their_affine_through_a_copy(tmp_path, shear):
    affine = RAS.copy()
    affine[0, 1] = shear
    write_volume(read_as_stored(nifti(tmp_path / "a.nii", sform=affine)), tmp_path / "b.nii.gz")
    grid = read_as_stored(tmp_path / "b.nii.gz").grid
    assert np.allclose(grid.to_patient(CORNERS), in_patient(CORNERS, affine), atol=1e-5)


def test_totalsegmentator_is_read_with_nibabels_geometry(data):
    sample = data / "totalsegmentator-sample"
    files = [*sample.glob("*/*/ct.nii.gz"), *sample.glob("*/*/*/sacrum.nii.gz")]
    assert len(files) == 8
    for file in files:
        volume, image = read_as_stored(file), nibabel.load(file)
        corners = np.array(list(np.ndindex(2, 2, 2))) * volume.grid.shape
        assert np.allclose(volume.grid.to_patient(corners), in_patient(corners, image.affine), atol=1e-6)
        assert np.array_equal(volume.array, np.asarray(image.dataobj).T)


@pytest.mark.parametrize(
    "options",
    [
        {"sform": None, "qform": RAS},
        {"qform": RAS},
        {"kind": nibabel.Nifti2Image},
        {"values": VALUES.T[..., None]},
        {"values": VALUES.T[..., None, None]},
        {"values": (VALUES.T + 1024).astype(np.uint16), "scl_slope": 1, "scl_inter": -1024},
        {"values": (VALUES.T + 1024) * np.int16(4), "scl_slope": 0.25, "scl_inter": -1024},
        {"scl_slope": 0, "scl_inter": 7},
        {"sform": np.diag([1e-3, 1e-3, 1e-3, 1]) @ RAS, "xyzt_units": 1},
    ],
    ids=["qform", "both", "NIfTI-2", "4D", "5D", "intercept", "slope", "no slope", "metres"],
)
def test_forms_of_nifti_read_alike(tmp_path, options):
    assert_standard(nifti(tmp_path / "a.nii", **options))


@pytest.mark.parametrize(
    "options",
    [
        {"space": "RAS", "space_directions": "(-1,0,0) (0,-2,0) (0,0,3)", "space_origin": "(-5,7,11)"},
        {
            "space_units": '"cm" "cm" "cm"',
            "space_directions": "(.1,0,0) (0,.2,0) (0,0,.3)",
            "space_origin": "(.5,-.7,1.1)",
        },
        {"payload": VALUES.astype(">i2").tobytes(), "endian": "big"},
        {"payload": bz2.compress(VALUES.tobytes()), "encoding": "bzip2"},
        {"payload": " ".join(map(str, VALUES.ravel())).encode(), "encoding": "ascii"},
        {"dimension": "4", "sizes": "1 8 6 4", "space_directions": "none (1,0,0) (0,2,0) (0,0,3)"},
        {"dimension": "4", "sizes": "8 6 4 1", "space_directions": "(1,0,0) (0,2,0) (0,0,3) none"},
    ],
    ids=["RAS", "cm", "big endian", "bzip2", "text", "one channel", "one volume"],
)
def test_forms_of_nrrd_read_alike(tmp_path, options):
    assert_standard(nrrd(tmp_path / "a.nrrd", **options))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"qform": np.diag([-1, 1, 1, 1]) @ RAS}, "sform and qform"),
        ({"qform": RAS + 3 * np.eye(4, k=3)}, "sform and qform"),
        ({"sform": None}, "neither an sform nor a qform"),
        ({"sform": RAS + np.diag([0, 0.8, 0], k=1)}, "gantry tilt"),
        ({"values": np.stack([VALUES.T] * 2, -1)}, "2 volumes"),
        ({"values": VALUES[0]}, "not a 3D image"),
        ({"values": VALUES.T.astype(np.complex64)}, "complex"),
    ],
)
def test_a_nifti_that_cannot_be_placed_is_refused_with_its_cause(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        read_volume(nifti(tmp_path / "a.nii", **options))


def test_a_wrong_checksum_is_found(tmp_path):
    packed = bytearray(gzip.compress(VALUES.tobytes(), compresslevel=0))
    packed[100] ^= 1
    with pytest.raises(InputError, match="CRC"):
        read_volume(nrrd(tmp_path / "a.nrrd", bytes(packed), encoding="gzip"))


def test_a_header_without_its_voxels_names_their_file(tmp_path):
    with pytest.raises(InputError, match=r"a\.raw, is missing"):
        read_volume(nrrd(tmp_path / "a.nhdr", b"", data_file="a.raw"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sizes": "1500 1500 1500"}, "1500 x 1500 x 1500 voxels"),
        ({"sizes": "2 2 100000000"}, "along one axis"),
        ({"space_directions": "(1,0,0) (0,2,0) (0,0,3000)"}, "slices are 3000 mm apart"),
        ({"space_directions": "(1e-6,0,0) (0,2,0) (0,0,3)"}, "columns are 1e-06 mm apart"),
        ({"sizes": "512 512 4", "space_directions": "(10,0,0) (0,10,0) (0,0,3)"}, "5120 mm wide"),
        ({"space_origin": "(0,0,1e9)"}, "from the origin"),
        ({"space_origin": "(0,0,nan)"}, "finite"),
        ({"space_directions": "(0,0,0) (0,2,0) (0,0,3)"}, "positive"),
    ],
)
def test_absurd_geometry_is_refused_from_the_header(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        read_grid(nrrd(tmp_path / "a.nrrd", **options))


def test_a_scan_of_1600_slices_is_within_the_limits(tmp_path):
    file = nrrd(tmp_path / "a.nrrd", sizes="512 512 1600", space_directions="(1,0,0) (0,1,0) (0,0,3)")
    assert read_grid(file).shape == (1600, 512, 512)


def test_voxels_that_a_small_file_only_claims_get_no_memory(tmp_path):
    sizes = {"sizes": "1000 1000 1000", "space_directions": "(1,0,0) (0,1,0) (0,0,1)"}
    file = nrrd(tmp_path / "a.nrrd", gzip.compress(VALUES.tobytes()), encoding="gzip", **sizes)
    tracemalloc.start()
    with pytest.raises(InputError, match="cut short"):
        read_volume(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_a_path_need_not_be_utf_8(tmp_path, suffix):
    file = tmp_path / os.fsdecode(b"Gr\xfcn" + suffix.encode())
    write_volume(Volume(VALUES, GRID), file)
    assert_standard(file)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha"])
def test_a_write_that_is_cut_short_fails(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    values = np.tile(VALUES, 40) + np.arange(320, dtype=np.int16)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises((OSError, InputError), match=r"too large|written whole"):
            write_volume(Volume(values, Grid(values.shape, (1, 1, 1))), tmp_path / f"a{suffix}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
