import ast
import inspect
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import nnunet_pelvic
from nnunet_pelvic.cli import COMMANDS
from nnunet_pelvic.work import track
from tests.toy import toy_case, toy_protocol

LONGEST_REPR = 500


def test_importing_the_package_imports_nothing_else():
    code = "import sys; before = set(sys.modules); import nnunet_pelvic; print(*set(sys.modules) - before)"
    root = Path(nnunet_pelvic.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=root, text=True).split() == ["nnunet_pelvic"]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_a_function_of_the_same_name(command):
    assert inspect.isfunction(getattr(nnunet_pelvic, command))


def test_editors_see_the_names_that_python_gives():
    stub = ast.parse(Path(nnunet_pelvic.__file__).with_suffix(".pyi").read_text()).body
    seen = {
        alias.asname or alias.name: getattr(import_module(node.module), alias.name)
        for node in stub
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    assert seen == {name: getattr(nnunet_pelvic, name) for name in nnunet_pelvic.__all__}
    assert ast.literal_eval(stub[-1].value) == nnunet_pelvic.__all__


def test_an_unknown_name_is_an_import_error():
    with pytest.raises(ImportError, match="contuor"):
        from nnunet_pelvic import contuor  # noqa: F401


def test_the_version_is_shown(cli):
    assert cli("--version").out == f"nnunet-pelvic {nnunet_pelvic.__version__}\n"


def test_results_have_short_reprs(trained, tmp_path):
    from nnunet_pelvic import contour, evaluate, find_cases, load_model, load_protocol, review
    from nnunet_pelvic.inference.delineate import delineate
    from nnunet_pelvic.inference.segment import Segmenter
    from nnunet_pelvic.phantoms.export import write_export

    case, model = toy_case(7), load_model(trained.model)
    export = write_export(case, tmp_path / "export" / case.name)
    cohort = find_cases(export)
    (source,) = cohort.cases
    (result,) = contour(export, model, tmp_path / "contours")
    results = [
        case, case.ct, case.ct.grid, case.structures[0], cohort, source, source.series, source.structures()[0], model,
        Segmenter(model), delineate(case.ct, Segmenter(model)), result, result.quality, load_protocol("pelvis"),
        nnunet_pelvic.inspect(export, toy_protocol()),
        evaluate(export, tmp_path / "contours", tmp_path / "report", metrics_only=True),
        review(export, [tmp_path / "contours"], tmp_path / "review.html"),
    ]  # fmt: skip
    lengths = {type(value).__name__: len(repr(value).replace(str(tmp_path), "")) for value in results}
    assert {name: length for name, length in lengths.items() if length > LONGEST_REPR} == {}


def test_a_name_that_the_terminal_cannot_show_is_escaped():
    code = "from nnunet_pelvic.cli import main, pull; pull.command = lambda: print('\\u819c\\xe9'); main(['pull'])"
    shown = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert shown.strip() == b"\\u819c\xe9"


@pytest.mark.parametrize("name", ["[red]x", "[/x]", ":smile:"])
def test_the_progress_bar_shows_a_name_as_it_is(capsys, monkeypatch, name):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert list(track("ab", f"Writing {name}", 2)) == ["a", "b"]
    assert f"Writing {name}" in re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", capsys.readouterr().err)
