import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from pydicom import dcmread

from nnunet_pelvic.dicom.index import read_header
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.pages import structure_colors
from nnunet_pelvic.evaluation.report.charts import _box
from nnunet_pelvic.structures.protocol import Protocol

NEAR, FAR = "NearModel_of_the_clinic_2026", "FarModel_of_a_vendor_2024_v11"
IDENTITY = {"name": "Dataset001_blocks", "date": "2026-05-04", "digest": "0123abcd4567ef89", "precision": "int8"}


def pictures(page):
    return [base64.b64decode(data).decode() for data in re.findall(r"base64,([^\"]+)", page)]


@pytest.fixture(scope="module")
def results(study):
    root = study.root
    ratings = """observer,case,structure,rating,comment
        AB,MRN1001,Bladder,2,=MRN1001 again
        AB,MRN9999,Bladder,4,
        AB,MRN1001,Liver,4,"""
    times = "case,structure,correction_min,manual_min\nMRN1001,Bladder,12,40\nMRN1001,Liver,9,9\nMRN9999,Bladder,9,9\n"
    for name in study.patients:
        study.quality(f"near/{name}", None, models=[IDENTITY])
    options = {
        "names": [NEAR, FAR],
        "ratings": [study.text("ratings.csv", ratings)],
        "times": study.text("times.csv", times),
        "criteria": study.text("clinic.toml", 'constraints = ["Bladder Dmean < 10 Gy", "Parotid_L V5Gy >= 99 %"]'),
        "indices": ["V7Gy"],
    }
    evaluate(root / "ref", [root / "near", root / "far"], root / "out", **options)
    return study


@pytest.fixture
def report(results, tab):
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.goto((results.root / "out/report.html").as_uri())
    return tab


def test_the_dose_is_read_in_both_sets_of_contours(results):
    bladder = [row for row in results.rows("out/dvh.csv") if (row["case"], row["structure"]) == ("MRN1001", "Bladder")]
    assert [(row["contours"], row["model"]) for row in bladder] == [
        ("reference", ""),
        ("prediction", NEAR),
        ("prediction", FAR),
    ]
    assert [float(row["dmean_gy"]) for row in bladder] == pytest.approx([8.5, 9.5, 11.5], abs=0.05)
    assert float(bladder[0]["v7gy_pct"]) == pytest.approx(65, abs=1)


def test_what_is_assumed_of_the_dose_stands_in_its_table(clinic):
    export = clinic.dicom("p", clinic.organs())
    (file,) = export.glob("RD*")
    dose = dcmread(file)
    dose.update({"DoseSummationType": "FRACTION", "ManufacturerModelName": "Pinnacle3"})
    dose.save_as(file)
    clinic.score(export, clinic.masks("model", clinic.organs(shift=1)), metrics_only=False)
    assert "fraction group 1" in (clinic.root / "out/dvh.csv").read_text("utf-8")


def test_equal_volumes_in_different_formats_do_not_differ(results):
    volumes = {
        row["volume_cc"]
        for row in results.rows("out/dvh.csv")
        if row["case"] == "MRN1001" and row["structure"] == "Bladder"
    }
    assert volumes == {"7.2"}


def test_a_report_needs_neither_ct_nor_dose_nor_any_organ_found(clinic, cli):
    model = clinic.masks("model", {"Bladder": clinic.block((0, 0, 0), (0, 0, 0))})
    assert cli("evaluate", clinic.masks("ref", clinic.organs()), model, "-o", clinic.root / "out").status == 0
    assert "Bladder missed" in (clinic.root / "out/report.html").read_text("utf-8")
    assert not (clinic.root / "out/dvh.csv").exists()


def test_the_planning_systems_dvhs_are_a_cross_check(data, clinic):
    export = data / "eclipse-breast-dvh"
    protocol = Protocol.model_validate({"name": "heart", "structures": [{"name": "Heart"}]})
    files = {read_header(file).kind: file for file in export.glob("*.dcm")}
    evaluate(files["RTSTRUCT"], files["RTSTRUCT"], clinic.root, protocol=protocol, tps_dvh=files["RTDOSE"])
    heart = clinic.rows("dvh.csv")[0]
    assert float(heart["dmean_gy"]) == pytest.approx(float(heart["tps_dmean_gy"]), abs=0.05)


