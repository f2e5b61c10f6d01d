import base64
import csv
import re
import shutil
from xml.etree import ElementTree

import pytest

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.index import read_header
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.review import review
from nnunet_pelvic.evaluation.review.ratings import REFERENCE, read_ratings
from nnunet_pelvic.structures.protocol import Protocol

MARKUP = "=</script><b>$x$"


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def study(shared_clinic):
    """DICOM references, a model that is one column off, and one that is three off and has lost a patient."""
    clinic, root = shared_clinic, shared_clinic.root
    for number, name in enumerate(clinic.patients):
        odd = {MARKUP: clinic.block((12, 4, 30))}
        export = clinic.dicom(f"ref/{name}", clinic.organs(number) | odd | {f"PTV_{name}": clinic.block((1, 1, 1))})
        structures = [Structure(*item) for item in (clinic.organs(number, 1) | odd).items()]
        write_structure_set(root / f"near/{name}/RS.dcm", find_cases(export).cases[0].series, structures)
    shutil.rmtree(clinic.cohort("far", 3) / "MRN1003")
    return root


@pytest.fixture(scope="module")
def results(study):
    (study / "ratings.csv").write_text("observer,case,structure,rating,comment\nAB,MRN1001,Bladder,2,=MRN1001 again\n")
    (study / "times.csv").write_text("case,structure,correction_min,manual_min\nMRN1001,Bladder,12,40\n")
    options = {"ratings": [study / "ratings.csv"], "times": study / "times.csv", "indices": ["V7Gy"]}
    evaluate(study / "ref", [study / "near", study / "far"], study / "out", **options)
    return study / "out"


def test_the_dose_is_read_in_both_sets_of_contours(results):
    bladder = [row for row in rows(results / "dvh.csv") if (row["case"], row["structure"]) == ("MRN1001", "Bladder")]
    assert [(row["contours"], row["model"]) for row in bladder] == [
        ("reference", ""),
        ("prediction", "near"),
        ("prediction", "far"),
    ]
    assert [float(row["dmean_gy"]) for row in bladder] == pytest.approx([8.5, 9.5, 11.5], abs=0.05)
    assert float(bladder[0]["v7gy_pct"]) == pytest.approx(65, abs=1)


def test_equal_volumes_in_different_formats_do_not_differ(results):
    volumes = {
        row["volume_cc"]
        for row in rows(results / "dvh.csv")
        if row["case"] == "MRN1001" and row["structure"] == "Bladder"
    }
    assert volumes == {"7.2"}


def test_a_report_needs_neither_ct_nor_dose_nor_any_organ_found(clinic, cli):
    model = clinic.masks("model", {"Bladder": clinic.block((0, 0, 0), (0, 0, 0))})
    assert cli("evaluate", clinic.masks("ref", clinic.organs()), model, "-o", clinic.root / "out").status == 0
    assert "Bladder missed" in (clinic.root / "out/report.html").read_text("utf-8")
    assert not (clinic.root / "out/dvh.csv").exists()


def test_the_planning_systems_dvhs_are_a_cross_check(data, tmp_path):
    export = data / "eclipse-breast-dvh"
    protocol = Protocol.model_validate({"name": "heart", "structures": [{"name": "Heart"}]})
    files = {read_header(file).kind: file for file in export.glob("*.dcm")}
    evaluate(files["RTSTRUCT"], files["RTSTRUCT"], tmp_path, protocol=protocol, tps_dvh=files["RTDOSE"])
    heart = rows(tmp_path / "dvh.csv")[0]
    assert float(heart["dmean_gy"]) == pytest.approx(float(heart["tps_dmean_gy"]), abs=0.05)


def test_indices_and_models_are_tested_in_pairs(results):
    tests = {
        (r["first"], r["second"], r["quantity"]): r for r in rows(results / "tests.csv") if r["structure"] == "Bladder"
    }
    dose, models = tests["reference", "near", "dmean_gy"], tests["near", "far", "dsc"]
    assert (float(dose["difference_mean"]), float(dose["p"])) == pytest.approx((1, 2 / 2**3), abs=0.01)
    assert float(dose["p_holm"]) > float(dose["p"])
    assert float(models["difference_mean"]) == pytest.approx(1.4 / 3 - 0.9)
    assert tests["reference", "far", "dmean_gy"]["left_out"] == "1"


