import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread
from pydicom.uid import ImplicitVRLittleEndian

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.roi_names import roi_names
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.dicom.verify import verify_structure_set
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.trace import trace
from nnunet_pelvic.geometry.volume import Mask, Volume

POSITIONS = ["HFS", "HFP", "FFS", "FFP", "HFDL", "HFDR", "FFDL", "FFDR"]
TURNED = (0.8, 0.6, 0, -0.576, 0.768, 0.28)


def ring(ct, name="Ring", start=(0, 5, 4), **details):
    voxels = np.ones((2, 9, 11), bool)
    voxels[:, 2:7, 2:7] = False
    voxels[0, 4, 4] = True
    return Structure(name, Mask(voxels, ct.grid, start), **details)


@pytest.fixture(scope="module")
def ct(make_ct):
    return make_ct()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "rs.dcm"


@pytest.mark.usefixtures("second_reader")
@pytest.mark.parametrize("keyholes", [False, True])
@pytest.mark.parametrize("position", [*POSITIONS, TURNED], ids=str)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32 - 1))
def test_random_shapes_on_random_grids_come_back_unchanged(make_ct, position, keyholes, seed):
    random = np.random.default_rng(seed)
    shape = (3, *random.integers(5, 13, 2).tolist())
    planes = np.cumsum([0, 2, 2 + seed % 2 * 0.7]).tolist()
    ct = make_ct(position, shape, random.uniform(0.2, 4, 2).round(7), planes, random.uniform(-1500, 1500, 3))
    field = random.normal(size=ct.grid.shape) + random.uniform(-1, 1.2)
    shapes = [Mask.from_array(field > 0, ct.grid), trace(Volume(field, ct.grid))]
    out = ct.files[0].with_name("rs.dcm")
    write_structure_set(out, ct, [Structure(f"S{i}", s) for i, s in enumerate(shapes)], keyholes=keyholes, verify=True)
    for structure in read_structures(out):
        assert np.array_equal(structure.shape.on(ct.grid).to_array(), field > 0)


def test_a_single_voxel_is_its_own_square_on_its_own_slice(make_ct, out):
    ct = make_ct("FFP", spacing=(2, 0.5), origin=(10, 20, 30))
    # Row 3 and column 4 of the second file: rows run to the front, and slices to the feet.
    index = ct.grid.to_index((12, 14, 27)).round().astype(int)
    write_structure_set(out, ct, [Structure("Dot", Mask(np.ones((1, 1, 1), bool), ct.grid, tuple(index)))])
    (contour,) = dcmread(out).ROIContourSequence[0].ContourSequence
    corners = {tuple(point) for point in np.reshape(contour.ContourData, (-1, 3)).tolist()}
    assert corners == {(x, y, 27) for x in (11.75, 12.25) for y in (13, 15)}
    second = dcmread(ct.files[0].with_name("1.dcm"))
    assert contour.ContourImageSequence[0].ReferencedSOPInstanceUID == second.SOPInstanceUID


def test_the_file_is_as_planning_systems_need_it(make_ct, out, dicom_errors):
    ct = make_ct(spacing=(0.9765625, 0.9765625), origin=(-249.511719, -1249.511719, -1e-7))
    structure = ring(ct, color=(1, 2, 3), kind="avoidance", fma=15900)
    write_structure_set(out, ct, [structure], label="a label that is far too long")
    written, source = dcmread(out), dcmread(ct.files[0])
    assert written.file_meta.TransferSyntaxUID == ImplicitVRLittleEndian
    assert all(written[key] == source[key] for key in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID"))
    assert (written.ApprovalStatus, written.StructureSetLabel) == ("UNAPPROVED", "a label that is")
    assert written.StructureSetROISequence[0].ROIGenerationAlgorithm == "AUTOMATIC"
    (scan,) = written.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0].RTReferencedSeriesSequence
    assert tuple(image.ReferencedSOPInstanceUID for image in scan.ContourImageSequence) == ct.sop_uids
    for contour in written.ROIContourSequence[0].ContourSequence:
        assert contour.ContourGeometricType == "CLOSED_PLANAR"
        assert max(len(value.original_string) for value in contour.ContourData) <= 16
    (read,) = read_structures(out)
    assert (read.color, read.kind, read.fma) == ((1, 2, 3), "AVOIDANCE", 15900)
    assert dicom_errors(out) == []


