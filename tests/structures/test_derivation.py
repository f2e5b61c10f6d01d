from dataclasses import replace

import numpy as np
import pytest

from benchmarks.analytic import GRIDS, draw_box
from nnunet_pelvic.case import Structure
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.structures.derivation import Sources, apply_template
from nnunet_pelvic.structures.sources import ModelOutput
from nnunet_pelvic.structures.template import Template

GRID = GRIDS["2 x 2 x 3 mm"]  # its slices lie at multiples of 3 mm, from -51 to 54
NOTHING = Contours(())


def block(name, x=(-10, 10), y=(-10, 10), z=(-10.5, 10.5), **more):
    return Structure(name, draw_box(*zip(x, y, z, strict=True), GRID), **more)


RECTUM = block("Rectum", ours=True, color=(1, 2, 3), fma=14544, model="m, 2027-01-01")
PTV = block("PTV", x=(0, 30), z=(-4.5, 4.5), note="Mrs Smith's boost")


def made(*entries, model=(RECTUM,), patient=(), **more):
    given = Sources(GRID, [ModelOutput(model)], patient, **more)
    pieces = apply_template(Template.model_validate({"structures": entries}), given)
    return {entry.name: piece for entry, piece in pieces.items()}


def one(patient=(), model=(RECTUM,), unreadable=(), **keys):
    return made({"name": "New", "from": "Rectum"} | keys, model=model, patient=patient, unreadable=unreadable)["New"]


def extent(piece):
    points = np.concatenate(piece.structure.shape.polygons)
    return pytest.approx(np.column_stack([points.min(axis=0), points.max(axis=0)]).ravel().tolist(), abs=0.15)


def codes(piece):
    return [code for code, _ in piece.flags]


def test_a_renamed_structure_keeps_its_points_and_its_origin():
    structure = one(kind="avoidance").delivered
    assert structure.shape is RECTUM.shape
    assert [structure.original_name, structure.model, structure.ours] == ["Rectum", RECTUM.model, True]
    assert [structure.kind, structure.color, structure.fma] == ["AVOIDANCE", (1, 2, 3), 14544]


def test_only_delivered_entries_come_and_in_order():
    helper = {"name": "Helper", "from": "Rectum", "margin_mm": 2, "deliver": False}
    entries = {"name": "GTV", "from": []}, helper, {"name": "B", "from": "Helper"}, {"name": "Larynx", "optional": True}
    assert list(made(*entries)) == ["GTV", "B"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"from": ["Rectum", "PTV"]}, [-10, 30, -10, 10, -9, 9]),
        ({"within": ["PTV"]}, [0, 10, -10, 10, -3, 3]),
        ({"from": "PTV", "minus": ["Rectum"]}, [10, 30, -10, 10, -3, 3]),
        ({"half": "left"}, [0, 10, -10, 10, -9, 9]),
        ({"from": "PTV", "half": "Right"}, [0, 15, -10, 10, -3, 3]),
        ({"from": ["Rectum", "PTV"], "half": "left", "midline": "Rectum"}, [0, 30, -10, 10, -9, 9]),
        ({"cut_above": {"of": "PTV", "mm": 3}, "cut_below": "PTV"}, [-10, 10, -10, 10, -3, 6]),
        ({"cut_above": {"of": "Rectum", "mm": 7, "end": "bottom"}}, [-10, 10, -10, 10, -9, -3]),
        ({"margin_mm": {"left": 5, "anterior": 2, "superior": 4}}, [-10, 15, -12, 10, -9, 12]),
        ({"margin_mm": 4, "within": ["PTV"]}, [0, 14, -10, 10, -3, 3]),
    ],
)
def test_each_step_gives_its_box(keys, expected):
    piece = one([PTV], **keys)
    assert expected == extent(piece)
    assert not piece.flags


def test_the_wall_is_taken_before_the_subtraction():
    areas = 3 * (20 * 10 - 16 * 8) + 2 * (400 - 256) + 2 * 400  # halved by the PTV; whole; the two lids
    assert one([PTV], wall_mm=2, minus=["PTV"]).solid.volume_cc == pytest.approx(areas * 3 / 1000, rel=0.02)


def test_an_envelope_fills_the_room_between_loops_on_each_slice():
    loops = block("A", x=(-30, -20)), block("B", x=(20, 30), z=(-1.5, 1.5))
    bag = one(model=loops, envelope=True, **{"from": ["A", "B"]})
    assert bag.solid.volume_cc == pytest.approx((6 * 200 + 1200) * 3 / 1000)


def test_a_close_envelope_sags_between_loops_as_its_disc_does():
    loops = block("A", x=(-30, -10)), block("B", x=(10, 30))
    segment = 20**2 / 2 * (np.pi / 3 - np.sin(np.pi / 3))  # of a circle of radius 20, on a chord of 20
    bag = one(model=loops, envelope_mm=20, **{"from": ["A", "B"]})
    assert bag.solid.volume_cc == pytest.approx((1200 - 2 * segment) * 21 / 1000, rel=0.002)


