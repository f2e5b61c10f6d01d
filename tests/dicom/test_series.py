"""Which files are the slices of a CT, and which structure set goes with them."""

import copy

import numpy as np
import pytest
from pydicom import dcmread, uid

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom import ct
from nnunet_pelvic.dicom.gaps import missing_slices
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError

Z = [3.0 * k for k in range(6)]


def one_case(folder, **choice):
    (case,) = find_cases(folder, **choice).cases
    return case


def hu(folder, **choice):
    return one_case(folder, **choice).unchecked_ct().array


def other_images(new_export, export, z=None, **values):
    """Slices of the same patient and frame, with other pixels."""
    other = new_export(z=z or export.z, **export.common)
    other.hu = other.hu + 7
    for image, plane in zip(other.slices, other.hu, strict=True):
        image.update({"PixelData": (plane + 1024).astype("<u2").tobytes()} | values)
    return other


def second_pass(new_export, export, shift, evidence):
    other = other_images(new_export, export, [z + shift for z in export.z], SeriesInstanceUID=export.series)
    for number, images in enumerate((export.slices, other.slices), 1):
        for image in images:
            image.SliceThickness = 3
            if evidence == "InstanceNumber":
                image.InstanceNumber += 100 * number
            elif evidence:
                setattr(image, evidence, f"10{number}000")
    return other.slices


PASSES = [
    (1.3, "AcquisitionNumber"), (1.5, "AcquisitionNumber"), (10.3, "AcquisitionNumber"), (1.5, "AcquisitionTime"),
    (1.5, "TemporalPositionIdentifier"), (1.5, "InstanceNumber"), (1.3, None),
]  # fmt: skip


@pytest.mark.parametrize(("shift", "evidence"), PASSES)
def test_overlapping_acquisitions_are_refused(new_export, tmp_path, shift, evidence):
    export = new_export(z=Z)
    export.save(tmp_path, *second_pass(new_export, export, shift, evidence))
    with pytest.raises(InputError, match="several acquisitions"):
        hu(tmp_path)


@pytest.mark.parametrize(("shift", "evidence"), [*PASSES, (0, "AcquisitionNumber"), (0, None)])
def test_the_acquisition_that_the_structure_set_lists_is_read(new_export, tmp_path, shift, evidence):
    export = new_export(z=Z)
    export.save(tmp_path, *second_pass(new_export, export, shift, evidence), export.structure_set())
    assert np.array_equal(hu(tmp_path), export.hu)


def test_an_odd_slice_between_the_listed_ones_is_left_out(new_export, tmp_path, caplog):
    export = new_export(z=Z)
    odd = export.save(tmp_path, export.structure_set(), second_pass(new_export, export, 1.3, None)[2])[-1]
    assert np.array_equal(hu(tmp_path), export.hu)
    assert odd.name in caplog.text


def test_acquisitions_that_a_structure_set_lists_both_of_are_refused(new_export, tmp_path):
    export = new_export(z=Z)
    export.slices += second_pass(new_export, export, 1.3, "AcquisitionNumber")
    export.save(tmp_path, export.structure_set())
    with pytest.raises(InputError, match="several acquisitions"):
        hu(tmp_path)


