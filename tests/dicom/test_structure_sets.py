import numpy as np
import pytest
from pydicom import dcmread, uid

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom import structure_set
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.errors import InputError


def read(export, folder, dataset):
    return read_structures(export.save(folder, dataset, ct=False)[0])


def voxels(folder, **choice):
    (case,) = find_cases(folder, **choice).cases
    return {s.name: s.shape.on(case.grid()).to_array().sum(axis=(1, 2)).tolist() for s in case.structures()}


def test_many_rois_are_matched_by_number_not_order(export, tmp_path):
    rois = [(f"ROI{n}", export.squares([n])) for n in range(1, 41)]
    found = read(export, tmp_path, export.structure_set(rois))
    assert [(s.name, s.color[0], s.shape.polygons[0][0, 2]) for s in found] == [(f"ROI{n}", n, n) for n in range(1, 41)]


def test_points_and_lines_are_left_out_and_empty_rois_are_empty(export, tmp_path):
    line = export.contour([(0, 0, 0), (5, 0, 0), (5, 5, 0)], "OPEN_PLANAR")
    rois = [("Iso", [export.contour([(0, 0, 0)], "POINT")]), ("Wire", [line]), ("None", []), ("A", export.squares())]
    found = read(export, tmp_path, export.structure_set(rois))
    assert [(s.name, s.shape.empty) for s in found] == [("None", True), ("A", False)]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_contour_over_64_kb_is_read_from_un(export, tmp_path):
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1) * 100
    (file,) = export.save(tmp_path, export.structure_set([("Body", [export.contour(circle)])]), ct=False)
    assert b"\x06\x30\x50\x00UN" in file.read_bytes()
    assert np.allclose(read_structures(file)[0].shape.polygons[0], circle, atol=1e-6)


@pytest.mark.parametrize(
    ("charset", "name"),
    [("ISO_IR 100", "Blåsa"), ("ISO_IR 192", "膀胱"), ("ISO_IR 144", "Почка"), (["", "ISO 2022 IR 87"], "直腸")],
)
def test_names_in_any_character_set(export, tmp_path, charset, name):
    assert read(export, tmp_path, export.structure_set([(name, [])], SpecificCharacterSet=charset))[0].name == name


