import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.report.times import read_times, summarise_times


@pytest.fixture
def table(clinic):
    return lambda text: clinic.text("times.csv", text)


def test_the_papers_times_give_its_savings(table):
    text = "case;roi;minutes;prediction_min\n1;Marrow;1;4\n1;Bladder;0,5\n1;Cavity;2,5\n1;Bowel;8\n1;Total;12\n"
    times = summarise_times(read_times(table(text)), manual_minutes=40)
    assert (times.correction.saved_pct, times.prediction_alone.saved_pct) == pytest.approx((70, 90))
    assert times.by_structure == {"Marrow": [1], "Bladder": [0.5], "Cavity": [2.5], "Bowel": [8]}


@pytest.mark.parametrize(
    "rows",
    [
        "a,,5,20\nb,,25,\nc,,30,",
        "a,Bladder,5,20\na,Rectum,25,",
        "a,Bladder,2,\na,Rectum,3,\na,Total time,5,20",
        "a,Bladder,2,\na,Total marrow,3,\na,All structures,,20",
        "Overall,,50,20\na,,5,20",
        "a,,5,20\nMean of all cases,,9,9\nb,,9,",
    ],
)
def test_time_saved_compares_the_same_cases_and_structures(table, rows):
    saving = summarise_times(read_times(table(f"case,structure,correction_min,manual_min\n{rows}\n"))).correction
    assert (saving.cases, saving.saved_pct) == (1, 75)


def test_a_total_loses_the_structures_that_are_left_out(table):
    liver, total = read_times(table("case,structure,correction_min,manual_min\na,Liver,9,10\na,Total,14,30\n"))
    assert summarise_times([total.without([liver])]).correction.saved_pct == 75


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("1,Bladder,-1,", "Give minutes"),
        ("1,Bladder,1:30,", "not a number"),
        ("1,Bladder,,5", "no correction_min"),
        ("1,Bladder,1,\n1,Bladder,2,", "repeats"),
        ("1,Bladder,1,40\n1,Rectum,2,40", "total once"),
    ],
)
def test_bad_times_are_refused(table, rows, cause):
    with pytest.raises(InputError, match=cause):
        read_times(table(f"case,structure,correction_min,manual_min\n{rows}\n"))