@pytest.mark.parametrize(
    ("z", "thickness", "acquisitions"),
    [
        (np.arange(12) * 3.0, 3, np.arange(12) // 4),
        (np.arange(12) * 3.0, 3, np.arange(12) % 2),
        (np.arange(12) * 1.5, 3, np.arange(12)),
        (np.round(np.arange(12) * 1.25 + 0.01, 1), 2.5, np.zeros(12)),
        (np.round(np.arange(12) * 2.5 + 0.01), 2.5, np.zeros(12)),
        ([0, 5, 10, 15, 17.5, 20, 22.5, 25, 30, 35, 40, 45], 5, [1] * 4 + [2] * 4 + [1] * 4),
    ],
    ids=["abutting", "taken in turns", "overlapping slices", "rounded", "rounded to mm", "finer middle"],
)
def test_one_stack_is_not_taken_for_several(new_export, tmp_path, z, thickness, acquisitions):
    export = new_export(z=list(map(float, z)))
    for image, acquisition in zip(export.slices, acquisitions, strict=True):
        image.SliceThickness, image.AcquisitionNumber = thickness, int(acquisition)
    export.save(tmp_path)
    assert np.array_equal(hu(tmp_path), export.hu)


@pytest.mark.parametrize(
    ("planes", "numbers", "thickness", "missing"),
    [
        ([0, 3, 9, 12], [1, 2, 4, 5], None, True),
        ([0, 3, 9, 12], [1, 2, 3, 4], 3, True),
        ([0, 3, 9, 12], [1, 2, 3, 4], 6, False),
        ([0, 3, 9, 15], [1, 2, 3, 4], 3, False),
        ([0, 3, 9, 15], [None] * 4, 3, True),
        ([0], [1], 3, False),
    ],
)
def test_a_gap_is_a_loss_if_numbers_or_thickness_say_so(planes, numbers, thickness, missing):
    assert bool(missing_slices(planes, numbers, [thickness] * len(planes))) == missing


DERIVED = ["DERIVED", "PRIMARY", "AXIAL"]
MAPS = [{"RescaleType": kind} for kind in ("MGML", "mg/ml", "Z_EFF", "EDW", "100ug/cm3")]
MAPS += [{"RescaleType": "HU", "ImageType": [*DERIVED, kind]} for kind in ("MAT_SPECIFIC", "ELECTRON_DENSITY")]


@pytest.mark.parametrize("values", [*MAPS, {"ImageType": [*DERIVED, "VMI"]}, {"ImageType": [*DERIVED, "MIP"]}])
def test_the_plain_ct_is_preferred_to_what_was_computed_from_it(export, new_export, tmp_path, values):
    export.save(tmp_path, *other_images(new_export, export, Z, SeriesDate="20990101", **values).slices)
    assert np.array_equal(hu(tmp_path), export.hu)


@pytest.mark.parametrize("values", MAPS)
def test_a_map_alone_is_refused(export, new_export, tmp_path, values):
    other_images(new_export, export, **values).save(tmp_path)
    with pytest.raises(InputError, match="not an image in Hounsfield units"):
        hu(tmp_path)


def test_a_map_within_the_series_is_passed_over(export, new_export, tmp_path):
    export.save(tmp_path, *other_images(new_export, export, SeriesInstanceUID=export.series, **MAPS[0]).slices)
    assert np.array_equal(hu(tmp_path), export.hu)


def test_a_set_drawn_on_a_map_goes_with_the_plain_ct(export, new_export, tmp_path):
    iodine = other_images(new_export, export, **MAPS[0])
    export.save(tmp_path, *iodine.slices, iodine.structure_set())
    assert np.array_equal(hu(tmp_path), export.hu)
    assert [structure.name for structure in one_case(tmp_path).structures()] == ["Bladder"]


def test_a_chosen_series_keeps_the_structures_and_dose_of_its_frame(export, new_export, tmp_path):
    contrast = other_images(new_export, export, SeriesDescription="Contrast")
    export.save(tmp_path, *contrast.slices, export.structure_set(), *export.plan_and_dose("A", 50))
    case = one_case(tmp_path, series="contrast")
    assert np.array_equal(case.unchecked_ct().array, contrast.hu)
    assert [structure.name for structure in case.structures()] == ["Bladder"]
    assert case.dose().array.max() == 50


def test_a_chosen_series_with_other_slices_refuses_the_structures(export, new_export, tmp_path):
    shifted = other_images(new_export, export, [1, 4, 7, 10], SeriesDescription="Shifted")
    export.save(tmp_path, *shifted.slices, export.structure_set())
    with pytest.raises(InputError, match="not drawn on these slices"):
        one_case(tmp_path, series="shifted").structures()


CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
PICTURES = {
    "screen save": {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"], "PixelSpacing": None},
    "protocol": {"ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"], "ImagePositionPatient": None},
    "colour": {"PhotometricInterpretation": "RGB", "SamplesPerPixel": 3},
    "capture": CAPTURE,
    "capture without scale": CAPTURE | {"RescaleIntercept": None},
    "capture without spacing": CAPTURE | {"PixelSpacing": None},
}


@pytest.mark.parametrize("own_series", [False, True])
@pytest.mark.parametrize("kind", PICTURES)
def test_a_picture_costs_only_itself_and_is_named(export, tmp_path, kind, own_series):
    picture = copy.deepcopy(export.slices[0])
    picture.update({"SOPInstanceUID": uid.generate_uid(), "ImagePositionPatient": [0, 0, 50]} | PICTURES[kind])
    if own_series:
        picture.SeriesInstanceUID, picture.SeriesNumber = uid.generate_uid(), 999
        del picture.FrameOfReferenceUID
    file = export.save(tmp_path, picture)[-1]
    cohort = find_cases(tmp_path)
    assert np.array_equal(cohort.cases[0].unchecked_ct().array, export.hu)
    assert file.name in cohort.problems[0] or "series 999" in cohort.problems[0]


def test_a_second_reconstruction_in_the_series_needs_a_structure_set_to_choose(export, new_export, tmp_path):
    export.save(
        tmp_path, *other_images(new_export, export, Z, SeriesInstanceUID=export.series, PixelSpacing=[1, 1]).slices
    )
    with pytest.raises(InputError, match="differ in matrix, pixel size"):
        hu(tmp_path)
    export.save(tmp_path, export.structure_set(), ct=False)
    assert np.array_equal(hu(tmp_path), export.hu)


def test_a_secondary_image_without_a_place_is_no_slice(export, tmp_path):
    picture = copy.deepcopy(export.slices[0])
    picture.update({"SOPInstanceUID": uid.generate_uid(), "ImageType": ["DERIVED", "SECONDARY"]})
    del picture.ImagePositionPatient, picture.ImageOrientationPatient
    export.save(tmp_path, picture)
    assert np.array_equal(hu(tmp_path), export.hu)


def test_a_ct_of_captures_is_read_unless_one_is_cut_short(export, tmp_path):
    for image in export.slices:
        image.update(CAPTURE)
    last = export.save(tmp_path)[-1]
    assert np.array_equal(hu(tmp_path), export.hu)
    last.write_bytes(last.read_bytes().partition(b"\x28\x00\x02\x00US")[0])
    with pytest.raises(InputError, match=last.name):
        hu(tmp_path)


@pytest.mark.parametrize("sop_class", [uid.SegmentationStorage, uid.SurfaceSegmentationStorage])
def test_a_segmentation_is_named_as_not_read(export, tmp_path, sop_class):
    file = export.save(tmp_path, export.instance("SEG", sop_class))[-1]
    (problem,) = find_cases(tmp_path).problems
    assert file.name in problem and "Segmentation" in problem


@pytest.mark.parametrize(
    "keywords", [["FrameOfReferenceUID"], ["SeriesInstanceUID"], ["FrameOfReferenceUID", "SeriesInstanceUID"]]
)
def test_a_uid_for_each_slice_leaves_the_scan_whole(export, tmp_path, keywords):
    others = export.structure_set(), *export.plan_and_dose("A", 50)
    for image in export.slices:
        image.update({keyword: uid.generate_uid() for keyword in keywords})
    export.save(tmp_path, *others)
    case = one_case(tmp_path)
    assert np.array_equal(case.unchecked_ct().array, export.hu)
    assert [structure.name for structure in case.structures()] == ["Bladder"]
    assert case.dose().array.max() == 50


def test_a_set_for_slices_with_frames_of_their_own_names_one_frame(export, tmp_path):
    for image in export.slices:
        image.FrameOfReferenceUID = uid.generate_uid()
    export.save(tmp_path, export.structure_set())
    case = one_case(tmp_path)
    write_structure_set(tmp_path / "new", case.series, case.structures())
    written = dcmread(tmp_path / "new")
    assert written.FrameOfReferenceUID == written.StructureSetROISequence[0].ReferencedFrameOfReferenceUID


def test_a_series_in_two_frames_is_not_cut_in_two(export, tmp_path):
    for image in export.slices[3:]:
        image.FrameOfReferenceUID = "1.2.3"
    export.save(tmp_path, export.structure_set())
    with pytest.raises(InputError, match="2 frames of reference"):
        hu(tmp_path)


@pytest.mark.parametrize(
    ("modality", "sop_class", "name"),
    [("MR", uid.MRImageStorage, "MR"), ("PT", uid.PositronEmissionTomographyImageStorage, "PET")],
)
@pytest.mark.parametrize("exported", [False, True])
def test_a_set_drawn_on_other_images_says_so(export, new_export, tmp_path, modality, sop_class, name, exported):
    other = other_images(new_export, export, [1, 4, 7], Modality=modality, SOPClassUID=sop_class)
    export.save(tmp_path, other.structure_set(), *(other.slices if exported else ()))
    with pytest.raises(InputError, match=f"drawn on {name} images"):
        one_case(tmp_path).structures()


@pytest.mark.parametrize(
    "geometry",
    [
        {"z": [0, 3000, 6000]}, {"z": [0, 3, 6, 1e6]}, {"corner": (1e9, 0)}, {"PixelSpacing": [1e-6, 1e-6]},
        {"PixelSpacing": [1e3, 1e3]},
    ],
)  # fmt: skip
def test_absurd_geometry_is_refused_before_any_pixel_is_read(new_export, tmp_path, monkeypatch, geometry):
    export = new_export(**{key: value for key, value in geometry.items() if key.islower()})
    for image in export.slices:
        image.PixelSpacing = geometry.get("PixelSpacing", image.PixelSpacing)
    export.save(tmp_path)
    monkeypatch.delattr(ct, "stored_frames")
    with pytest.raises(InputError, match="geometry that no scan"):
        hu(tmp_path)


def test_rounded_cosines_are_squared(new_export, tmp_path):
    new_export(orientation=(0.98, 0.17, 0, -0.17, 0.98, 0)).save(tmp_path)
    np.testing.assert_allclose(one_case(tmp_path).grid().axes[2], np.array([0.98, 0.17, 0]) / np.hypot(0.98, 0.17))


def test_skewed_axes_are_refused(new_export, tmp_path):
    new_export(orientation=(1, 0, 0, 0.1, 0.995, 0)).save(tmp_path)
    with pytest.raises(InputError, match="not perpendicular"):
        hu(tmp_path)
