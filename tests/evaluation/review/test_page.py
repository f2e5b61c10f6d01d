import json
import os
import re

import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.comparison import find_comparison
from nnunet_pelvic.evaluation.criteria import Criteria
from nnunet_pelvic.evaluation.options import EvaluationOptions
from nnunet_pelvic.evaluation.report.study import run_study
from nnunet_pelvic.evaluation.review import review
from nnunet_pelvic.evaluation.review.key import REFERENCE, read_keys
from nnunet_pelvic.evaluation.review.ratings import read_ratings
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol

# The colour at a place given in mm from the picture's corner, once it has been drawn.
SHOWS = """([id, size, place, test]) => {
    const canvas = document.getElementById(id), {width, height} = canvas;
    const scale = Math.min(width / size[0], height / size[1]);
    const at = [width / 2 + (place[0] - size[0] / 2) * scale, height / 2 + (place[1] - size[1] / 2) * scale];
    const [r, g, b, a] = canvas.getContext("2d").getImageData(...at, 1, 1).data;
    return test === "orange" ? r > b + 80 : a && Math.abs(r - test) < 3 && r === b;
}"""
SIZES_MM = {"canvas": (96, 80), "sagittal": (80, 54), "coronal": (96, 54)}


def shows(tab, plane, place, test):
    arguments = [plane, SIZES_MM[plane], place, test]
    return any(tab.evaluate(SHOWS, arguments) or tab.wait_for_timeout(25) for _ in range(400))


def content(page, name):
    return json.loads(re.search(f'id="{name}">(.*?)</script>', page.read_text("utf-8"))[1])


def saved(tab, folder):
    with tab.expect_download() as download:
        tab.click("#save")
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


@pytest.fixture(scope="module")
def page(shared_clinic):
    clinic = shared_clinic
    patient = clinic.masks("patient", clinic.organs(), scan=True)
    return review(patient, [], clinic.root / "review", protocol=clinic.protocol).page


@pytest.fixture
def rating(page, tab):
    tab.goto(page.as_uri())
    tab.fill("#observer", "AB")
    return tab


def test_blind_ratings_survive_a_reload_and_find_their_model(study, tab, tmp_path):
    written = review(study.root / "ref", [study.root / "near"], tmp_path / "page.html", blind=True, stage=2)
    assert not re.search(r"MRN100|near", re.sub(r'"slices":\[.*?\]', "", written.page.read_text("utf-8")))
    tab.goto(written.page.as_uri())
    tab.fill("#observer", "AB")
    assert tab.locator(".name span").all_inner_texts() == [study.markup, "Bladder", "LeftParotid"]
    tab.locator("[data-rating='3']").first.click()
    tab.locator(".comment").first.fill('=1+1; "quoted", ok')
    tab.click("#next")
    tab.keyboard.press("1")
    tab.reload()
    assert tab.inner_text("#progress") == "2 of 18 rated"

    first, second = read_ratings([saved(tab, tmp_path)])
    assert (first.case, first.structure, first.stage, first.rating) == ("MRN1001", study.markup, 2, 3)
    assert first.comment == '=1+1; "quoted", ok'
    assert [first.model, second.model] == [row.model for row in read_keys([written.key])[:2]]
    assert {first.model, second.model} == {"near", REFERENCE}


def test_three_planes_show_the_contour_on_its_organ_in_the_protocols_colour(rating):
    bladder = 255 * ((100 - 40) / 400 + 0.5)  # from 8 to 28 mm in the plane, and from 30 to 48 mm below the top
    assert shows(rating, "canvas", (18, 18), bladder) and shows(rating, "canvas", (8, 18), "orange")
    for plane in ("sagittal", "coronal"):
        assert shows(rating, plane, (18, 39), bladder)
        assert shows(rating, plane, (18, 30), "orange") and shows(rating, plane, (28, 40), "orange")
    assert rating.locator(".name i").first.evaluate("dot => dot.style.background") == "rgb(255, 128, 0)"
    rating.fill("#level", "100")
    assert shows(rating, "canvas", (18, 18), 127)
    rating.locator("#slice").press("PageUp")
    assert shows(rating, "canvas", (18, 18), 0)


def test_a_trackpads_small_steps_add_up_and_a_notch_is_one_slice(rating):
    rating.hover("#canvas")
    positions = []
    for steps in ([-5] * 9, [-5] * 2, [-120]):
        for step in steps:
            rating.dispatch_event("#canvas", "wheel", {"deltaY": step})
        positions.append(rating.inner_text("#position"))
    assert positions == [f"Slice {number} of 18" for number in (6, 7, 8)]


def test_the_keys_rate_after_any_field_was_used(rating):
    rating.dispatch_event("#canvas", "wheel", {"deltaY": 1})
    rating.keyboard.press("2")
    rating.locator(".comment").nth(1).fill("a comment")
    rating.click("#canvas")
    rating.click("#level")
    rating.keyboard.press("3")
    assert [rating.input_value(field) for field in ("#observer", ".comment >> nth=1")] == ["AB", "a comment"]
    assert rating.locator("[aria-pressed='true']").all_inner_texts() == ["2", "3"]


def test_a_second_observer_neither_sees_nor_changes_the_firsts_ratings(rating, page):
    rating.click("[data-rating='2']")
    second = rating.context.new_page()
    second.goto(page.as_uri())
    second.click("[data-rating='4']")
    assert (second.input_value("#observer"), second.inner_text("#progress")) == ("", "0 of 2 rated")
    second.keyboard.type("ab\n")
    assert second.inner_text("[aria-pressed='true']") == "2"