@pytest.mark.parametrize(("keyholes", "contours"), [(False, 5), (True, 3)])
def test_holes_are_nested_or_joined(ct, out, keyholes, contours):
    write_structure_set(out, ct, [ring(ct)], keyholes=keyholes)
    assert len(read_structures(out)[0].shape.polygons) == contours


def test_a_contour_past_64_kb_is_written_whole(ct, out, dicom_errors):
    angles = np.linspace(0, 2 * np.pi, 5000, endpoint=False)
    circle = np.column_stack([7 * np.cos(angles), 7 * np.sin(angles), np.full(5000, 33)])
    write_structure_set(out, ct, [Structure("Circle", Contours((circle, circle[:2])))])
    assert read_structures(out)[0].shape.polygons == (pytest.approx(circle, abs=1e-4),)
    assert dicom_errors(out) == []


@pytest.mark.usefixtures("second_reader")
def test_an_empty_structure_is_an_roi_without_contours(ct, out, dicom_errors, caplog):
    write_structure_set(out, ct, [Structure("Nothing", Contours(())), ring(ct)], verify=True)
    assert [(s.name, s.shape.empty) for s in read_structures(out)] == [("Nothing", True), ("Ring", False)]
    assert "'Nothing' is empty" in caplog.text
    assert dicom_errors(out) == []


@pytest.mark.parametrize(
    ("declared", "patient", "name", "expected"),
    [
        (None, "Doe^Jo", "Bladder", None),
        (None, "Müller^Jö", "Blåsa", "ISO_IR 100"),
        ("ISO_IR 100", "Müller^Jö", "Blåsa", "ISO_IR 100"),
        ("ISO_IR 100", "Müller^Jö", "Pęcherz", "ISO_IR 192"),
        ("ISO_IR 101", "Wałęsa^Jo", "Pęcherz", "ISO_IR 101"),
        ("ISO_IR 144", "Иванов^Иван", "Печень", "ISO_IR 144"),
        ("ISO_IR 192", "王^小東", "膀胱", "ISO_IR 192"),
        ("ISO_IR 192", "Doe^Jo", "Прямая_кишка_всё", "ISO_IR 192"),
        ("GB18030", "Wang^XiaoDong=王^小东", "膀胱", "GB18030"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎", "膀胱", ["", "ISO 2022 IR 87"]),
        (["", "ISO 2022 IR 149"], "Hong^Gildong=洪^吉洞", "방광", ["", "ISO 2022 IR 149"]),
    ],
)
def test_names_survive_in_any_character_set(make_ct, out, dicom_errors, declared, patient, name, expected):
    ct = make_ct(PatientName=patient, **({"SpecificCharacterSet": declared} if declared else {}))
    write_structure_set(out, ct, [ring(ct, name)])
    written = dcmread(out)
    assert (written.get("SpecificCharacterSet"), written.PatientName) == (expected, patient)
    assert written.StructureSetROISequence[0].ROIName == name
    assert dicom_errors(out) == []


@pytest.mark.usefixtures("second_reader")
def test_a_sloppy_header_is_not_passed_on(make_ct, out, dicom_errors):
    sloppy = {"StudyDate": "2020.01.31", "StudyTime": "10:20:30", "PatientBirthDate": "ANON", "PatientSex": "m"}
    ct = make_ct(**sloppy, StudyID="x" * 40, StudyInstanceUID="", FrameOfReferenceUID="", PatientIdentityRemoved="YES")
    write_structure_set(out, ct, [ring(ct)], verify=True)
    assert [dcmread(out).get(keyword) for keyword in sloppy] == ["20200131", "102030", "", "M"]
    assert dicom_errors(out) == []


def test_slices_that_share_a_uid_are_refused(make_ct, out):
    ct = make_ct(SOPInstanceUID="1.2.3")
    with pytest.raises(InputError, match="SOP Instance UID of their own"):
        write_structure_set(out, ct, [ring(ct)])
    assert not any(out.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("FemoralHead (Left)_MBS", "FemHead_Left_MBS"),
        ("FemoralHead (Right)_MBS", "FemHead_Righ_MBS"),
        ("Femoral_Head_and_Neck_L", "Fe_Hea_and_Nec_L"),
        ("PTV_Prostate_7800_cGy", "PTV_Pro_7800_cGy"),
        ("oberschenkelkopfrechts", "oberschenkrechts"),
        ("12345678901234567890", "12345678..567890"),
    ],
)
def test_a_long_name_keeps_its_side_and_its_numbers(name, short):
    assert roi_names([name]) == [short]


