import json
import shutil

import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid

from nnunet_pelvic.dicom.dose import read_dose
from nnunet_pelvic.dicom.dose_grid import dose_grid
from nnunet_pelvic.errors import InputError

POSITIONS = {
    "HFS": (1, 0, 0, 0, 1, 0), "HFP": (-1, 0, 0, 0, -1, 0), "FFS": (-1, 0, 0, 0, 1, 0), "FFP": (1, 0, 0, 0, -1, 0),
    "HFDL": (0, -1, 0, 1, 0, 0), "HFDR": (0, 1, 0, -1, 0, 0), "FFDL": (0, 1, 0, 1, 0, 0), "FFDR": (0, -1, 0, -1, 0, 0),
}  # fmt: skip


def field(points):
    return 40 + points @ [0.1, 0.2, 0.3]


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def save(path, **values):
    dataset = item(**{"SOPClassUID": uid.RTDoseStorage, "SOPInstanceUID": uid.generate_uid(), **values})
    dataset.save_as(path, implicit_vr=True, little_endian=True, enforce_file_format=True)
    return path


def beams(numbers):
    return [item(ReferencedBeamNumber=number) for number in numbers]


def write_dose(path, position="HFS", offsets=(0, 3, 6), absolute=False, plan="1.1", beam=(), group=1, **changes):
    """A linear field, laid out by the standard's own formula."""
    right, down = np.reshape(POSITIONS[position], (2, 3))
    origin, normal = np.array([10.0, -20, 30]), np.cross(right, down)
    k, j, i = np.meshgrid(offsets, np.arange(4) * 2.0, np.arange(5) * 1.5, indexing="ij")
    points = origin + k[..., None] * normal + j[..., None] * down + i[..., None] * right
    groups = [item(ReferencedFractionGroupNumber=group, ReferencedBeamSequence=beams(beam))]
    values = {
        "Modality": "RTDOSE", "FrameOfReferenceUID": "1.2", "DoseUnits": "GY", "DoseGridScaling": 0.001,
        "DoseSummationType": "BEAM" if beam else "PLAN", "ImagePositionPatient": origin.tolist(),
        "ImageOrientationPatient": list(POSITIONS[position]), "PixelSpacing": [2, 1.5], "Rows": 4, "Columns": 5,
        "GridFrameOffsetVector": points[:, 0, 0, 2].tolist() if absolute else list(offsets),
        "NumberOfFrames": len(offsets), "BitsAllocated": 32, "BitsStored": 32, "PixelRepresentation": 0,
        "SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2",
        "PixelData": np.rint(field(points) * 1000).astype("<u4").tobytes(),
        "ReferencedRTPlanSequence": [item(ReferencedSOPInstanceUID=plan, ReferencedFractionGroupSequence=groups)],
    }  # fmt: skip
    return save(path, **values | changes)


def write_plan(path, *groups, setup=()):
    return save(
        path,
        Modality="RTPLAN",
        SOPInstanceUID="1.1",
        BeamSequence=[item(BeamNumber=number, TreatmentDeliveryType="SETUP") for number in setup],
        FractionGroupSequence=[
            item(FractionGroupNumber=n, ReferencedBeamSequence=beams(numbers)) for n, numbers in enumerate(groups, 1)
        ],
    )


def assert_field(dose, times=1):
    points = dose.grid.to_patient(np.moveaxis(np.indices(dose.grid.shape), 0, -1))
    np.testing.assert_allclose(dose.array, times * field(points), atol=2e-3)
    assert np.array_equal(dose.grid.axes, np.eye(3)[::-1])


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("offsets", [(0, 3, 6), (0, -3, -6), (0, 2, 7, 8)])
@pytest.mark.parametrize("absolute", [False, True])
def test_every_value_lands_in_its_place(tmp_path, position, offsets, absolute):
    assert_field(read_dose([write_dose(tmp_path / "d", position, offsets, absolute)]))


@pytest.mark.parametrize("position", POSITIONS)
def test_eclipse_grids_lie_where_pymedphys_expects(data, position):
    folder = data / "eclipse-dose-orientations"
    stored = dose_grid(pydicom.dcmread(folder / f"RD.DICOMORIENT.Dose_{position}_empty.dcm", force=True))
    expected = json.loads((folder / "expected_dicom_xyz.json").read_text())[position]
    signs, grid = np.sum(stored.axes, axis=0), stored.reoriented()  # that table negates each axis stored backwards
    for axis, coordinates in enumerate(expected):
        ours = grid.origin[axis] + np.arange(grid.shape[2 - axis]) * grid.spacing[2 - axis]
        np.testing.assert_allclose(ours, np.sort(signs[axis] * np.array(coordinates)), atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"DoseUnits": "RELATIVE"}, "relative dose units, not gray"),
        ({"DoseUnits": ""}, "no dose units"),
        ({"DoseType": "ERROR"}, "difference"),
        ({"DoseSummationType": "FRACTION_SESSION"}, "not the dose of a whole course"),
        ({"FrameOfReferenceUID": "1.3"}, "another frame of reference"),
        ({"DoseGridScaling": None}, "Dose Grid Scaling"),
        ({"GridFrameOffsetVector": [5, 8, 11]}, "begin neither"),
        ({"GridFrameOffsetVector": [0, 6, 3]}, "one way"),
        ({"GridFrameOffsetVector": [0, 3]}, "3 frames and 2"),
        ({"offsets": (0,)}, "single plane"),
        ({"PixelData": bytes(20)}, "damaged or cut short"),
        ({"Columns": 4}, "240 bytes of pixels, not 192"),
        ({"beam": [1]}, "not their RTPLAN"),
        ({"DoseSummationType": "FRACTION", "group": 2}, "not their RTPLAN"),
    ],
)
def test_what_is_not_a_whole_dose_in_gray_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_dose([write_dose(tmp_path / "d", **changes)], frame_of_reference="1.2")


