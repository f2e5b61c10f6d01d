"""The quick parser gives what pydicom gives, or nothing."""

import io
import warnings

import numpy as np
import pytest
from pydicom import Dataset, dcmread, dcmwrite, uid
from pydicom.datadict import DicomDictionary
from pydicom.dataset import FileMetaDataset

from nnunet_pelvic.dicom import index
from nnunet_pelvic.dicom.elements import items, raw, text
from nnunet_pelvic.dicom.plain import NATIVE, parse_plain
from tests.exports import make_dataset


def saved(syntax, *, open_sequences=False, open_items=False, character_set="ISO_IR 192", name="Ureter größer"):
    contours = [make_dataset(ContourGeometricType="POINT", ContourData=[1.5, 2, z]) for z in range(3)]
    drawn = make_dataset(ReferencedROINumber=1, ContourSequence=contours)
    drawn.private_block(0x3007, "VENDOR", create=True).add_new(1, "SQ", [make_dataset(ROIName="private")])
    dataset = make_dataset(
        SpecificCharacterSet=character_set,
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID="1.2.3",
        ReferencedFrameOfReferenceSequence=[],
        StructureSetROISequence=[make_dataset(ROINumber=1, ROIName=name), Dataset()],
        ROIContourSequence=[drawn],
        ApprovalStatus="APPROVED",
    )
    for sequence in (element for element in dataset.iterall() if element.VR == "SQ"):
        sequence.is_undefined_length = open_sequences
        for item in sequence.value:
            item.is_undefined_length_sequence_item = open_items
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    stream = io.BytesIO()
    dcmwrite(stream, dataset, enforce_file_format=True)
    return stream.getvalue()


def as_pydicom_has_it(dataset):
    known = {DicomDictionary[tag][4]: DicomDictionary[tag][0] for tag in dataset.keys() & DicomDictionary.keys()}
    return {
        keyword: [as_pydicom_has_it(item) for item in items(dataset, keyword)] if vr == "SQ" else raw(dataset, keyword)
        for keyword, vr in known.items()
        if keyword != "SpecificCharacterSet"  # which pydicom has decoded
    }


def same(plain, data):
    plain.pop("SpecificCharacterSet", None)
    return plain == as_pydicom_has_it(dcmread(io.BytesIO(data)))


@pytest.mark.parametrize("open_items", [False, True])
@pytest.mark.parametrize("open_sequences", [False, True])
@pytest.mark.parametrize("syntax", NATIVE)
def test_every_way_to_end_a_sequence_gives_pydicoms_elements(syntax, open_sequences, open_items):
    data = saved(syntax, open_sequences=open_sequences, open_items=open_items)
    plain = parse_plain(data, len(data))
    assert len(items(plain, "ROIContourSequence", "ContourSequence")) == 3
    assert same(plain, data)


@pytest.mark.parametrize(
    ("character_set", "name"),
    [("ISO_IR 192", "Мочевой"), ("ISO_IR 100", "Urinblåsa"), (["", "ISO 2022 IR 87"], "膀胱"), ("GB18030", "直肠")],
)
def test_an_item_has_the_character_set_of_its_file(character_set, name):
    data = saved(uid.ImplicitVRLittleEndian, character_set=character_set, name=name)
    assert text(items(parse_plain(data, len(data)), "StructureSetROISequence")[0], "ROIName") == name


@pytest.mark.parametrize("syntax", [uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian])
def test_other_syntaxes_are_left_to_pydicom(syntax):
    data = saved(syntax)
    assert parse_plain(data, len(data)) is None


@pytest.mark.parametrize("open_ended", [False, True])
@pytest.mark.parametrize("syntax", NATIVE)
def test_a_damaged_file_is_never_read_otherwise_than_pydicom_reads_it(syntax, open_ended):
    whole = saved(syntax, open_sequences=open_ended, open_items=open_ended)
    start = whole.index(b"1.2.3", whole.index(b"ISO_IR"))
    random = np.random.default_rng(0)
    damaged = [whole[:end] for end in range(start, len(whole))]
    for at in range(start, len(whole)):
        damaged.append(whole[:at] + bytes([random.integers(256)]) + whole[at + 1 :])
        damaged.append(whole[:at] + whole[at + 2 :])
    parsed = [(parse_plain(data, len(data)), data) for data in damaged]
    taken = [(plain, data) for plain, data in parsed if plain is not None]
    assert 0 < len(taken) < len(damaged) / 2
    with warnings.catch_warnings(action="ignore"):
        assert all(same(plain, data) for plain, data in taken)


def test_a_start_that_ends_before_the_pixels_is_not_taken_for_the_whole_header(export, tmp_path):
    data = export.save(tmp_path)[0].read_bytes()
    pixels = len(data) - len(export.slices[0].PixelData)
    assert parse_plain(data[:pixels], len(data)).pixels.value_tell == pixels
    assert all(parse_plain(data[:end], len(data)) is None for end in range(pixels))


def test_every_real_header_is_the_same_as_through_pydicom(data, monkeypatch):
    folders = [folder for folder in data.iterdir() if folder.is_dir()]
    files = [
        file for folder in folders for file in sorted(folder.rglob("*.dcm"))[:: 400 if "neck" in folder.name else 9]
    ]
    files += [file for folder in folders for file in folder.glob("[Rr][SsTt]*.dcm")]
    quick = list(map(index.read_header, files))
    monkeypatch.setattr(index, "parse_plain", lambda *_: None)
    for header, slow in zip(quick, map(index.read_header, files), strict=True):
        assert all(getattr(header, field) == getattr(slow, field) for field in index.Header.__slots__), header.file
    assert {"CT", "RTSTRUCT", "RTDOSE", "RTPLAN"} <= {header.kind for header in quick}