def test_indices_and_models_are_tested_in_pairs(results):
    tests = {
        (r["first"], r["second"], r["quantity"]): r
        for r in results.rows("out/tests.csv")
        if r["structure"] == "Bladder"
    }
    dose, models = tests["reference", NEAR, "dmean_gy"], tests[NEAR, FAR, "dsc"]
    assert (float(dose["difference_mean"]), float(dose["p"])) == pytest.approx((1, 2 / 2**3), abs=0.01)
    assert float(dose["p_holm"]) > float(dose["p"])
    assert float(models["difference_mean"]) == pytest.approx(1.4 / 3 - 0.9)
    assert tests["reference", FAR, "dmean_gy"]["left_out"] == "1"


def test_the_report_names_no_patient_even_in_its_pictures(results):
    page = (results.root / "out/report.html").read_text("utf-8")
    text = "".join("".join(ElementTree.fromstring(picture).itertext()) for picture in pictures(page))
    assert results.markup in text and "Case 3" in page
    assert "MRN" not in page + text


def test_the_table_of_cases_names_the_worst_first(results):
    worst = results.rows("out/cases.csv")[0]
    assert list(worst.values())[:4] == ["MRN1003", "Case 3", FAR, "0"]


def test_users_text_stays_text_in_the_tables(results):
    assert f"'{results.markup}" in {row["structure"] for row in results.rows()}
    assert results.rows("out/observers.csv")[0]["comment"] == "'=MRN1001 again"


def test_the_first_screen_answers(report, results):
    assert "✓ Bladder" in report.inner_text("#passing p >> nth=0") and "✕ Bladder" in report.inner_text(
        "#passing p >> nth=1"
    )
    assert report.inner_text("#worst p >> nth=1").startswith(f"{FAR}: Case 3 0.00")
    assert report.inner_text("#better p >> nth=0").startswith(f"{NEAR} is ahead, but not significantly, for")
    assert report.evaluate("document.querySelector('#changed').getBoundingClientRect().bottom") < 720
    assert report.locator("#verdict tbody th").first.inner_text() == results.markup
    assert report.locator("#verdict .badge").all_inner_texts()[2:4] == ["✓ Meets", "✕ Missed"]
    assert "0.96 ± 0.01" in report.inner_text("#published")
    assert report.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_the_report_says_which_model_drew_the_contours(report):
    assert f"{NEAR}: Dataset001_blocks, trained 2026-05-04, weights 0123abcd4567ef89, int8" in report.inner_text(
        "#identity"
    )


def test_every_patient_whose_constraint_changes_is_listed(report, results):
    # The bladder's mean dose is 8.5 Gy, and 1 Gy more for each column that it is shifted.
    listed = report.inner_text("#changed p >> nth=0")
    assert listed == f"{FAR}: Bladder Dmean < 10 Gy changes its verdict in 3 of 3: Case 1, Case 2, Case 3"
    rows = [row for row in results.rows("out/constraints.csv") if row["structure"] == "Bladder"]
    assert [row["prediction_verdict"] for row in rows] == ["met"] * 3 + ["violated"] * 2 + ["no contour"]


def test_the_table_by_patient_links_to_each_patients_figures(report):
    assert report.locator("#patients tbody a").all_inner_texts()[0] == "Case 3"
    assert NEAR not in report.inner_text("#case-2")
    report.click("#patients a:text('Case 2')")
    assert re.search(r"Bladder\s+0.90", report.inner_text("#case-2"))


def test_ratings_and_times_of_other_patients_and_structures_stay_out(report, results):
    assert report.inner_text(".ratings .total").split()[:2] == ["All", "1"]
    assert re.search(r"contours\s+1\s+12.0\s+40.0\s+70%", report.inner_text("#time"))
    assert sum(row["kind"] == "not in the evaluation" for row in results.rows("out/notes.csv")) == 4