def test_plan_dose_is_not_added_to_its_beams_or_its_copy(tmp_path):
    files = [write_dose(tmp_path / f"{n}", beam=[n]) for n in (1, 2)] + [write_dose(tmp_path / "total")]
    assert_field(read_dose([*files, shutil.copy(files[-1], tmp_path / "copy"), write_plan(tmp_path / "p", [1, 2])]))


def test_beams_are_summed_without_set_up_fields(tmp_path):
    files = [write_dose(tmp_path / f"{n}", beam=[n]) for n in (1, 2)]
    assert_field(read_dose([*files, write_plan(tmp_path / "p", [1, 2, 3], setup=[3])]), times=2)


def test_fraction_groups_are_summed_only_when_all_are_there(tmp_path):
    plan = write_plan(tmp_path / "p", [1], [2])
    files = [write_dose(tmp_path / f"{n}", group=n, DoseSummationType="FRACTION") for n in (1, 2)]
    assert_field(read_dose([*files, write_dose(tmp_path / "b", beam=[1]), plan]), times=2)
    with pytest.raises(InputError, match="beam 2 of the plan is missing"):
        read_dose([files[0], plan])


def test_a_beam_calculated_twice_is_refused(tmp_path):
    files = [write_dose(tmp_path / name, beam=[1]) for name in "ab"]
    with pytest.raises(InputError, match="repeats a beam"):
        read_dose([*files, write_plan(tmp_path / "p", [1])])


@pytest.mark.parametrize(
    "other", [{}, {"plan": "1.5"}, {"plan": "1.5", "beam": [1]}, {"plan": "1.5", "DoseUnits": "RELATIVE"}]
)
def test_several_plans_are_refused(tmp_path, other):
    with pytest.raises(InputError, match="more than one plan"):
        read_dose([write_dose(tmp_path / "a"), write_dose(tmp_path / "b", **other)])


def test_the_dose_in_the_structures_frame_is_chosen(tmp_path):
    other = write_dose(tmp_path / "a", plan="1.5", FrameOfReferenceUID="1.3", DoseGridScaling=1)
    assert_field(read_dose([other, write_dose(tmp_path / "b")], frame_of_reference="1.2"))


def test_a_plan_dose_that_names_one_of_two_fraction_groups_is_refused(tmp_path):
    with pytest.raises(InputError, match="fraction group 2 of its plan"):
        read_dose([write_dose(tmp_path / "d"), write_plan(tmp_path / "p", [1], [2])])


@pytest.mark.parametrize("summation", ["FRACTION", ""])
@pytest.mark.parametrize("groups", [([1], [2]), ([], [])])
def test_the_first_of_two_fraction_groups_is_not_the_plan(tmp_path, summation, groups):
    with pytest.raises(InputError, match="missing, in fraction group 2"):
        read_dose([write_dose(tmp_path / "d", DoseSummationType=summation), write_plan(tmp_path / "p", *groups)])


def write_planes(folder, heights, position="HFS"):
    files = []
    for number, height in enumerate(heights):
        files.append(write_dose(folder / f"{number}", position, offsets=(height,)))
        plane = pydicom.dcmread(files[-1])
        plane.ImagePositionPatient[2] += height * np.cross(*np.reshape(POSITIONS[position], (2, 3)))[2]
        plane.DoseGridScaling /= number + 1
        plane.PixelData = (plane.pixel_array * (number + 1)).tobytes()
        del plane.NumberOfFrames, plane.GridFrameOffsetVector
        plane.save_as(files[-1])
    return files


@pytest.mark.parametrize("position", ["HFS", "FFP"])
def test_a_file_for_each_plane_is_one_dose(tmp_path, position):
    dose = read_dose(write_planes(tmp_path, (6, 0, 9, 3), position))
    assert dose.grid.shape[0] == 4
    assert_field(dose)


@pytest.mark.parametrize(
    ("heights", "message"), [((0, 3, 9, 12), "planes are missing"), ((0, 3, 3), "several for one")]
)
def test_planes_that_make_no_whole_dose_are_refused(tmp_path, heights, message):
    with pytest.raises(InputError, match=message):
        read_dose(write_planes(tmp_path, heights))


def test_a_plane_beside_the_3d_dose_is_passed_over(tmp_path):
    assert read_dose([*write_planes(tmp_path, [3]), write_dose(tmp_path / "d")]).grid.shape[0] == 3


@pytest.mark.parametrize(
    "changes", [{"Rows": 60000, "Columns": 60000}, {"PixelSpacing": [1e-6] * 2}, {"GridFrameOffsetVector": [0, 3, 1e6]}]
)
def test_absurd_geometry_is_refused(tmp_path, changes):
    with pytest.raises(InputError, match="geometry that no scan"):
        read_dose([write_dose(tmp_path / "d", **changes)])


def test_oncentra_beams_are_summed_only_when_complete(data):
    plan = next((data / "oncentra-phantom").glob("RP*"))
    files = sorted((data / "oncentra-phantom").glob("RD*"))
    expected = sum(d.pixel_array * d.DoseGridScaling for d in (pydicom.dcmread(file, force=True) for file in files))
    np.testing.assert_allclose(read_dose([*files, plan]).array, expected, rtol=1e-5)
    with pytest.raises(InputError, match="beam 2 of the plan is missing"):
        read_dose([*files[1:], plan])
