import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.report.times import read_times
from nnunet_pelvic.evaluation.review.ratings import read_ratings, summarise_ratings


@pytest.fixture
def table(tmp_path):
    def write(text):
        (path := tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return path

    return write


def test_shares_medians_and_agreement(table):
    rows = [
        f"{who},{case},Bladder,{r}" for who, given in (("A", "1234"), ("B", "1233")) for case, r in enumerate(given)
    ]
    summary = summarise_ratings(read_ratings([table("\n".join(["observer,case,structure,rating", *rows]))]))
    assert (summary.shares, summary.medians) == ((25, 25, 37.5, 12.5), {"a": 2.5, "b": 2.5})
    assert (summary.agreement_pct, summary.kappa) == pytest.approx((75, 7 / 9))


def test_ratings_as_a_spreadsheet_saves_them(table):
    text = "\ufeffReview of May;;\n\nPatient;Organ;Rating\n007;Bladder;2,0\n007;Rectum;not acceptable\n008;Rectum;\n"
    assert [(r.case, r.structure, r.rating) for r in read_ratings([table(text)])] == [
        ("007", "Bladder", 2),
        ("007", "Rectum", 4),
    ]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("1,Bladder,5,", "line 2.*from 1 to 4"),
        ("1,Bladder,2.5,", "line 2.*from 1 to 4"),
        ("1,Bladder,1,\n1,bladder,2,", "different ratings"),
        ("1,Bladder,1,Set A", "--key"),
        ("1,Bladder,,", "no rating"),
    ],
)
def test_bad_ratings_are_refused(table, rows, cause):
    with pytest.raises(InputError, match=cause):
        read_ratings([table(f"case,structure,rating,set\n{rows}\n")])


def test_the_papers_times_give_its_savings(table):
    text = "case;roi;minutes;prediction_min\n1;Marrow;1;4\n1;Bladder;0,5\n1;Cavity;2,5\n1;Bowel;8\n1;Total;12\n"
    times = read_times(table(text), manual_minutes=40)[""]
    assert (times.saved_pct(), times.saved_pct(correcting=False, predicting=True)) == pytest.approx((70, 90))
    assert times.by_structure == {"Marrow": [1], "Bladder": [0.5], "Cavity": [2.5], "Bowel": [8]}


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