def test_the_report_names_no_patient_even_in_its_pictures(results):
    page = (results / "report.html").read_text("utf-8")
    pictures = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r"base64,([^\"]+)", page)]
    text = "".join("".join(picture.itertext()) for picture in pictures)
    assert MARKUP in text and "Case 3" in page
    assert "MRN100" not in page + text
    assert {(row["case"], row["case_label"]) for row in rows(results / "metrics.csv")} >= {("MRN1003", "Case 3")}


def test_users_text_stays_text_in_the_tables(results):
    assert f"'{MARKUP}" in {row["structure"] for row in rows(results / "metrics.csv")}
    assert rows(results / "observers.csv")[0]["comment"] == "'=MRN1001 again"


def test_the_report_in_a_browser(results, tab):
    tab.goto((results / "report.html").as_uri())
    assert tab.locator("h2").first.inner_text() == "Verdict"
    assert tab.locator("#verdict tbody th").first.inner_text() == MARKUP
    assert tab.locator("#verdict .badge").all_inner_texts()[2:4] == ["✓ Meets", "✕ Missed"]
    assert "70%" in tab.inner_text("#time") and "0.96 ± 0.01" in tab.inner_text("#published")
    assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 8
    tab.emulate_media(media="print")
    tab.set_viewport_size({"width": 688, "height": 1000})  # A4 between the margins
    assert tab.evaluate("document.documentElement.scrollWidth") <= 688


def saved(tab, folder):
    with tab.expect_download() as download:
        tab.click("#save")
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_blind_ratings_survive_a_reload_and_find_their_model(study, tab, tmp_path):
    written = review(study / "ref", [study / "near"], tmp_path / "page.html", blind=True, stage=2)
    assert not re.search(r"MRN100|near", re.sub(r'"slices":\[.*?\]', "", written.page.read_text("utf-8")))
    tab.goto(written.page.as_uri())
    tab.fill("#observer", "AB")
    assert tab.locator(".name span").all_inner_texts() == [MARKUP, "Bladder", "LeftParotid"]
    tab.locator("[data-rating='3']").first.click()
    tab.locator(".comment").first.fill('=1+1; "quoted", ok')
    tab.click("#next")
    tab.keyboard.press("1")
    tab.reload()
    assert tab.inner_text("#progress") == "2 of 18 rated"

    first, second = read_ratings([saved(tab, tmp_path)])
    assert (first.case, first.structure, first.stage, first.rating) == ("MRN1001", MARKUP, 2, 3)
    assert first.comment == '=1+1; "quoted", ok'
    assert [first.model, second.model] == [row["model"] for row in rows(written.key)[:2]]
    assert {first.model, second.model} == {"near", REFERENCE}
    tab.fill("#observer", "CD")
    assert tab.inner_text("#progress") == "0 of 18 rated"


def test_the_viewer_scrolls_windows_and_draws_the_contour_on_its_organ(clinic, cli, tab):
    patient = clinic.masks("patient", clinic.organs(), scan=True)
    assert cli("review", patient, "-o", clinic.root / "review").status == 0
    tab.goto((clinic.root / "review/review.html").as_uri())
    # The colour at a place given in voxels, once the slice has been drawn.
    colour = """([column, row, test]) => {
        const {width, height} = canvas, scale = Math.min(width / 48, height / 40);
        const at = [width / 2 + (column - 24) * scale, height / 2 + (row - 20) * scale];
        const [r, g, b] = canvas.getContext("2d").getImageData(...at, 1, 1).data;
        return test === "coloured" ? r > b + 80 : Math.abs(r - test) < 3 && r === b;
    }"""

    def shows(*what):
        assert any(tab.evaluate(colour, list(what)) or tab.wait_for_timeout(50) for _ in range(200)), what

    shows(9, 9, 255 * ((100 - 40) / 400 + 0.5))
    shows(4, 9, "coloured")
    shows(9, 14, "coloured")
    tab.fill("#level", "100")
    shows(9, 9, 127)
    tab.locator("#slice").press("PageUp")
    shows(9, 9, 0)
    assert tab.inner_text("#position") == "Slice 11 of 18"


def test_a_page_past_the_limit_is_refused(study, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.evaluation.review.page.MAX_PAGE_MB", 0)
    with pytest.raises(InputError, match="--case"):
        review(study / "ref", [], tmp_path / "page.html")
    assert not list(tmp_path.iterdir())
