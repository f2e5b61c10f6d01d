import copy
import shutil
import subprocess

import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom import ct
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.errors import InputError

POSITIONS = {
    "HFS": (1, 0, 0, 0, 1, 0), "HFP": (-1, 0, 0, 0, -1, 0), "FFS": (-1, 0, 0, 0, 1, 0), "FFP": (1, 0, 0, 0, -1, 0),
    "HFDL": (0, -1, 0, 1, 0, 0), "HFDR": (0, 1, 0, -1, 0, 0), "FFDL": (0, 1, 0, 1, 0, 0), "FFDR": (0, -1, 0, -1, 0, 0),
}  # fmt: skip


def read(export, folder):
    return CtSeries.from_files(export.save(folder)).volume()


@pytest.mark.parametrize("position", POSITIONS)
def test_every_voxel_is_where_dicom_puts_it(new_export, tmp_path, position):
    export = new_export(z=(12, 9, 6, 3), orientation=POSITIONS[position])
    series = CtSeries.from_files(export.save(tmp_path))
    volume = series.volume()
    k, row, column = np.indices(export.hu.shape).reshape(3, -1)
    along_row, along_column = np.reshape(POSITIONS[position], (2, 3))
    corners = np.array([(-10, -6, z) for z in export.z])
    points = corners[k] + np.outer(1.5 * column, along_row) + np.outer(2 * row, along_column)
    indices = volume.grid.to_index(points)
    assert np.allclose(indices, indices.round())
    assert np.array_equal(volume.array[tuple(indices.round().astype(int).T)], export.hu.ravel())
    assert np.array_equal(volume.grid.axes, np.eye(3)[::-1])
    assert series.sop_uids == tuple(image.SOPInstanceUID for image in export.slices[::-1])
    assert volume.array.dtype == np.int16


def test_each_slice_has_its_own_slope_and_intercept(export, tmp_path):
    export.slices[1].RescaleIntercept, export.slices[3].RescaleSlope = -1000, 0.5
    expected = export.hu.astype(float)
    expected[1] += 24
    expected[3] = (expected[3] + 1024) / 2 - 1024
    assert np.array_equal(read(export, tmp_path).array, expected)


def test_metal_beyond_16_bits_does_not_wrap_around(export, tmp_path):
    export.slices[2].PixelData = np.full((8, 12), 60000, "<u2").tobytes()
    assert (read(export, tmp_path).array[2] == 60000 - 1024).all()


@pytest.mark.parametrize(("signed", "padding"), [(1, -2000), (0, 63536), (0, 1024)])
def test_padding_becomes_air_and_tissue_stays(export, tmp_path, signed, padding):
    stored = np.full((8, 12), 1030)
    stored[:, :2], stored[4, 6] = padding, 1024
    image = export.slices[0]
    image.PixelRepresentation, image.PixelData = signed, stored.astype("<u2").tobytes()
    image.add_new("PixelPaddingValue", "SS" if signed else "US", padding)
    assert read(export, tmp_path).array[0, 4].tolist() == [-1000, -1000, 6, 6, 6, 6, 0, 6, 6, 6, 6, 6]


def test_bits_above_those_stored_are_ignored(export, tmp_path):
    image = export.slices[0]
    image.BitsStored, image.HighBit = 12, 11
    image.PixelData = (export.hu[0] + 1024 + 0x8000).astype("<u2").tobytes()
    assert np.array_equal(read(export, tmp_path).array, export.hu)


@pytest.mark.parametrize("command", ["dcmcjpeg", "dcmcjpls", "dcmcrle", "dcmconv +tb", "dcmconv +td", "dcmconv +ti -F"])
@pytest.mark.parametrize("signed", [0, 1])
def test_what_dcmtk_encodes_reads_the_same(export, tmp_path, command, signed):
    if not shutil.which(command.split()[0]):
        pytest.skip("DCMTK is not installed")
    for image, hu in zip(export.slices, export.hu, strict=True):
        if signed:
            image.PixelRepresentation, image.RescaleIntercept, image.PixelData = 1, 0, hu.astype("<i2").tobytes()
    for file in export.save(tmp_path / "plain")[:2]:
        subprocess.run([*command.split(), file, tmp_path / file.name], check=True)
    assert np.array_equal(CtSeries.from_files(tmp_path.glob("*.dcm")).volume().array, export.hu[:2])


