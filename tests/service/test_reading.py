"""The node takes what `contour` reads."""

import zipfile
from copy import deepcopy

import imagecodecs
import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.index import read_header
from nnunet_pelvic.service import arrival
from nnunet_pelvic.service.status import status
from tests.exports import make_dataset

ENCODERS = {
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16),
}


class Witness:
    """A contourer that notes what `contour` would find in the folder that it is given."""

    def __init__(self, clinic):
        self.outline, self.hu, self.names = clinic.outline, [], []

    def __call__(self, images, model, output):
        (case,) = (case for case in find_cases(images).cases if case.has_ct)
        self.hu.append(case.ct().array)
        self.names.append([structure.name for structure in case.structures()])
        self.outline(images, model, output)


def hu(slices):
    ordered = sorted(slices, key=lambda image: image.ImagePositionPatient[2])
    return np.array([image.pixel_array * image.RescaleSlope + image.RescaleIntercept for image in ordered])


def as_one_object(slices, sop_class):
    whole = deepcopy(slices[0])
    groups = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    shared = {group: [make_dataset(**{key: whole.pop(key).value for key in keys})] for group, keys in groups.items()}
    places = [make_dataset(ImagePositionPatient=image.ImagePositionPatient) for image in slices]
    whole.SharedFunctionalGroupsSequence = [make_dataset(**shared)]
    whole.PerFrameFunctionalGroupsSequence = [make_dataset(PlanePositionSequence=[place]) for place in places]
    whole.SOPClassUID = whole.file_meta.MediaStorageSOPClassUID = sop_class
    whole.NumberOfFrames, whole.PixelData = len(slices), b"".join(image.PixelData for image in slices)
    del whole.ImagePositionPatient
    return whole


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_compressed_slices_are_taken(tps, syntax):
    slices, witness = tps.slices(), Witness(tps)
    expected = hu(slices)
    for image in slices:
        image.PixelData = encapsulate([ENCODERS[syntax](image.pixel_array.view("<u2"))])
        image.file_meta.TransferSyntaxUID = syntax
        image["PixelData"].is_undefined_length = True
    with tps.node(witness):
        assert set(tps.send(slices, syntax=syntax)) == {0}
        tps.job("sent")
    np.testing.assert_array_equal(witness.hu, [expected])


def test_legacy_converted_enhanced_ct_is_taken_in_several_objects(tps):
    slices, witness = tps.slices(), Witness(tps)
    objects = [as_one_object(part, uid.LegacyConvertedEnhancedCTImageStorage) for part in (slices[:5], slices[5:])]
    objects[1].InstanceNumber = 2
    with tps.node(witness):
        assert tps.send(objects) == [0, 0]
        tps.job("sent")
    np.testing.assert_array_equal(witness.hu, [hu(slices)])


def test_a_watched_zip_is_taken_once_it_is_whole(tps, caplog):
    export, watched = tps.export(), tps.folder / "watched"
    with zipfile.ZipFile(whole := tps.folder / "whole.zip", "w") as archive:
        for file in export.iterdir():
            archive.write(file, f"DICOM/{file.stem}")
    watched.mkdir()
    (watched / "Doe.ZIP").write_bytes(whole.read_bytes()[:-100])
    with tps.node(watch=watched):
        tps.until(lambda: "zip cannot be unpacked" in caplog.text)
        (watched / "Doe.ZIP").write_bytes(whole.read_bytes())
        tps.job("sent")
    assert tps.sizes() == [12]
    assert "Doe" not in caplog.text


def test_two_interleaved_acquisitions_are_not_delivered(tps):
    first = tps.slices()
    for image in first:
        image.update({"AcquisitionNumber": 1, "SliceThickness": 3})
        image.ImagePositionPatient[2] = 3 * image.InstanceNumber
    second = deepcopy(first)
    for image in second:
        image.SOPInstanceUID, image.AcquisitionNumber = uid.generate_uid(), 2
        image.InstanceNumber += len(first)
        image.ImagePositionPatient[2] += 1.3
        image.PixelData = np.roll(image.pixel_array, 2, axis=1).tobytes()
    with tps.node():
        tps.send(first + second)
        tps.until(lambda: status(tps.state)[0].state in ("sent", "set aside"))
    assert not tps.received
    assert "acquisition" in status(tps.state)[0].reason


@pytest.mark.parametrize("comes_first", [True, False])
def test_a_structure_set_that_comes_with_its_ct_reaches_the_contourer(tps, comes_first):
    (file,) = tps.export("with", structures=True).glob("RS.*")
    slices = sorted(map(dcmread, file.parent.glob("CT.*")), key=lambda image: image.InstanceNumber)
    structure_set, witness = dcmread(file), Witness(tps)
    transfers = [[structure_set], slices + tps.slices("without")]
    with tps.node(witness):
        tps.send(transfers[0] + transfers[1] if comes_first else transfers[1] + transfers[0])
        tps.until(lambda: len(tps.received) == 2)
    assert witness.names == [[roi.ROIName for roi in structure_set.StructureSetROISequence], []]
    with tps.node(keep_days=1e-9):
        tps.until(lambda: not list(tps.state.rglob("*.dcm")))


def test_a_result_that_comes_round_again_is_dropped(tps):
    with tps.node():
        tps.send(tps.slices())
        tps.job("sent")
        (result,) = tps.state.glob("results/*/*.dcm")
        assert tps.send([dcmread(result)]) == [0]
    assert not list(tps.state.glob("structure-sets/*"))


def test_a_slice_has_the_digests_that_a_stored_queue_holds(new_export, tmp_path):
    export = new_export(StudyInstanceUID="1.2.1", FrameOfReferenceUID="1.2.2")
    export.slices[0].update({"SeriesInstanceUID": "1.2.3", "SOPInstanceUID": "1.2.4", "PixelData": bytes(range(192))})
    file = export.save(tmp_path)[0]
    image = arrival.measure(arrival.identify(dcmread(file)), read_header(file), dcmread(file), 2**20)
    assert [image.series, image.name, image.content] == [
        "c6f4ecbb889c81274b29",
        "19062baaaeca0d47d6af",
        "8cd8361b30fb3ab366fe",
    ]
