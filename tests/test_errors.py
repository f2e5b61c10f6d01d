import pytest

from nnunet_pelvic.errors import InputError


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Pass --overwrite to replace it.", "Pass overwrite=True to replace it."),
        ("Choose with --structure-set.", "Choose with structure_set=."),
        ("Give a protocol (-p), or --alias, to pair them", "Give a protocol (protocol=), or aliases=, to pair them"),
        ("Run `nnunet-pelvic convert E -p pelvis --overwrite`.", None),
        ("/data/my--force/a -p.dcm and my --force/b are damaged", None),
    ],
)
def test_python_callers_read_of_arguments(written, read):
    assert str(InputError(written)) == (read or written)


def test_the_command_line_speaks_of_options(cli, tmp_path):
    assert "--state" in cli("status", "--state", tmp_path).err