def test_enhanced_ct_has_a_place_and_scale_for_each_frame(export, tmp_path):
    make, whole, order = export.dataset, export.slices[0], [3, 0, 4, 1, 2]
    whole.SOPClassUID, whole.NumberOfFrames = uid.EnhancedCTImageStorage, 5
    whole.SharedFunctionalGroupsSequence = [
        make(
            PlaneOrientationSequence=[make(ImageOrientationPatient=whole.ImageOrientationPatient)],
            PixelMeasuresSequence=[make(PixelSpacing=whole.PixelSpacing)],
        )
    ]
    whole.PerFrameFunctionalGroupsSequence = [
        make(
            PlanePositionSequence=[make(ImagePositionPatient=[-10, -6, 3 * k])],
            PixelValueTransformationSequence=[make(RescaleSlope=1, RescaleIntercept=-1024 - k)],
        )
        for k in order
    ]
    whole.PixelData = b"".join((export.hu[k] + 1024 + k).astype("<u2").tobytes() for k in order)
    del whole.ImagePositionPatient, whole.ImageOrientationPatient, whole.PixelSpacing, whole.RescaleIntercept
    series = CtSeries.from_files(export.save(tmp_path, whole, ct=False))
    assert np.array_equal(series.volume().array, export.hu)
    assert series.frame_numbers == (2, 4, 5, 1, 3)


@pytest.mark.parametrize("z", [(0, 2.5, 5, 10, 15), (0, 3, 6, 12, 15), (0, 2, 5, 7, 12)])
def test_uneven_slices_stay_on_their_planes(new_export, tmp_path, z):
    assert read(new_export(z=z), tmp_path).grid.planes.tolist() == list(z)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_missing_slice_is_refused(export, tmp_path, numbered):
    del export.slices[2]
    for image in () if numbered else export.slices:
        del image.InstanceNumber
    with pytest.raises(InputError, match=r"missing slices.* 6 mm after z = 3 mm"):
        read(export, tmp_path)


def test_gantry_tilt_is_refused(new_export, tmp_path):
    with pytest.raises(InputError, match="gantry tilt"):
        read(new_export(orientation=(1, 0, 0, 0, 0.984808, 0.173648)), tmp_path)


def test_a_slice_saved_again_under_a_new_uid_counts_once(export, tmp_path):
    export.slices.append(copy.deepcopy(export.slices[2]))
    export.slices[-1].SOPInstanceUID = uid.generate_uid()
    assert np.array_equal(read(export, tmp_path).array, export.hu)


def test_two_phases_in_one_series_are_refused(export, tmp_path):
    export.slices[4].ImagePositionPatient = export.slices[3].ImagePositionPatient
    with pytest.raises(InputError, match="different images at z = 9"):
        read(export, tmp_path)


def test_too_many_slices_are_refused(export, tmp_path, monkeypatch):
    monkeypatch.setattr(ct, "MAX_SLICES", 4)
    with pytest.raises(InputError, match="limit of 4 slices"):
        read(export, tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compressed", [False, True])
def test_a_last_slice_cut_anywhere_never_gives_a_shorter_ct(new_export, tmp_path, compressed):
    export = new_export(z=(0, 3, 6))
    if compressed:
        export.slices[-1].file_meta.TransferSyntaxUID = uid.JPEGLSLossless
        export.slices[-1].PixelData = encapsulate([imagecodecs.jpegls_encode((export.hu[-1] + 1024).astype("<u2"))])
    last = export.save(tmp_path)[-1]
    content = last.read_bytes()
    for size in range(0, len(content) - 8, 11):
        last.write_bytes(content[:size])
        with pytest.raises(InputError, match=last.name):
            find_cases(tmp_path).cases[0].ct()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_garbled_last_slice_never_gives_a_shorter_ct(new_export, tmp_path):
    last, rng = new_export(z=(0, 3, 6)).save(tmp_path)[-1], np.random.default_rng(0)
    content, refused = last.read_bytes(), 0
    for start in range(128, len(content) - 192, 7):
        last.write_bytes(content[:start] + (rng.bytes(16) if start % 2 else bytes(16)) + content[start + 16 :])
        try:
            assert find_cases(tmp_path).cases[0].ct().grid.planes.tolist() == [0, 3, 6], start
        except InputError:
            refused += 1
    assert refused > 50


def test_real_jpeg_2000_matches_another_decoder(data):
    series = find_cases(data / "jpeg2000-ct").cases[0].series
    assert np.array_equal(series.volume().array[-1], sitk.GetArrayFromImage(sitk.ReadImage(series.files[-1]))[0])
    assert series.grid.origin[2] == dcmread(series.files[0]).ImagePositionPatient[2]
