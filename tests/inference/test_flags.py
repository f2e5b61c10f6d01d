from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.quality_page import draw_quality_page
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.structures.protocol import Protocol
from tests.profiles import Drawing, with_protocol
from tests.toy import toy_case

CASE = toy_case(5)
TRUTH = {structure.name: structure.shape for structure in CASE.structures}


def codes(result, name=None):
    return [flag.code for flag in (result.quality.structures[name] if name else result.quality).flags]


def knowing(model, **facts):
    return replace(model, profile=model.profile.model_copy(update=facts))


def test_an_ordinary_patient_gets_no_flag(model):
    quality = delineate(CASE.ct, Segmenter(knowing(model, positions=("HFS",))), position="HFS").quality
    assert quality.messages == []
    assert quality.structures["Ball_L"].confidence > 0.8
    slices = TRUTH["Ball_L"].box[0]
    assert all(slices.start <= s.number <= slices.stop + 1 for s in quality.structures["Ball_L"].check_first)


def test_a_position_that_training_lacked_is_flagged(model):
    assert codes(delineate(CASE.ct, Drawing(knowing(model, positions=("HFS",)), masks=TRUTH), position="FFP")) == [
        "position"
    ]


@pytest.mark.parametrize(("usual_cc", "expected"), [(0, ["metal"]), (1, [])])
def test_metal_is_flagged_unless_the_cohort_had_as_much(model, usual_cc, expected):
    array = CASE.ct.array.copy()
    array[2:5, 28:32, 14:18] = 3000
    segmenter = Drawing(knowing(model, usual_metal_cc=usual_cc), masks=TRUTH)
    assert codes(delineate(Volume(array, CASE.ct.grid), segmenter)) == expected


def test_an_organ_on_the_wrong_side_is_flagged(model):
    assert codes(delineate(CASE.ct, Drawing(model, masks=TRUTH | {"Ball_L": TRUTH["Ball_R"]})), "Ball_L") == [
        "wrong_side"
    ]


def test_an_organ_cut_by_the_end_of_the_scan_gets_one_flag(model):
    result = delineate(CASE.ct.crop(np.s_[13:, :, :]), Drawing(model, masks=TRUTH), force=True)
    assert codes(result, "Ball_L") == ["cut_off"]
    assert codes(result, "Balls") == []


@pytest.mark.parametrize("padding", [-1000, -1024, -3024])
def test_an_organ_cut_by_a_round_field_of_view_is_flagged(model, padding):
    rows, columns = np.ogrid[:40, :56]
    scanned = np.hypot(rows - 20, columns - 20) < 21
    ct = Volume(np.where(scanned, CASE.ct.array, padding).astype(np.int16), CASE.ct.grid)
    drawn = TRUTH | {"Ball_L": Mask.from_array(TRUTH["Ball_L"].to_array() & scanned, ct.grid)}
    result = delineate(ct, Drawing(model, masks=drawn))
    assert codes(result, "Ball_L") == ["cut_off"]
    assert codes(result, "Ball_R") == []


@pytest.mark.parametrize(
    ("sex", "drawn", "expected"),
    [("female", False, []), ("female", True, ["other_sex"]), ("male", False, ["not_found"]), ("male", True, [])],
)
def test_an_organ_of_one_sex_is_expected_in_that_sex(model, sex, drawn, expected):
    protocol = Protocol.model_validate({"name": "p", "structures": [{"name": "Ball_R"}, {"name": "Prostate"}]})
    profile = model.profile.model_copy(update={"structures": {"Ball_R": model.profile.structures["Ball_R"]}})
    masks = TRUTH | ({"Prostate": TRUTH["Ball_L"]} if drawn else {})
    result = delineate(CASE.ct, Drawing(with_protocol(model, protocol, profile), masks=masks), sex=sex)
    assert codes(result, "Prostate") == expected


@pytest.mark.filterwarnings("error:Glyph")
def test_the_page_draws_no_box_for_a_character(model, tmp_path):
    result = delineate(CASE.ct, Drawing(model, masks=TRUTH))
    quality = result.quality.model_copy(update={"structures": {"膀胱": result.quality.structures["Ball_L"]}})
    result = replace(result, quality=quality, masks={"膀胱": TRUTH["Ball_L"]})
    draw_quality_page(CASE.ct, result, tmp_path / "page.png", SimpleNamespace(name="患者", series=None))
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")


def test_the_page_is_drawn_when_a_template_delivers_no_organ(model, tmp_path):
    result = delineate(CASE.ct, Drawing(model, masks=TRUTH))
    result = replace(result, quality=result.quality.model_copy(update={"structures": {}}), masks={})
    draw_quality_page(CASE.ct, result, tmp_path / "page.png", SimpleNamespace(name="a", series=None))
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("interval", "says_so"), [(None, True), ((0.7, 0.9), False)])
def test_the_page_says_when_a_confidence_is_not_calibrated(model, tmp_path, monkeypatch, interval, says_so):
    written = []
    monkeypatch.setattr(Figure, "text", lambda self, x, y, text, *style, **more: written.append(text))
    result = delineate(CASE.ct, Drawing(model, masks=TRUTH))
    ball = result.quality.structures["Ball_L"].model_copy(update={"interval": interval})
    result = replace(result, quality=result.quality.model_copy(update={"structures": {"Ball_L": ball}}))
    draw_quality_page(CASE.ct, result, tmp_path / "page.png", SimpleNamespace(name="a", series=None))
    assert any("not calibrated" in text for text in written) == says_so
