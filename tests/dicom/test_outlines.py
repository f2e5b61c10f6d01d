"""Which of a file's contours make up an ROI, and what a faulty ROI costs."""

import numpy as np
import pytest
from pydicom import uid

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.repeats import without_repeats

SOUND = [0, 12, 12, 0, 0]


def circle(radius=20.0, points=60, z=3.0, centre=(0, 0), start=0.0):
    angles = start + np.linspace(0, 2 * np.pi, points, endpoint=False)
    return np.column_stack([radius * np.cos(angles) + centre[0], radius * np.sin(angles) + centre[1], 0 * angles + z])


def read(export, folder, *sets):
    export.save(folder, *sets)
    (case,) = find_cases(folder).cases
    voxels = {s.name: s.shape.on(case.grid()).to_array().sum(axis=(1, 2)).tolist() for s in case.structures()}
    return voxels, case.unreadable()


REPEATS = {
    "other start": [np.roll(circle(), 7, axis=0)],
    "reversed": [circle()[::-1]],
    "closing point": [np.vstack([circle(), circle()[:1]])],
    "other points": [circle(points=83, start=0.02)],
    "shifted": [circle(centre=(0.1, 0.1))],
    "grown": [circle(20.1)],
    "25 times": [np.roll(circle(), n, axis=0) for n in range(1, 25)],
    "drifting": [circle(centre=(0.1 * n, 0)) for n in range(1, 25)],
}
OTHERS = {
    "hole": circle(10),
    "thin wall": circle(19.7),
    "next plane": circle(z=3.2),
    "overlapping": circle(centre=(3, 0)),
}


@pytest.mark.parametrize("kind", REPEATS)
def test_a_repeated_outline_counts_once(kind):
    np.testing.assert_array_equal(without_repeats([circle(), *REPEATS[kind]]), [circle()])


@pytest.mark.parametrize("kind", OTHERS)
def test_another_outline_is_no_repeat(kind):
    assert len(without_repeats([circle(), OTHERS[kind]])) == 2


def test_a_repeat_a_rounding_above_its_slice_counts_once():
    stack = [circle(z=z) for z in (0, 3, 6)]
    np.testing.assert_array_equal(without_repeats([*stack, circle(z=3.1)]), stack)


def test_a_repeated_wall_keeps_its_hole():
    wall = [circle(), circle(19.5)]
    np.testing.assert_array_equal(without_repeats([*wall, *(outline[::-1] for outline in wall)]), wall)


def test_neighbouring_specks_are_no_repeats():
    assert len(without_repeats([circle(0.25, 4), circle(0.25, 4, centre=(0.5, 0))])) == 2


@pytest.mark.parametrize("planes", [2, 20])
def test_a_cylinder_on_the_finest_planes_keeps_them_all(planes):
    assert len(without_repeats([circle(z=0.11 * k) for k in range(planes)])) == planes


def test_a_polygon_that_goes_round_twice_is_one_turn():
    np.testing.assert_array_equal(without_repeats([np.vstack([circle(), circle()])]), [circle()])


def test_repeats_are_found_on_oblique_planes():
    tilt = np.array([[1, 0, 0], [0, 0.8, 0.6], [0, -0.6, 0.8]])
    assert len(without_repeats([p @ tilt for p in (circle(), circle()[::-1], circle(z=3.5))])) == 2


def test_a_repeat_in_a_file_does_not_empty_its_slice(export, tmp_path):
    again = export.contour(np.reshape(export.squares()[0].ContourData, (4, 3)).astype(float)[::-1] + 0.1)
    assert read(export, tmp_path, export.structure_set([("A", [*export.squares(), again])]))[0] == {"A": SOUND}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "change",
    [
        {"ContourGeometricType": "INTERPOLATED_PLANAR"},
        {"ContourGeometricType": "closed planar"},
        {"ContourGeometricType": ""},
        {"NumberOfContourPoints": 5},
        {"NumberOfContourPoints": 3},
        {"ContourOffsetVector": [0, 0, 0]},
    ],
)
def test_other_ways_to_write_a_closed_contour(export, tmp_path, change):
    contours = export.squares()
    contours[1].update(change)
    assert read(export, tmp_path, export.structure_set([("A", contours)])) == ({"A": SOUND}, {})


def test_an_open_contour_that_ends_where_it_began_is_closed(export, tmp_path):
    loops = [np.reshape(c.ContourData, (4, 3)).astype(float)[[0, 1, 2, 3, 0]] for c in export.squares()]
    contours = [export.contour(loop, "OPEN_PLANAR") for loop in loops]
    assert read(export, tmp_path, export.structure_set([("A", contours)]))[0] == {"A": SOUND}


def test_the_offset_vector_moves_a_contour(export, tmp_path):
    contours = export.squares([0, 3])
    for contour in contours:
        contour.ContourOffsetVector = [0, 0, 3]
    assert read(export, tmp_path, export.structure_set([("A", contours)]))[0] == {"A": SOUND}