def test_a_double_click_keeps_the_rating_and_no_row_moves(rating):
    places = "() => [...document.querySelectorAll('.ratings button')].map(b => b.getBoundingClientRect().y)"
    before = rating.evaluate(places)
    rating.dblclick("[data-rating='3'] >> nth=1")
    assert (rating.inner_text("#progress"), rating.evaluate(places)) == ("1 of 2 rated", before)


def test_saving_says_what_is_unrated(rating, tmp_path):
    rating.click("[data-rating='1']")
    saved(rating, tmp_path)
    assert (
        rating.inner_text("#message") == "Saved, but 1 of 2 structures are unrated. The first is Parotid_L of Case 1."
    )


def test_a_structure_that_the_model_always_missed_is_listed(clinic, tab):
    model = clinic.masks("model", {"Bladder": clinic.organs()["Bladder"]})
    tab.goto(review(clinic.masks("ref", clinic.organs(), scan=True), model, clinic.root / "page.html").page.as_uri())
    assert tab.locator(".name").all_text_contents() == ["Bladder", "LeftParotidno contour"]


def test_an_roi_that_matches_nothing_is_named(clinic, caplog):
    model = clinic.masks("model", clinic.organs() | {"Blader_v2": clinic.block((1, 1, 1))})
    review(clinic.masks("ref", clinic.organs(), scan=True), model, clinic.root / "page.html", protocol=clinic.protocol)
    assert "match no structure of the protocol, and are not shown: Blader_v2" in caplog.text


def test_a_blind_page_hides_a_miss_and_the_ratings_count_it(clinic, caplog):
    model = clinic.masks("model", {"Bladder": clinic.organs(shift=1)["Bladder"]})
    written = review(clinic.masks("ref", clinic.organs(), scan=True), model, clinic.root / "page.html", blind=True)
    assert [structure["name"] for structure in content(written.page, "index")[0]["structures"]] == ["Bladder"]
    assert "as a model missed them" in caplog.text
    rows = [f"AB,Case 1,Set {letter},Bladder,1,{content(written.page, 'settings')['id']}" for letter in "AB"]
    ratings = read_ratings([clinic.text("saved.csv", "\n".join(["observer,case,set,structure,rating,review", *rows]))])
    assert [(r.model, r.structure, r.rating) for r in ratings if not r.shown] == [("model", "LeftParotid", 4)]


@pytest.mark.parametrize("protocol", [None, {"name": "p", "structures": [{"name": "Cord", "open_ends": "inferior"}]}])
def test_on_a_blind_page_both_sets_stop_at_one_open_end(clinic, protocol):
    reference = clinic.masks("ref", {"Cord": clinic.block((9, 4, 4))}, scan=True)
    model = clinic.masks("model", {"Cord": clinic.block((1, 4, 4), (14, 10, 10))})
    protocol = protocol and Protocol.model_validate(protocol)
    written = review(reference, model, clinic.root / "page.html", blind=True, protocol=protocol)
    sets = content(written.page, "case-0")["sets"]
    assert [list(map(int, one["outlines"][0])) for one in sets] == [list(range(9, 15))] * 2


def test_one_set_cannot_be_blinded(clinic):
    with pytest.raises(InputError, match="nothing to blind"):
        review(clinic.masks("ref", clinic.organs(), scan=True), [], clinic.root / "page.html", blind=True)


def test_a_key_is_private_and_never_replaced(clinic):
    inputs = clinic.masks("ref", clinic.organs(), scan=True), clinic.masks("model", clinic.organs(shift=1))
    first = review(*inputs, clinic.root / "page.html", blind=True)
    kept = first.key.read_bytes()
    second = review(*inputs, clinic.root / "page.html", blind=True, overwrite=True)
    assert first.key.read_bytes() == kept
    assert read_keys([second.key])[0].review == content(second.page, "settings")["id"]
    assert os.name == "nt" or first.key.stat().st_mode & 0o777 == 0o600


def test_ratings_find_their_model_whatever_it_is_called(study, tmp_path):
    folders = [study.root / "near", study.root / "far"]
    written = review(study.root / "ref", folders, tmp_path / "page.html", names=["x", "y"], cases=["MRN1001"])
    rows = [f"Case 1,{name},Bladder,{n},{read_keys([written.key])[0].review}" for n, name in enumerate("xy", 1)]
    (ratings := tmp_path / "saved.csv").write_text("\n".join(["case,set,structure,rating,review", *rows]))
    options = EvaluationOptions(names=["Far", "Near"], ratings=[ratings], skip_unpredicted=True)
    found = run_study(find_comparison(study.root / "ref/MRN1001", folders[::-1], options), options, Criteria())
    assert {rating.model: rating.rating for rating in found.ratings} == {"Near": 1, "Far": 2}


def test_a_page_past_the_limit_is_refused(study, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.evaluation.review.page.MAX_PAGE_MB", 0)
    with pytest.raises(InputError, match="cases="):
        review(study.root / "ref", [], tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


def test_a_raw_label_file_is_shown_as_it_would_be_delivered(clinic):
    """The target ends on slice 4, so an open end is cut 2 cm further up, after slice 10."""
    reference = clinic.masks("p", {"PTV": clinic.block((2, 20, 20), (3, 5, 5))}, scan=True)
    labels = clinic.labels(
        "model/p.nii.gz", {"a": clinic.block((2, 4, 4)), "b": clinic.block((2, 4, 20), (16, 10, 10))}
    )
    info = DatasetInfo(digest="", protocol=clinic.protocol, codes=((), ("Bladder",), ("Parotid_L",)), cases={})
    clinic.text("model/dataset.json", json.dumps(info.to_dataset_json()))
    (shown,) = content(review(reference, labels, clinic.root / "page.html").page, "case-0")["sets"]
    assert list(map(int, shown["outlines"][1])) == list(range(2, 12))
