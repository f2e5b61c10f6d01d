"""Transfer syntaxes, pixel layouts and number formats, for CT, structure sets and dose alike."""

import shutil
import subprocess
import tracemalloc

import imagecodecs
import numpy as np
import pytest
from pydicom import dcmread, dcmwrite, uid
from pydicom.encaps import encapsulate

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.dose import read_dose
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError

GRAY = 20 + np.tensordot([3.1, 0.7, 0.43], np.indices((2, 8, 12)), 1)


def hu(export, folder):
    return CtSeries.from_files(export.save(folder)).volume().array


def compress(dataset, syntax, streams):
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encapsulate(streams)


def jpeg2000(array, bits):
    return imagecodecs.jpeg2k_encode(array, codecformat="j2k", bitspersample=bits, reversible=True, level=0)


def dose_of(export, dtype, scaling, gray=GRAY):
    dose, bits = export.plan_and_dose("A", 0)[1], 8 * np.dtype(dtype).itemsize
    dose.update({"BitsAllocated": bits, "BitsStored": bits, "HighBit": bits - 1, "DoseGridScaling": scaling})
    dose.PixelData = np.rint(gray / scaling).astype(dtype).tobytes()
    return dose


@pytest.mark.parametrize("bits", [12, 13, 16])
@pytest.mark.parametrize("syntax", [uid.JPEG2000Lossless, uid.JPEG2000])
def test_the_sign_is_at_the_depth_of_the_compressed_stream(export, tmp_path, syntax, bits):
    for image, plane in zip(export.slices, export.hu, strict=True):
        image.PixelRepresentation, image.RescaleIntercept = 1, 0
        compress(image, syntax, [jpeg2000((plane % 2**bits).astype("u2"), bits)])
    assert np.array_equal(hu(export, tmp_path), export.hu)


def test_a_signed_stream_under_an_unsigned_header_is_read_as_pydicom_reads_it(export, tmp_path):
    for image, plane in zip(export.slices, export.hu, strict=True):
        compress(image, uid.JPEG2000Lossless, [jpeg2000(plane.astype("i2"), 13)])
    assert np.array_equal(hu(export, tmp_path), export.hu % 2**13 - 1024)


@pytest.mark.parametrize("shift", [0, 4])
def test_twelve_bits_under_high_bit_15_are_found_at_either_end(export, tmp_path, shift):
    for image, plane in zip(export.slices, export.hu, strict=True):
        image.BitsStored, image.PixelData = 12, ((plane + 1024) << shift).astype("<u2").tobytes()
    assert np.array_equal(hu(export, tmp_path), export.hu)


@pytest.mark.parametrize(
    "syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.ExplicitVRBigEndian]
)
def test_twelve_signed_bits_keep_their_sign(export, tmp_path, syntax):
    for image, plane in zip(export.slices, export.hu, strict=True):
        image.update({"PixelRepresentation": 1, "RescaleIntercept": 0, "BitsStored": 12, "HighBit": 11})
        stored = (plane % 2**12).astype("u2")
        if syntax == uid.ExplicitVRBigEndian:
            image.file_meta.TransferSyntaxUID, image.PixelData = syntax, stored.astype(">u2").tobytes()
        elif syntax == uid.JPEGLSLossless:
            compress(image, syntax, [imagecodecs.jpegls_encode(stored)])
        elif syntax == uid.JPEG2000Lossless:
            compress(image, syntax, [jpeg2000(stored, 16)])
        else:
            compress(image, syntax, [imagecodecs.ljpeg_encode(stored, bitspersample=12)])
    assert np.array_equal(hu(export, tmp_path), export.hu)


def test_padding_after_the_pixels_is_passed_over(export, tmp_path):
    export.slices[1].PixelData += bytes(6)
    assert np.array_equal(hu(export, tmp_path), export.hu)


def test_a_wrong_number_of_columns_is_not_taken_for_padding(export, tmp_path):
    for image in export.slices:
        image.Columns = 11
    with pytest.raises(InputError, match="192 bytes of pixels, not 176"):
        hu(export, tmp_path)


def test_a_syntax_that_nothing_decodes_is_named(export, tmp_path):
    compress(export.slices[0], uid.MPEG2MPML, [bytes(20)])
    with pytest.raises(InputError, match=r"cannot be used: it is compressed as 'MPEG2.*uncompressed"):
        hu(export, tmp_path)


@pytest.mark.parametrize("command", ["dcmcjpeg", "dcmcjpls", "dcmcrle", "dcmconv +tb", "dcmconv +td", "dcmconv +tb -F"])
def test_a_dose_that_dcmtk_encodes_reads_the_same(export, tmp_path, command):
    if not shutil.which(command.split()[0]):
        pytest.skip("DCMTK is not installed")
    dose = dose_of(export, "<u4", 1e-8) if "conv" in command else dose_of(export, "<u2", 1e-3)
    subprocess.run([*command.split(), *export.save(tmp_path, dose, ct=False), tmp_path / "encoded"], check=True)
    np.testing.assert_allclose(read_dose([tmp_path / "encoded"]).array, GRAY, atol=1e-3)


