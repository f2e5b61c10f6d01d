import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.review.ratings import read_ratings, summarise_ratings

# As the first release's page saved it, and that page's key.
SAVED = "\ufeffobserver,stage,case,set,structure,rating,comment,review,format_version\r\n"
SAVED += '"AB","1","Case 1","","Bladder",{},"r1","1"\r\n'
KEY = "review,label,set,case,model,format_version\nr1,Case 1,,MRN1,predicted,1\n"


@pytest.fixture
def table(clinic):
    return lambda text, name="table.csv": clinic.text(name, text)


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
        ("1,Bladder,1,Set A", "keys="),
        ("1,Bladder,,", "no rating"),
    ],
)
def test_bad_ratings_are_refused(table, rows, cause):
    with pytest.raises(InputError, match=cause):
        read_ratings([table(f"case,structure,rating,set\n{rows}\n")])


def test_the_first_releases_ratings_and_key_still_open(table):
    table(KEY, "review.key.csv")
    (rating,) = read_ratings([table(SAVED.format('"2",""'))])
    assert (rating.case, rating.model, rating.rating) == ("MRN1", "predicted", 2)


def test_a_pages_ratings_without_their_key_are_refused(table):
    with pytest.raises(InputError, match="key says which patient"):
        read_ratings([table(SAVED.format('"2",""'))])


def test_a_typed_file_given_twice_is_one_observer(table):
    first = table("case,structure,rating\n1,Bladder,1\n2,Bladder,3\n")
    copy = table("Case;Structure;Rating\r\n2;Bladder;3\r\n1;Bladder;1\r\n", "copy.csv")
    assert summarise_ratings(read_ratings([first, first, copy])).medians == {"observer 1": 2}


def test_a_comment_needs_no_rating(table):
    ratings = read_ratings([table("case,structure,rating,comment\n1,Bladder,1,\n1,Rectum,,cannot judge\n")])
    assert (ratings[1].comment, summarise_ratings(ratings).n) == ("cannot judge", 1)


def test_a_later_save_adds_its_comment(table):
    table(KEY, "review.key.csv")
    (rating,) = read_ratings([table(SAVED.format('"2",""')), table(SAVED.format('"2","too wide"'), "later.csv")])
    assert rating.comment == "too wide"


def test_a_later_saves_rating_replaces_the_earlier(table):
    text = "observer,case,structure,rating,saved\nAB,1,Bladder,{},2026-05-04T{}:00:00.000Z\n"
    (rating,) = read_ratings([table(text.format(3, 11)), table(text.format(1, 10), "earlier.csv")])
    assert rating.rating == 3