def test_long_model_names_fit_on_a4(report):
    report.emulate_media(media="print")
    report.set_viewport_size({"width": 688, "height": 1000})  # between the margins
    assert report.evaluate("document.documentElement.scrollWidth") <= 688


@pytest.fixture(scope="module")
def twelve(shared_clinic):
    """Six men and six women. Model b is better than a at the bladder and worse at the parotid; a fails in women."""
    clinic = shared_clinic
    for number in range(12):
        clinic.masks(f"12/ref/p{number}", clinic.organs(), scan=True)
        (clinic.root / f"12/ref/p{number}/dose.nii.gz").unlink()
        for model, shifts in (("a", (2 + 2 * (number % 2), 1)), ("b", (1, 3))):
            masks = {name: clinic.organs(0, shift)[name] for name, shift in zip(clinic.organs(), shifts, strict=True)}
            clinic.masks(f"12/{model}/p{number}", masks)
    cohort = clinic.text("12/cohort.csv", "case,sex\n" + "".join(f"p{n},{'MF'[n % 2]}\n" for n in range(12)))
    root = clinic.root / "12"
    evaluate(root / "ref", [root / "a", root / "b"], root / "out", protocol=clinic.protocol, cohort=cohort)
    return root / "out"


def test_gains_and_losses_are_told_apart(twelve, tab):
    tab.goto((twelve / "report.html").as_uri())
    assert tab.locator("#better p").all_inner_texts() == [
        "Model A is better for Parotid_L.",
        "Model B is better for Bladder.",
    ]
    gain, loss = (tab.locator(f"#models .{change}").first for change in ("gain", "loss"))
    assert len({cell.evaluate("cell => getComputedStyle(cell).color") for cell in (gain, loss)}) == 2


def test_results_are_split_where_there_are_enough_cases(twelve, shared_clinic, tab):
    rows = shared_clinic.rows(twelve / "subgroups.csv")
    bladder = {row["level"]: row["dsc"] for row in rows if (row["structure"], row["model"]) == ("Bladder", "a")}
    assert bladder == {"female": "0.6", "male": "0.8"}
    tab.goto((twelve / "report.html").as_uri())
    assert tab.inner_text("#subgroups tbody tr").split()[-4:] == ["*", "0.60", "*", "0.80"]
    assert "not split by position, metal, size" in tab.inner_text("#method")


def test_a_report_of_training_patients_has_nothing_to_sign(clinic, tab):
    """Its protocol has a union, too, which must not hide its parts or their colours."""
    union = {"name": "Both", "color": "#00ff01", "union_of": ["Bladder", "Parotid_L"]}
    protocol = Protocol.model_validate({"name": "p", "structures": [*clinic.protocol.structures, union]})
    clinic.masks("model", clinic.organs(shift=1))
    clinic.quality("model", protocol, scan="seen", trained_on=["seen"])
    clinic.score(clinic.masks("ref", clinic.organs()), clinic.root / "model", metrics_only=False)
    tab.goto((clinic.root / "out/report.html").as_uri())
    assert tab.inner_text("h2") == "No verdict" and "a model was trained on the patient" in tab.inner_text(".banner")
    assert tab.locator(".signatures, .badge, .chip").count() == 0
    (views,) = pictures(tab.inner_html("#cases"))
    assert [color in views for color in ("#ff8000", "#123456", "#00ff01")] == [True, True, False]


def test_no_colour_is_used_twice():
    assert len(set(structure_colors([f"ROI {number}" for number in range(120)]).values())) == 120


@pytest.mark.parametrize(
    ("values", "medians"), [([1, 2, 9, np.inf, np.inf], [9]), ([1, 2, np.inf, np.inf, np.inf], [])]
)
def test_a_box_has_no_median_where_most_cases_were_missed(values, medians):
    panel = Figure().subplots()
    _box(panel, np.array(values), 0, 1, "#000000", edge=12)
    assert [line.get_xdata()[0] for line in panel.lines if line.get_gid() == "median"] == medians
