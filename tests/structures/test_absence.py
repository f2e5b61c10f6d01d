import math

import numpy as np
import pytest

from nnunet_pelvic.case import Structure
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.annotation import annotated_ranges, skipped_on
from nnunet_pelvic.structures.dataset_info import CaseInfo, DatasetInfo
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.matching import absent_structures, match_structures
from nnunet_pelvic.structures.protocol import StructureSpec

GRID = Grid((10, 4, 4), (3, 1, 1))


def drawn(*names):
    return [Structure(name, Mask(np.ones((1, 1, 1), bool), GRID, (n, 0, 0))) for n, name in enumerate(names)]


@pytest.mark.parametrize(
    ("protocol", "rois", "facts", "absent"),
    [
        ("male-pelvis", [], {"sex": "female"}, ("PenileBulb", "Prostate", "SeminalVes")),
        ("male-pelvis", ["Prostata"], {"sex": "female"}, ()),
        ("male-pelvis", [], {"sex": "female", "unreadable": ["Prostata"]}, ()),
        ("pelvis", ["Bladder"], {"stated": ["Bladder"]}, ()),
        ("pelvis", [], {"stated": ["Bowel"]}, ("Bowel", "Bowel_Small", "Bowel_Large")),
        ("pelvis", [], {"stated": ["Bowel_Small", "Bowel_Large"]}, ("Bowel", "Bowel_Small", "Bowel_Large")),
        ("pelvis", ["Bowel_Small"], {"stated": ["Bowel"]}, ("Bowel_Large",)),
    ],
)
def test_what_is_absent(protocol, rois, facts, absent):
    assert absent_structures(drawn(*rois), load_protocol(protocol), **facts) == absent


def test_an_absent_open_ended_organ_is_known_everywhere():
    assert annotated_ranges(load_protocol("pelvis"), {}, (), ["Spc_Bowel"])["Spc_Bowel"] == (-math.inf, math.inf)


@pytest.mark.parametrize(("slices", "expected"), [(10, [4]), (20, [8, 9]), (5, [2]), (15, [6, 7])])
def test_a_skipped_slice_is_found_again_after_resampling(slices, expected):
    case = CaseInfo(skipped={"Rectum": (4,)})
    assert skipped_on(case, GRID, GRID.with_shape((slices, 4, 4))) == {"Rectum": expected}


def test_serial_organs_are_known_by_any_name():
    serial = ["SpinalCord", "Myelon", "Cord_PRV", "Canal_Spinal", "Cauda", "Hirnstamm", "Ösophagus", "Lt Optic Nerve"]
    parallel = [
        "Bowel",
        "Bowel_Small",
        "Spc_Bowel",
        "Femur_L",
        "BoneMarrow",
        "Canal_Anal",
        "Vocal cords",
        "Midollo osseo",
    ]
    assert [name for name in serial + parallel if StructureSpec(name=name).is_serial] == serial


def test_a_protocol_overrules_the_vocabulary():
    spec = StructureSpec(name="Prostate", serial=True, sex="any")
    assert (spec.is_serial, spec.only_in) == (True, None)


def test_the_cavity_goes_before_a_bag():
    chosen = match_structures(drawn("Bag_Bowel", "Bowel space"), load_protocol("pelvis")).chosen
    assert chosen["Spc_Bowel"].name == "Bowel space"


def test_format_1_is_written_back_as_it_was_read():
    protocol = {"name": "p", "structures": [{"name": "Bladder"}]}
    cases = {"case_0001": {"unknown": [], "position": "HFS"}}
    stored = {"format_version": 1, "digest": "0", "protocol": protocol, "codes": [[], ["Bladder"]], "cases": cases}
    written = DatasetInfo.model_validate(stored).to_dataset_json()["nnunet_pelvic"]
    assert written | {"protocol": protocol} == stored