def test_a_name_that_fits_is_never_displaced():
    wanted = ["rectum", "Rectum", "Rectum_2", "a\\b\n", "PTV"]
    assert roi_names(wanted, taken=["ptv"]) == ["rectum", "Rectum_3", "Rectum_2", "a_b", "PTV_2"]


@given(st.lists(st.text("aA _2\\é\0", max_size=20), max_size=12), st.lists(st.text("aA_2", max_size=3)))
def test_names_are_always_short_and_unique(wanted, taken):
    names = roi_names(wanted, taken)
    assert all(0 < len(name) <= 16 and name == name.strip() for name in names)
    assert len({name.casefold() for name in names} - {name.casefold() for name in taken}) == len(wanted)


@pytest.mark.usefixtures("second_reader")
def test_adding_keeps_the_existing_rois_and_withdraws_approval(ct, out, dicom_errors):
    first = out.with_name("first.dcm")
    write_structure_set(first, ct, [ring(ct, "Body", kind="EXTERNAL")])
    existing = dcmread(first)
    existing.update({"ApprovalStatus": "APPROVED", "ReviewDate": "20200101", "ReviewTime": "10", "ReviewerName": "X^Y"})
    existing.save_as(first)
    added = [ring(ct, "BODY", (2, 1, 1), kind="EXTERNAL")]
    assert write_structure_set(out, ct, added, add_to=first, verify=True) == ["BODY_2"]
    copy = dcmread(out)
    for sequence in ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"):
        assert copy[sequence][0] == existing[sequence][0]
    assert [s.kind for s in read_structures(out)] == ["EXTERNAL", "ORGAN"]
    assert copy.ApprovalStatus == "UNAPPROVED" and "ReviewerName" not in copy
    assert copy.SOPInstanceUID != existing.SOPInstanceUID
    assert dicom_errors(out) == []


@pytest.mark.parametrize("cause", ["patient ID", "frame of reference", "series"])
def test_adding_to_the_set_of_another_scan_is_refused(make_ct, ct, out, cause):
    header = {"patient ID": {"PatientID": "P2"}, "series": {"FrameOfReferenceUID": ct.frame_of_reference}}
    other = make_ct(**header.get(cause, {}))
    write_structure_set(out, other, [ring(other)])
    with pytest.raises(InputError, match=f"another scan: its {cause}"):
        write_structure_set(out.with_name("copy.dcm"), ct, [ring(ct)], add_to=out)


def test_inputs_are_never_replaced_and_outputs_only_on_request(ct, out):
    write_structure_set(out, ct, [ring(ct)])
    with pytest.raises(InputError, match="already exists"):
        write_structure_set(out, ct, [ring(ct)])
    for path in (out, ct.files[0]):
        with pytest.raises(InputError, match="one of the input files"):
            write_structure_set(path, ct, [ring(ct)], add_to=out, overwrite=True)


