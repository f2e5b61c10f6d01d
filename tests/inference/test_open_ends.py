"""The toy's tube was contoured up to 54, 57 or 60 mm above the first slice, and goes on to the top of every scan."""

import json
from dataclasses import replace

import numpy as np
import pydicom
import pytest

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.to_rtstruct import to_rtstruct
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.open_ends import Target, find_cuts, find_target
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.levels import Level
from nnunet_pelvic.model.profile import Profile, StructureProfile
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol
from tests.profiles import Drawing, with_protocol
from tests.toy import toy_case

LONG = toy_case(5, slices=60)
TRUTH = {structure.name: structure.shape for structure in LONG.structures}
WHOLE_TUBE = Mask(np.repeat(TRUTH["Tube"].voxels[:1], 55, axis=0), LONG.ct.grid, TRUTH["Tube"].start)
DRAWN = TRUTH | {"Tube": WHOLE_TUBE}
GRID = Grid((200, 4, 4), (2, 1, 1))


def top_mm(mask):
    return 3 * (mask.box[0].stop - 1)


def slab(low_mm, high_mm):
    return Mask(np.ones(((high_mm - low_mm) // 2 + 1, 2, 2), bool), GRID, (low_mm // 2, 1, 1))


def test_without_a_target_it_stops_where_the_training_contours_did(model):
    result = delineate(LONG.ct, Segmenter(model))
    assert 51 <= top_mm(result.masks["Tube"]) <= 63
    assert result.quality.messages == []


def test_the_level_follows_the_anatomy_and_not_the_scan(model):
    lower = Volume(
        np.concatenate([LONG.ct.array[:1]] * 20 + [LONG.ct.array]), replace(LONG.ct.grid, shape=(80, 40, 56))
    )
    assert 60 + 51 <= top_mm(delineate(lower, Segmenter(model)).masks["Tube"]) <= 60 + 63


def test_a_patients_target_decides_with_no_option_and_the_rtstruct_says_so(model, tmp_path):
    (result,) = contour(write_export(LONG, tmp_path / "p"), model, tmp_path / "out")
    tube = read_structures(result.folder / "rtstruct.dcm")[3]
    top = top_mm(TRUTH["PTV"]) + 21
    assert top_mm(tube.shape.on(LONG.ct.grid)) == top
    described = pydicom.dcmread(result.folder / "rtstruct.dcm").StructureSetROISequence[3].ROIDescription
    assert f"Cut above z = {LONG.ct.grid.origin[2] + top:g} mm, 2 cm above the target" in described


def test_confidence_and_the_slices_to_check_ignore_what_was_cut(model):
    class Doubting(Drawing):
        def __call__(self, ct, body, cuts=None):
            for sighting in super().__call__(ct, body):
                if sighting.name == "Tube":
                    sighting.field.logits.array[30:] /= 100
                yield sighting

    tube = delineate(LONG.ct, Doubting(model, masks=DRAWN), target=Target(TRUTH["PTV"])).quality.structures["Tube"]
    assert tube.confidence > 0.97
    assert max(part.number for part in tube.check_first) <= TRUTH["PTV"].box[0].stop + 7


def test_a_target_far_past_all_training_gives_no_more_than_was_learnt_and_a_flag(model):
    high = Target(replace(TRUTH["PTV"], start=(40, *TRUTH["PTV"].start[1:])))
    result = delineate(LONG.ct, Drawing(model, masks=DRAWN), target=high)
    assert top_mm(result.masks["Tube"]) <= 60 + 6 + 20
    assert [flag.code for flag in result.quality.structures["Tube"].flags] == ["open_end"]


def test_nnunets_own_output_is_cut_at_the_same_slice(model, trained, tmp_path):
    info = DatasetInfo.from_dataset_json(model.dataset_json)
    labels = np.zeros(LONG.ct.grid.shape, np.uint8)
    for members in (("Ball_L", "Balls"), ("Ball_R", "Balls"), ("Tube",)):
        labels[DRAWN[members[0]].to_array()] = info.codes.index(members)
    write_volume(Volume(labels, LONG.ct.grid), tmp_path / "case.nii.gz")
    (tmp_path / "dataset.json").write_text(json.dumps(json.loads((trained.model / "dataset.json").read_text())))
    to_rtstruct(write_export(LONG, tmp_path / "p", structures=False), tmp_path / "case.nii.gz", tmp_path / "rs.dcm")
    tube = read_structures(tmp_path / "rs.dcm")[3]
    expected = delineate(LONG.ct, Drawing(model, masks=DRAWN))
    assert tube.shape.on(LONG.ct.grid).box == expected.masks["Tube"].box
    assert tube.note == expected.structures[3].note != ""


def test_cutting_above_is_refused_for_a_model_with_nothing_to_cut(model, trained, tmp_path):
    closed = Protocol.model_validate({"name": "closed", "structures": [{"name": "Ball_L"}]})
    with pytest.raises(InputError, match="open end at its top"):
        contour(
            trained.home / "export", with_protocol(model, closed, model.profile), tmp_path, Options(cut_above="PTV")
        )


@pytest.mark.parametrize(
    ("rois", "expected"),
    [
        ({"PTV_45": (10, 20), "ptv 60": (14, 30), "CTV": (0, 50)}, (10, 30)),
        ({"CTV_N": (10, 20), "PTV": None}, (10, 20)),
        ({"PTV": (10, 20), "PTV_Ring": (0, 40), "Bowel-PTV": (20, 50), "zPTV": (0, 50)}, (10, 20)),
        ({"GTV": (10, 20)}, None),
    ],
)
def test_the_target_is_all_ptvs_or_else_all_ctvs(tmp_path, rois, expected):
    whole = Mask(np.ones(LONG.ct.grid.shape, bool), LONG.ct.grid)
    structures = tuple(Structure(name, whole.between(*(slices or (1, 0)))) for name, slices in rois.items())
    write_mask_folder(replace(LONG, structures=structures), tmp_path / "p")
    target = find_target(find_cases(tmp_path / "p").cases[0], LONG.ct.grid)
    assert (target and (target.mask.box[0].start, target.mask.box[0].stop - 1)) == expected


def lower_cut(name, target=None, *, learnt=True):
    """The structure hangs from z = 300. It usually ended 200 mm below the middle of a landmark at 320."""
    structures = [{"name": "Brain"}, {"name": name, "open_ends": ["inferior"]}]
    protocol = Protocol.model_validate({"name": "test", "structures": structures})
    level = Level(steps=(("Brain middle", -200),), long_mm=15, furthest_mm=60)
    seen = StructureProfile(
        volume_cc=(0, 1), longest_mm=250, one_piece=True, levels={"inferior": level} if learnt else {}
    )
    profile = Profile(cases=9, positions=(), spacing_mm=((1, 1, 1),) * 2, structures={"Brain": seen, name: seen})
    masks = {"Brain": slab(310, 330), name: slab(0, 300)}
    (cut,) = find_cuts(protocol, profile, masks, target and Target(slab(*target)), None)[name]
    return cut.z_mm


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("Femur_L", None, 120),
        ("SpinalCord", None, 105),
        ("Femur_L", (200, 260), 179),
        ("SpinalCord", (200, 260), 105),
        ("SpinalCord", (90, 260), 69),
        ("Femur_L", (350, 390), 120),
    ],
)
def test_a_serial_organ_takes_the_longer_rule(name, target, expected):
    assert lower_cut(name, target) == expected


def test_a_model_without_levels_cuts_at_the_longest_training_length():
    assert lower_cut("SpinalCord", learnt=False) == pytest.approx(300 - 250, abs=6)
