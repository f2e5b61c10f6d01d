import csv

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.tables import read_table, write_table


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        rows = read_table(tmp_path / "t.csv", ["case", "minutes"], aliases={"minutes": ["time (min)"]})
        return [(row["case"], row.number("minutes")) for row in rows]

    return run


@pytest.mark.parametrize(
    "text",
    [
        "case,minutes\n007,2.5\n008,12\n",
        "\ufeffcase;minutes\r\n007;2,5\r\n008;12\r\n",
        "Times, week 3\n\nCase\tTime (min)\n007\t2,5\n\t\n008\t12",
        'sep=,\n"minutes","case",other\n"2,5","007",x\ncase,minutes\n'.replace("case,minutes", "minutes,case,other")
        + " 12 , 008 ,\n",
        "case,minutes\n,(min)\n007,2.5\n008,12\nTotal,14.5\n",
        ";case;minutes;;\r;007;2.5;;\r;;;;\r;008;12;;\r",
    ],
)
def test_saved_forms_read_alike(read, text):
    assert read(text) == [("007", 2.5), ("008", 12)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("case;minutes\na;1,234\nb;2,5", 1.234),
        ("case;minutes\na;1.234\nb;2,5", 1234),
        ("case;minutes\na;1.234,5", 1234.5),
        ("case,minutes\na,1.234", 1.234),
        ("case;minutes\na;0,234", 0.234),
        ("case;minutes\na;N/A", None),
    ],
)
def test_the_column_settles_the_decimal_mark(read, text, expected):
    assert read(text)[0][1] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case;minutes\n\na;1,234", r"line 3, column minutes: '1,234' is ambiguous"),
        ("case;minutes\na;1.234", "ambiguous"),
        ("case,minutes\na,2,5", "line 2 has 3 cells"),
        ("case,minutes,comment\na,2,5,", "line 2 has 4 cells"),
        ("case,minutes\na,1e999", "not a number"),
        ("case,minutes\na,3 min", "'3 min' is not a number"),
        ('case,minutes\n"a,1\nb,2\n', "line 2 cannot be read: a quotation mark"),
        ("case,hours\na,1", "no column for minutes"),
        ("case,minutes,Time (min)\na,1,2", "more than one column"),
    ],
)
def test_doubtful_tables_are_refused_by_line_and_value(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_other_encodings_are_refused_with_the_remedy(read):
    with pytest.raises(InputError, match="CSV UTF-8"):
        read("case,minutes\nMüller,1", "cp1252")


def test_numbers_stay_numbers_and_text_stays_text(tmp_path):
    write_table(tmp_path / "t.csv", [{"a": "=1+1", "b": -1.5, "c": np.int64(-2), "d": np.nan, "e": "x;@y", "f": "-3"}])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "'=1+1,-1.5,-2,,x;'@y,'-3"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("=+-@'\";,\t\n aü1", max_size=8))
def test_any_text_comes_back_and_never_starts_a_formula(tmp_path, text):
    path = tmp_path / "t.csv"
    write_table(path, [{"case": "a", "comment": text}], overwrite=True)
    assert read_table(path, ["case", "comment"])[0]["comment"] == text.strip()
    for delimiter in ",;\t":
        with path.open(encoding="utf-8", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