def test_verifying_notices_one_wrong_voxel(ct, out):
    structure = ring(ct)
    write_structure_set(out, ct, [structure])
    structure.shape.voxels[1, 0, 0] = False
    with pytest.raises(InputError, match="1 voxels of Ring differ"):
        verify_structure_set(out, ct, [structure])


@pytest.mark.usefixtures("second_reader")
def test_rt_utils_notices_a_contour_that_names_the_wrong_slice(ct, out):
    write_structure_set(out, ct, [ring(ct)])
    dataset = dcmread(out)
    dataset.ROIContourSequence[0].ContourSequence[0].ContourImageSequence[0].ReferencedSOPInstanceUID = ct.sop_uids[3]
    dataset.save_as(out)
    with pytest.raises(InputError, match="rt-utils reads Ring more than a pixel off"):
        verify_structure_set(out, ct, [ring(ct)])


def test_verifying_without_rt_utils_says_what_to_install_and_writes_nothing(ct, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "rt_utils", None)
    with pytest.raises(InputError, match="libgl1"):
        write_structure_set(out, ct, [ring(ct)], verify=True)
    assert not out.exists()


@pytest.mark.usefixtures("second_reader")
@pytest.mark.parametrize("position", ["HFS", "FFP", "HFDL"])
def test_rt_utils_opens_the_file_with_the_ct_itself(make_ct, out, position):
    from rt_utils import RTStructBuilder

    ct = make_ct(position)
    write_structure_set(out, ct, [ring(ct)])
    found = RTStructBuilder.create_from(str(ct.files[0].parent), str(out)).get_roi_mask_by_name("Ring")
    assert np.count_nonzero(found.any(axis=(0, 1))) == 2
    assert 1 <= found.sum() / ring(ct).shape.voxels.sum() < 1.7  # it adds a rim, which is much of so thin a ring


@pytest.mark.skipif(not shutil.which("plastimatch"), reason="plastimatch is not installed")
@pytest.mark.parametrize("keyholes", [False, True])
def test_plastimatch_reads_the_same_voxels(ct, out, keyholes):
    voxels = np.random.default_rng(1).random(ct.grid.shape) < 0.7
    write_structure_set(out, ct, [Structure("Noise", Mask.from_array(voxels, ct.grid))], keyholes=keyholes)
    command = ["plastimatch", "convert", "--input", out, "--referenced-ct", ct.files[0].parent]
    command += ["--output-prefix", out.parent / "masks", *([] if keyholes else ["--xor-contours"])]
    subprocess.run(command, check=True, capture_output=True)
    assert np.array_equal(read_volume(out.parent / "masks" / "Noise.mha").array > 0, voxels)


@pytest.mark.usefixtures("second_reader")
@pytest.mark.parametrize(
    "name",
    [
        "pelvis-raystation-a", "pelvis-raystation-b", "eclipse-head-phantom", "head-neck-dicom/test/pt_293",
        "oncentra-phantom", "mim-phantom", "jpeg2000-ct", "enhanced-ct",
    ],
)  # fmt: skip
def test_a_set_for_each_real_ct_is_valid_and_reads_back(data, out, dicom_errors, name):
    (case,) = find_cases(data / name).cases
    write_structure_set(out, case.series, [ring(case.series, fma=1)], verify=True)
    assert dicom_errors(out) == []


@pytest.mark.usefixtures("second_reader")
@pytest.mark.parametrize("name", ["pelvis-raystation-a", "oncentra-phantom", "head-neck-dicom/test/pt_293"])
def test_adding_to_a_real_set_leaves_its_contours_as_they_are(data, out, dicom_errors, name):
    (case,) = find_cases(data / name).cases
    write_structure_set(out, case.series, [ring(case.series)], add_to=case.structure_set_file(), verify=True)
    for before, after in zip(case.structures(), read_structures(out)[:-1], strict=True):
        assert (before.name, before.color, before.kind) == (after.name, after.color, after.kind)
        assert [p.tobytes() for p in before.shape.polygons] == [p.tobytes() for p in after.shape.polygons]
    assert dicom_errors(out) == []