def test_a_contour_that_names_another_slice_than_its_own_is_announced(export, tmp_path, caplog):
    right, wrong = export.squares(), export.squares()
    right[0].ContourImageSequence = [export.dataset(ReferencedSOPInstanceUID=export.slices[1].SOPInstanceUID)]
    wrong[0].ContourImageSequence = [export.dataset(ReferencedSOPInstanceUID=export.slices[2].SOPInstanceUID)]
    assert read(export, tmp_path, export.structure_set([("A", right), ("B", wrong)]))[0] == {"A": SOUND, "B": SOUND}
    assert "where their coordinates are: B." in caplog.text


FAULTS = {
    "leans": {"ContourData": [5, -3, 0, 5, 3, 0, 5, 3, 9, 5, -3, 9]},
    "11 coordinates": {"ContourData": [0] * 11},
    "for 40 points": {"NumberOfContourPoints": 40},
    "'SPLINE'": {"ContourGeometricType": "SPLINE"},
    "open lines": {"ContourGeometricType": "OPEN_PLANAR"},
    "from the origin": {"ContourData": [0, 0, 1e6, 1, 0, 1e6, 1, 1, 1e6, 0, 1, 1e6]},
    "longer than": {"ContourData": [0, -900, 6, 1, 900, 6] * 2500, "NumberOfContourPoints": 5000},
    "span 90000 mm": {"ContourData": [0, 0, 6, 90000 - 3.2, 0, 6, 1, 1, 6, 0, 1, 6]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_roi_costs_only_itself_and_is_named(export, tmp_path, caplog, cause):
    odd = export.squares()
    odd[1].update(FAULTS[cause])
    voxels, unreadable = read(export, tmp_path, export.structure_set([("Odd", odd), ("A", export.squares())]))
    assert voxels == {"A": SOUND}
    assert cause in unreadable["Odd"]
    assert "'Odd'" in caplog.text


def test_a_set_whose_only_roi_is_faulty_is_refused(export, tmp_path):
    odd = export.squares()
    odd[1].update(FAULTS["leans"])
    with pytest.raises(InputError, match=r"'Odd'.* leans"):
        read(export, tmp_path, export.structure_set([("Odd", odd)]))


def test_without_a_ct_a_sagittal_roi_costs_only_itself(export, tmp_path):
    odd = export.squares([3])
    odd[0].update(FAULTS["leans"])
    export.save(tmp_path, export.structure_set([("Odd", odd), ("A", export.squares())]), ct=False)
    assert list(find_cases(tmp_path).cases[0].unreadable()) == ["Odd"]


def test_rois_that_share_a_number_cost_only_themselves(export, tmp_path):
    dataset = export.structure_set([(name, export.squares()) for name in "ABC"])
    dataset.StructureSetROISequence[1].ROINumber = dataset.ROIContourSequence[1].ReferencedROINumber = 1
    voxels, unreadable = read(export, tmp_path, dataset)
    assert voxels == {"C": SOUND}
    assert list(unreadable) == ["A", "B"]


def test_an_roi_that_lost_its_contours_to_another_number_is_not_empty(export, tmp_path):
    dataset = export.structure_set([(name, export.squares()) for name in "AB"])
    dataset.ROIContourSequence[0].ReferencedROINumber = 77
    voxels, unreadable = read(export, tmp_path, dataset)
    assert voxels == {"A": SOUND}
    assert list(unreadable) == ["B"]


def test_a_namesake_on_another_scan_does_not_make_an_organ_unknown(export, tmp_path):
    dataset = export.structure_set([("A", export.squares()), ("A", export.squares([9]))])
    dataset.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = uid.generate_uid()
    voxels, unreadable = read(export, tmp_path, dataset)
    assert voxels == {"A": SOUND}
    assert "A" not in unreadable


def test_one_roi_between_slices_does_not_disown_a_set_without_references(export, tmp_path):
    dataset = export.structure_set([("A", export.squares()), ("Fine", export.squares([3, 4, 5, 6]))])
    del dataset.ReferencedFrameOfReferenceSequence
    assert read(export, tmp_path, dataset)[0] == {"A": SOUND, "Fine": SOUND}


@pytest.mark.parametrize("content", ["point", "empty", "body"])
def test_a_newer_set_without_organs_does_not_win(export, tmp_path, content):
    rois = {
        "point": ("Iso", [export.contour([(0, 0, 3)], "POINT")]),
        "empty": ("Bladder", []),
        "body": ("BODY", export.squares()),
    }
    newer = export.structure_set([rois[content]], StructureSetDate="20250101", ApprovalStatus="APPROVED")
    assert read(export, tmp_path, export.structure_set(StructureSetDate="20240101"), newer)[0] == {"Bladder": SOUND}


@pytest.mark.parametrize("lacking", [["ROIContourSequence"], ["ROIContourSequence", "StructureSetROISequence"]])
def test_a_whole_set_without_contours_is_not_called_damaged(export, tmp_path, lacking):
    bare = export.structure_set(StructureSetDate="20990101", ApprovalStatus="UNAPPROVED")
    for keyword in lacking:
        delattr(bare, keyword)
    assert read(export, tmp_path, export.structure_set(), bare)[0] == {"Bladder": SOUND}


def test_decimal_commas_in_contours_are_read(export, tmp_path):
    (file,) = export.save(tmp_path, export.structure_set(), ct=False)
    file.write_bytes(file.read_bytes().replace(b"3.200000", b"3,200000"))
    assert read_structures(file)[0].shape.polygons[0][0].tolist() == [-3.2, -3.2, 3]
