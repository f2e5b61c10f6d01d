from itertools import combinations

import numpy as np
import pytest

from nnunet_pelvic.case import Structure
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.matching import match_name, protocol_masks, suggest
from nnunet_pelvic.structures.names import vocabulary
from nnunet_pelvic.structures.protocol import Protocol

GRID = Grid((1, 1, 10), (1, 1, 1))


def masks_of(*rois: tuple[str, list[int]]):
    structures = [Structure(name, Mask.from_array(np.isin(np.arange(10), at)[None, None], GRID)) for name, at in rois]
    found = protocol_masks(structures, load_protocol("pelvis"), GRID)
    return {name: np.flatnonzero(mask.to_array()).tolist() for name, mask in found.masks.items()}, found


@pytest.mark.parametrize(
    ("protocol", "roi", "name"),
    [
        ("pelvis", " small-BOWEL ", "Bowel_Small"),
        ("pelvis", "Urinblåsa", "Bladder"),
        ("pelvis", "URINBLASA", "Bladder"),
        ("pelvis", "Dünndarm", "Bowel_Small"),
        ("pelvis", "bonemarrow_iliac", "BoneMarrow^Iliac"),
        ("head-neck", "Lt Parotid", "Parotid_L"),
        ("head-neck", "PAROTIDR", "Parotid_R"),
        ("head-neck", "Parotis (re)", "Parotid_R"),
        ("head-neck", "Parotide G", "Parotid_L"),
        ("head-neck", "Optic-Nerve-Rt", "OpticNrv_R"),
        ("head-neck", "Glnd_L_Submand", "Glnd_Submand_L"),
        ("head-neck", "BODY", "External"),
        ("male-pelvis", "femoreDes", "Femur_R"),
    ],
)
def test_a_spelling_or_common_name_matches(protocol, roi, name):
    assert match_name(roi, load_protocol(protocol)) == name


@pytest.mark.parametrize(
    ("protocol", "rois"),
    [
        ("pelvis", ["Colon", "Anorectum", "RettoAno", "Darm"]),
        ("pelvis", ["Rectum_Wall", "Rectum-PTV", "Rectum~", "zRectum", "optRectum", "Bladder+5", "Bladder_DL"]),
        ("male-pelvis", ["Femur_Head_L", "Femoral Head RT", "Femur", "Skin"]),
        ("head-neck", ["Spinal-Canal", "SpinalCord_PRV", "Cochlea_L", "Parotids", "Parotid_L+R", "Orbit-Lt", ""]),
    ],
)
def test_a_different_structure_never_matches(protocol, rois):
    assert {roi: match_name(roi, load_protocol(protocol)) for roi in rois} == dict.fromkeys(rois)


def test_bowel_alone_is_not_taken_for_the_loops():
    protocol = Protocol.model_validate({"name": "own", "structures": [{"name": "BowelLoops"}]})
    assert (match_name("Bowel", protocol), suggest("Bowel", protocol)) == (None, ["BowelLoops"])


def test_a_protocols_own_word_beats_the_vocabulary():
    tables = [{"name": "Rectum"}, {"name": "Anorectum", "aliases": ["Retto"]}]
    assert match_name("RETTO", Protocol.model_validate({"name": "own", "structures": tables})) == "Anorectum"


def test_no_spelling_means_two_organs():
    assert [(a.name, b.name) for a, b in combinations(vocabulary(), 2) if not a.same.isdisjoint(b.same)] == []


@pytest.mark.parametrize(
    ("roi", "names"),
    [("Bladdr", ["Bladder"]), ("Rectum_MBS", ["Rectum"]), ("Femoral Head Lt", ["Femur_L"]), ("PTV70", [])],
)
def test_a_near_miss_gets_a_suggestion(roi, names):
    assert suggest(roi, load_protocol("male-pelvis")) == names


def test_a_union_is_built_from_its_parts():
    assert masks_of(("SmallBowel", [1, 2]), ("LargeBowel", [5]))[0]["Bowel"] == [1, 2, 5]


def test_a_union_with_a_part_missing_is_unknown():
    assert "Bowel" in masks_of(("SmallBowel", [1, 2]), ("LargeBowel", []))[1].unknown


def test_a_unions_own_contour_grows_to_hold_its_parts():
    assert masks_of(("Bowel", [2, 3]), ("SmallBowel", [1, 2]))[0]["Bowel"] == [1, 2, 3]


def test_a_bowel_that_is_really_a_bag_is_reported():
    assert "times as large" in masks_of(("Bowel", [1, 2, 3, 4]), ("SmallBowel", [1]), ("LargeBowel", [4]))[1].notes[0]


def test_of_two_rois_the_exact_name_is_used_and_both_are_reported():
    masks, found = masks_of(("Vescica", [1]), ("Bladder", [2]))
    assert masks == {"Bladder": [2]}
    assert "'Vescica' and 'Bladder'" in found.notes[0]


def test_of_two_equally_good_rois_neither_is_used():
    masks, found = masks_of(("Bladder", [1]), ("Bladder", [2]))
    assert masks == {}
    assert "none is used" in found.notes[0]


@pytest.mark.parametrize("other", [[], [1]])
def test_an_empty_or_identical_twin_is_no_obstacle(other):
    assert masks_of(("Blase", other), ("Vescica", [1]))[0] == {"Bladder": [1]}
