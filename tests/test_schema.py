import re

import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.schema import Table, read_toml, validated


class Part(Table):
    name: str
    size: tuple[int, int] = (1, 1)


class Whole(Table):
    parts: tuple[Part, ...] = ()
    spare: Part | None = None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[parts]]\nname = "a"\nsise = 1', "sise of part 1 (a) is no known key (did you mean size?)"),
        ('[[parts]]\nname = "a"\nsize = [1]', "size of part 1 (a) has too few values"),
        ("[spare]\nsize = [1, 2]", "spare.name is missing"),
        ("spare = 3", "spare: Input should be a table, not 3"),
        ('parts = "a"', "parts: Input should be a valid list, not 'a'"),
    ],
)
def test_a_fault_is_named_as_the_file_names_it(tmp_path, text, cause):
    (file := tmp_path / "whole.toml").write_text(text)
    with pytest.raises(InputError, match=re.escape(f"whole.toml is not a valid list of parts: {cause}.")):
        validated(Whole, read_toml(file), file, "list of parts")


def test_a_line_that_is_not_toml_is_quoted(tmp_path):
    (file := tmp_path / "whole.toml").write_text("a = 1\nb =\u00a02\n", encoding="utf-8")
    with pytest.raises(InputError, match=re.escape(r"in 'b =\xa02'")):
        read_toml(file)