@pytest.mark.parametrize(
    ("patient", "unreadable", "cause"),
    [
        ((), (), "PTV is missing"),
        ((Structure("PTV", NOTHING),), (), "PTV is not drawn yet"),
        ((), ("ptv",), "PTV cannot be read"),
        ((PTV, replace(PTV)), (), "PTV fits several ROIs"),
        ((Structure("PTV", Contours((np.array([(0, 0, 0), (0, 9, 9), (0, 0, 9.0)]),))),), (), "PTV does not lie on"),
    ],
)
@pytest.mark.parametrize("keys", [{"minus": ["PTV"]}, {"from": ["Rectum", "PTV"]}])
def test_nothing_is_derived_from_what_is_unknown(patient, unreadable, cause, keys):
    piece = one(patient, unreadable=unreadable, **keys)
    assert piece.delivered.shape.empty
    assert codes(piece) == ["source_missing"]
    assert piece.delivered.note.startswith(f"Check: New is left empty: {cause}")


def test_what_depends_on_an_entry_that_was_left_empty_is_left_empty():
    pieces = made({"name": "PTV", "from": "CTV", "margin_mm": 5}, {"name": "Less", "from": "Rectum", "minus": "PTV"})
    assert pieces["Less"].flags == [("source_missing", "Less is left empty: PTV is not derived.")]


def test_an_organ_that_the_model_did_not_find_counts_as_nothing_and_is_named():
    piece = one(model=(RECTUM, Structure("Bladder", NOTHING, ours=True)), minus=["Bladder"])
    assert piece.solid.volume_cc == pytest.approx(8.4)
    assert piece.flags == [("source_flagged", "New has a flagged source. Bladder is empty.")]


def test_cuts_and_flags_are_handed_down_through_every_entry():
    flagged = replace(RECTUM, note="Check: Rectum has 8 cc.\nCut above z = 9 mm, as trained.")
    entries = {"name": "A", "from": "Rectum", "margin_mm": 1}, {"name": "B", "from": "A", "half": "left"}
    last = made(*entries, model=(flagged,))["B"]
    assert last.delivered.note == "Check: Rectum has 8 cc.\nRectum: Cut above z = 9 mm, as trained."
    assert codes(last) == ["source_flagged"]
    assert last.delivered.model == RECTUM.model


def test_the_clinics_own_remarks_are_not_handed_on():
    assert "Smith" not in one([PTV], minus=["PTV"]).delivered.note


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (block("Rectum", z=(30, 52)), "has only 3 of its 8 mm of margin at the top of the scan"),
        (block("Rectum", x=(50, 65)), "reaches past the edge of the image"),
    ],
)
def test_a_margin_that_the_scan_cuts_short_is_flagged(source, words):
    piece = one(model=(source,), margin_mm=8)
    assert words in piece.delivered.note
    assert codes(piece) == ["cut_off"]
    assert np.concatenate(piece.structure.shape.polygons)[:, 0].max() <= 69


def test_a_source_that_the_scan_cuts_does_not_shrink_from_there():
    piece = one(model=(block("Rectum", z=(31.5, 99)),), margin_mm=-4)
    assert extent(piece) == [-6, 6, -6, 6, 36, 54]
    assert piece.notes == ["Its source reaches the top of the scan, and is taken to go on there."]


def test_a_result_that_vanishes_is_flagged():
    assert codes(one(margin_mm=-11)) == ["empty"]


def test_a_target_that_skips_slices_is_flagged():
    sparse = replace(PTV, shape=Contours(PTV.shape.polygons[::2]))
    assert "PTV skips 1 of its slices" in one([sparse], minus=["PTV"]).flags[0][1]


def test_a_pattern_takes_every_drawn_target_and_no_ring():
    rois = block("PTV_High", x=(5, 30)), block("ptv low", x=(-30, -5)), block("PTV_Ring"), Structure("PTV3", NOTHING)
    piece = one(rois, minus=["PTV*"])
    assert extent(piece) == [-5, 5, -10, 10, -9, 9]
    assert piece.structure.recipe == "Rectum; minus PTV_High + ptv low; 4.20 cc"


def test_the_model_comes_before_the_patient_unless_the_patient_is_named():
    own = [block("Retto", x=(0, 5))]
    assert one(own, margin_mm=1).notes == ["Rectum: The model's is used, not the one in the patient's set."]
    copy = one(own, **{"from": "patient:Rectum"}).delivered
    assert [copy.shape, copy.ours, copy.clinical] == [own[0].shape, False, True]


def test_a_name_with_another_sign_or_number_is_another_roi():
    assert one([block("PTV-3"), block("PTV_3.0")], minus=["PTV_3", "PTV_30"]).unknown.count("is missing") == 2


def test_the_outline_is_computed_only_when_nobody_has_drawn_one():
    entry = {"name": "New", "from": "Rectum", "within": "External"}
    computed = made(entry, body=lambda: block("", x=(-1, 41), y=(-41, 41)).shape.on(GRID))["New"]
    drawn = made(entry, patient=[block("Contorno", x=(4, 40), kind="EXTERNAL")], body=pytest.fail)["New"]
    assert extent(computed) == [-1, 10, -10, 10, -9, 9]
    assert extent(drawn) == [4, 10, -10, 10, -9, 9]


@pytest.mark.parametrize(("keys", "flags"), [({"name": "PTV"}, 0), ({"name": "X", "from": []}, 0), ({"name": "X"}, 1)])
def test_an_empty_roi_is_the_clinics_and_is_flagged_unless_it_is_meant(keys, flags):
    (piece,) = made(keys).values()
    assert [piece.delivered.shape.empty, piece.delivered.clinical, len(piece.flags)] == [True, True, flags]