def test_xor_contours_cancel_and_a_contour_exported_twice_does_not(export, tmp_path):
    xor = export.squares([3, 3]) + export.squares([6]) + export.squares([6], half=1.2)
    for contour in xor:
        contour.ContourGeometricType = "CLOSEDPLANAR_XOR"
    export.save(tmp_path, export.structure_set([("Xor", xor), ("Twice", export.squares([3, 3]))]))
    assert voxels(tmp_path) == {"Xor": [0, 0, 10, 0, 0], "Twice": [0, 12, 0, 0, 0]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("undefined_length", [False, True])
def test_a_file_cut_anywhere_is_refused(export, tmp_path, undefined_length):
    dataset = export.structure_set([("A", export.squares()), ("B", export.squares())])
    for element in (element for element in dataset.iterall() if element.VR == "SQ"):
        element.is_undefined_length = undefined_length
        for item in element.value:
            item.is_undefined_length_sequence_item = undefined_length
    (file,) = export.save(tmp_path, dataset, ct=False)
    content = file.read_bytes()
    for size in range(0, len(content), 5):
        file.write_bytes(content[:size])
        with pytest.raises(InputError, match=file.name):
            read_structures(file)


@pytest.mark.parametrize("garbage", [b"\x11\x22\x33\x44", bytes(16)])
def test_a_contour_whose_end_mark_is_garbled_does_not_swallow_the_next(export, tmp_path, garbage):
    contours = export.squares([0, 3, 6])
    for contour in contours:
        contour.is_undefined_length_sequence_item = True
    (file,) = export.save(tmp_path, export.structure_set([("A", contours)]), ct=False)
    content = file.read_bytes()
    end = content.index(b"\xfe\xff\x0d\xe0")
    file.write_bytes(content[:end] + garbage + content[end + len(garbage) :])
    with pytest.raises(InputError, match="damaged"):
        read_structures(file)


def test_too_many_points_are_refused(export, tmp_path, monkeypatch):
    monkeypatch.setattr(structure_set, "MAX_POINTS", 7)
    with pytest.raises(InputError, match="limit of 7 contour points"):
        read(export, tmp_path, export.structure_set())


def test_missing_references_are_made_up_for_by_frame_and_planes(export, tmp_path):
    dataset = export.structure_set()
    del dataset.ReferencedFrameOfReferenceSequence
    export.save(tmp_path, dataset)
    assert voxels(tmp_path) == {"Bladder": [0, 12, 12, 0, 0]}


@pytest.mark.parametrize("z", [(1, 4, 7), (0, 6, 12)])
def test_another_series_of_the_frame_with_other_planes_is_refused(export, new_export, tmp_path, z):
    other = new_export(z=z, **export.common)
    export.save(tmp_path, other.structure_set([("A", other.squares(z))]))
    with pytest.raises(InputError, match="belongs to another scan"):
        voxels(tmp_path)


@pytest.mark.parametrize("subfolder", ["", "RS"])
def test_another_scans_structure_set_is_refused_and_the_ct_still_reads(export, new_export, tmp_path, subfolder):
    export.save(tmp_path / "p")
    (file,) = export.save(tmp_path / "p" / subfolder, new_export().structure_set(), ct=False)
    (case,) = (case for case in find_cases(tmp_path).cases if case.has_ct)
    assert np.array_equal(case.ct().array, export.hu)
    with pytest.raises(InputError, match=f"{file.name} belongs to another scan"):
        case.structures()


def test_contours_of_a_coarser_export_of_the_series_are_refused(export, new_export, tmp_path):
    coarse = new_export(z=(0, 6, 12), **export.common)
    coarse.series = export.series
    export.save(tmp_path, coarse.structure_set([("A", coarse.squares(coarse.z))]))
    with pytest.raises(InputError, match="further apart"):
        voxels(tmp_path)


def test_rois_of_another_frame_are_left_out(export, tmp_path, caplog):
    dataset = export.structure_set([("A", export.squares()), ("OnMR", export.squares())])
    dataset.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = uid.generate_uid()
    export.save(tmp_path, dataset)
    assert list(voxels(tmp_path)) == ["A"]
    assert "OnMR" in caplog.text


def test_contours_in_a_gap_of_the_ct_are_refused(new_export, tmp_path):
    export = new_export(z=(0, 3, 9, 12))
    export.save(tmp_path, export.structure_set([("A", export.squares([3, 6, 9]))]))
    with pytest.raises(InputError, match="missing slices"):
        voxels(tmp_path)


def test_contours_past_the_end_are_cut_off_and_announced(export, tmp_path, caplog):
    export.save(tmp_path, export.structure_set([("Bowel", export.squares([9, 12, 15, 18]))]))
    assert voxels(tmp_path) == {"Bowel": [0, 0, 0, 12, 12]}
    assert "cut off at the end of the CT: Bowel" in caplog.text


@pytest.mark.parametrize(
    ("first", "reason"),
    [({"ApprovalStatus": "APPROVED"}, "approved"), ({"StructureSetDate": "20250101"}, "the newest")],
)
def test_the_chosen_structure_set_is_announced(export, tmp_path, caplog, first, reason):
    a = export.structure_set([("A", [])], **({"StructureSetDate": "20200101"} | first))
    files = export.save(tmp_path, a, export.structure_set([("B", [])], StructureSetDate="20240101"))
    assert find_cases(tmp_path).cases[0].structure_set_file() == files[-2]
    assert f"as it is {reason}" in caplog.text


def test_our_own_output_does_not_displace_the_clinics(export, tmp_path):
    ours = export.structure_set([("Auto", [])], Manufacturer="nnunet-pelvic", StructureSetDate="20990101")
    export.save(tmp_path, export.structure_set(), ours)
    assert list(voxels(tmp_path)) == ["Bladder"]


def test_equal_structure_sets_are_the_users_to_choose(export, tmp_path):
    files = export.save(tmp_path, *(export.structure_set([(n, [])], StructureSetLabel=f"Dr {n}") for n in "AB"))
    assert find_cases(tmp_path).cases[0].ct().grid.shape == (5, 8, 12)
    with pytest.raises(InputError, match="structure_set="):
        voxels(tmp_path)
    assert list(voxels(tmp_path, structure_set="dr b")) == ["B"]
    assert list(voxels(files[-2])) == ["A"]


@pytest.mark.parametrize("kept", [0.2, 0.5, 0.9])
def test_a_damaged_structure_set_is_not_replaced_by_an_older_one(export, tmp_path, kept):
    sets = [export.structure_set(StructureSetDate=date) for date in ("20200101", "20240101")]
    newer = export.save(tmp_path, *sets)[-1]
    newer.write_bytes(newer.read_bytes()[: int(kept * newer.stat().st_size)])
    assert np.array_equal(find_cases(tmp_path).cases[0].ct().array, export.hu)
    with pytest.raises(InputError, match=f"{newer.name} is damaged"):
        voxels(tmp_path)


def test_a_real_file_without_a_preamble(data):
    file = data / "monaco-phantom" / "example_structures.dcm"
    expected = [c.ContourData for roi in dcmread(file, force=True).ROIContourSequence for c in roi.ContourSequence]
    assert [p.ravel().tolist() for s in read_structures(file) for p in s.shape.polygons] == expected
