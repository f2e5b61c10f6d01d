"""Simulated clinics, in which added path varies by half its mean from patient to patient, as a parotid's does."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from nnunet_pelvic.evaluation.monitoring.output import write_monitoring
from nnunet_pelvic.evaluation.monitoring.records import Contour, Edit, Record
from nnunet_pelvic.evaluation.monitoring.result import Monitoring

NAMES = ("Bladder", "Rectum", "Femur_Head_L")


def clinic(seed, change=lambda number, patient: None, patients=200, names=NAMES):
    """`change` may alter each patient's ``paths``, ``confidence``, ``deleted``, ``model`` and ``traits``."""
    random, records = np.random.default_rng(seed), []
    for number in range(1, patients + 1):
        patient = {
            "paths": dict(zip(names, random.gamma(4, 100, len(names)), strict=True)),
            "confidence": random.normal(0.9, 0.02),
            "deleted": (),
            "model": "first",
            "traits": {"slice_mm": 3.0, "noise_hu": round(random.normal(12, 2), 1)},
        }
        change(number, patient)
        edits = {n: Edit(outcome="kept", apl_mm=p, surface_dsc=1 - p / 5e3) for n, p in patient["paths"].items()}
        records.append(
            Record(
                case=f"Smith{number}",
                time=datetime(2026, 1, 1) + timedelta(days=number),
                contours=dict.fromkeys(names, Contour(model=patient["model"], confidence=patient["confidence"])),
                traits=patient["traits"],
                review="approved",
                edits=edits | dict.fromkeys(patient["deleted"], Edit(outcome="deleted")),
            )
        )
    return Monitoring(reversed(records))


def rectum_times(factor, first=101, last=200):
    def change(number, patient):
        patient["paths"]["Rectum"] *= factor if first <= number <= last else 1

    return change


def drifts(found, subject, measure):
    return [d for d in found.drifts if d.chart.subject == subject and d.chart.measure.name == measure]


def signals(found, subject):
    return [d.chart.points[i].number for d in found.drifts if d.chart.subject == subject for i in d.run.signals]


def test_a_doubling_of_edits_is_found_within_15_patients():
    delays = []
    for seed in range(40):
        numbers = signals(clinic(seed, rectum_times(2), names=["Rectum"]), "Rectum")
        delays.append(min(number for number in numbers if number > 100) - 100)
    assert np.mean(np.array(delays) <= 15) >= 0.95


def test_200_unchanged_patients_give_at_most_one_false_alarm_for_each_structure():
    counts = [len(signals(found, name)) for found in map(clinic, range(20)) for name in NAMES]
    assert np.mean(np.array(counts) <= 1) >= 0.95
    assert np.mean(counts) < 0.5


def test_a_drift_says_when_it_began_and_how_large_it_is():
    (drift,) = drifts(clinic(1, rectum_times(2)), "Rectum", "apl_mm")
    assert drift.began.number == pytest.approx(101, abs=5)
    assert drift.after / drift.before == pytest.approx(2, rel=0.25)
    assert drift.is_current


def test_a_drift_that_has_ended_is_no_longer_current():
    found = clinic(1, rectum_times(3, 101, 125))
    (rise,) = [drift for drift in drifts(found, "Rectum", "apl_mm") if drift.run.rose]
    assert rise not in found.current_drifts


def test_one_wild_patient_is_no_drift_but_the_first_to_train_on():
    found = clinic(1, rectum_times(100, 150, 150))
    assert not [number for number in signals(found, "Rectum") if 150 <= number < 155]
    assert found.most_edited[0][1].case == "Smith150"


def test_clinicians_who_stop_editing_are_noticed():
    (drift,) = drifts(clinic(1, rectum_times(0)), "Rectum", "apl_mm")
    assert not drift.run.rose and 100 < drift.found.number <= 115


def test_contours_that_are_never_edited_raise_no_alarm():
    assert not drifts(clinic(1, rectum_times(0, 1)), "Rectum", "apl_mm")


@pytest.mark.parametrize(
    ("subject", "measure", "change"),
    [
        ("Bladder", "confidence", lambda patient: {"confidence": patient["confidence"] - 0.05}),
        ("Bladder", "deleted", lambda patient: {"deleted": ["Bladder"]}),
        ("Scans", "slice_mm", lambda patient: {"traits": {"slice_mm": 2.0}}),
        ("Scans", "noise_hu", lambda patient: {"traits": {"noise_hu": patient["traits"]["noise_hu"] * 1.5}}),
    ],
)
def test_confidence_deletions_and_scans_are_watched_too(subject, measure, change):
    found = clinic(1, lambda number, patient: patient.update(change(patient) if number > 100 else {}))
    assert 100 < drifts(found, subject, measure)[0].found.number <= 115


def test_it_says_so_when_sets_have_stopped_coming_back():
    records = clinic(1, patients=50).records
    lost = [record.model_copy(update={"review": "not returned", "edits": {}}) for record in records[30:]]
    assert "Nothing is known of the edits of the latest 20." in str(Monitoring(records[:30] + lost))


def new_model(number, patient):
    if number > 100:
        patient["model"] = "second"
        patient["paths"]["Rectum"] *= 2
        patient["confidence"] -= 0.2


def test_a_new_model_has_its_own_charts_and_its_edits_are_held_against_the_old_ones():
    found = clinic(1, new_model)
    assert [(s.model, s.count("apl_mm")) for s in found.subjects if s.name == "Rectum"] == [
        ("first", 100),
        ("second", 100),
    ]
    drift = drifts(found, "Rectum", "apl_mm")[0]
    assert drift.chart.model == "second" and drift.found.number <= 115
    assert not drifts(found, "Rectum", "confidence")


def test_a_new_model_is_not_blamed_for_a_change_before_its_time():
    def change(number, patient):
        patient["traits"]["slice_mm"] = 3 if number <= 90 else 2
        patient["model"] = "first" if number <= 120 else "second"

    assert [drift.chart.model for drift in drifts(clinic(1, change), "Scans", "slice_mm")] == ["first"]


def test_two_models_in_use_side_by_side_are_not_held_against_each_other():
    found = clinic(1, lambda number, patient: new_model(200 * (number % 2), patient))
    assert not any(chart.inherited for subject in found.subjects for chart in subject.charts.values())


def test_the_page_says_what_has_drifted_and_leads_to_its_chart(tab, tmp_path):
    odd = "<b>$x^2$ & 膀胱"
    write_monitoring(tmp_path, clinic(1, rectum_times(2), 130, ["Rectum", odd]), 2.0, str)
    tab.goto((tmp_path / "monitor.html").as_uri())
    assert "Rectum: added path length rose" in tab.inner_text("#current")
    assert odd in tab.inner_text("#structures")
    assert "Smith" not in tab.content() and "Smith" in (tmp_path / "train_next.csv").read_text("utf-8")
    tab.click("#current >> text=Rectum")
    assert tab.inner_text(".chart:target h3").split() == ["Rectum", "drifted"]
    assert tab.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth > 0)") == [True] * 4