@pytest.mark.parametrize("scaling", [1e-8, 1e-5, 1e-3])
@pytest.mark.parametrize("low_word_first", [False, True])
def test_32_bits_in_big_endian_are_read_in_either_order(export, tmp_path, scaling, low_word_first):
    dose = dose_of(export, "<u4", scaling)
    dose.PixelData = np.frombuffer(dose.PixelData, "<u2" if low_word_first else "<u4").byteswap().tobytes()
    dose.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    np.testing.assert_allclose(read_dose(export.save(tmp_path, dose, ct=False)).array, GRAY, atol=1e-3)


def test_32_bits_in_big_endian_that_show_no_order_are_refused(export, tmp_path):
    dose = dose_of(export, ">u4", 1e-7, np.where(GRAY > 25, 50, 0))
    dose.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    with pytest.raises(InputError, match="32-bit big endian"):
        read_dose(export.save(tmp_path, dose, ct=False))


def write_bare_big_endian(export, folder):
    for number, dataset in enumerate([*export.slices, export.structure_set(), dose_of(export, "<u2", 1e-3)]):
        del dataset.file_meta
        if "PixelData" in dataset:
            dataset.PixelData = np.frombuffer(dataset.PixelData, "<u2").byteswap().tobytes()
        dcmwrite(folder / f"{number}.dcm", dataset, implicit_vr=False, little_endian=False)


def write_with_commas(export, folder):
    for image in export.slices:
        image.update({"RescaleSlope": "1.000", "RescaleIntercept": "-1024.000", "SliceThickness": "3.000"})
    for file in export.save(folder, export.structure_set(), dose_of(export, "<u2", 1e-3)):
        content = file.read_bytes()
        for number in (b"2.0\\1.5", b"-10.0\\-6.0", b"1.000", b"1024.000", b"3.000", b"3.200000", b"0.001"):
            content = content.replace(number, number.replace(b".", b","))
        file.write_bytes(content)


@pytest.mark.parametrize("write", [write_bare_big_endian, write_with_commas])
def test_an_unusual_export_reads_as_a_plain_one(export, tmp_path, write):
    write(export, tmp_path)
    (case,) = find_cases(tmp_path).cases
    assert np.array_equal(case.unchecked_ct().array, export.hu)
    assert case.grid().spacing == (3, 2, 1.5)
    assert case.structures()[0].shape.polygons[0][0].tolist() == [-3.2, -3.2, 3]
    np.testing.assert_allclose(case.dose().array, GRAY, atol=1e-3)


@pytest.mark.parametrize("write", [write_bare_big_endian, write_with_commas])
def test_an_unusual_structure_set_can_be_added_to(export, tmp_path, write):
    write(export, tmp_path)
    (case,) = find_cases(tmp_path).cases
    added = Structure("New", case.structures()[0].shape)
    write_structure_set(tmp_path / "new", case.series, [added], add_to=case.structure_set_file())
    assert [structure.name for structure in read_structures(tmp_path / "new")] == ["Bladder", "New"]
    assert dcmread(tmp_path / "new").ROIContourSequence[0].ContourSequence[0].ContourData[:3] == [-3.2, -3.2, 3]


def test_commas_between_values_are_named(export, tmp_path):
    files = export.save(tmp_path)
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"2.0\\1.5", b"2.0,1.5"))
    with pytest.raises(InputError, match="cannot be used: PixelSpacing has commas"):
        CtSeries.from_files(files)


def test_a_multi_frame_ct_is_held_in_memory_once(export, tmp_path):
    make, whole = export.dataset, export.slices[0]
    whole.update({"SOPClassUID": uid.EnhancedCTImageStorage, "NumberOfFrames": 40, "Rows": 128, "Columns": 128})
    whole.PixelData = bytes(40 * 128 * 128 * 2)
    shared = {"PlaneOrientationSequence": "ImageOrientationPatient", "PixelMeasuresSequence": "PixelSpacing"}
    whole.SharedFunctionalGroupsSequence = [
        make(**{key: [make(**{tag: whole.get(tag)})] for key, tag in shared.items()})
    ]
    whole.PerFrameFunctionalGroupsSequence = [
        make(PlanePositionSequence=[make(ImagePositionPatient=[0, 0, k])]) for k in range(40)
    ]
    series = CtSeries.from_files(export.save(tmp_path, whole, ct=False))
    tracemalloc.start()
    array = series.volume().array
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (array == -1024).all()
    assert peak < 1.4 * array.nbytes
