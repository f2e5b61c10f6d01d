"""What the Markdown files point at must exist: pages, headings, options and Python names."""

import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

from nnunet_pelvic.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
OPTION = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
OF_OTHER_PROGRAMS = {"--xor-contours"}  # named without their program

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def code_lines(page: Path) -> list[str]:
    """The lines of code blocks without their comments, and the code within sentences."""
    blocks = "\n".join(CODE_BLOCK.findall(page.read_text(encoding="utf-8")))
    lines = [line.partition("#")[0] for line in blocks.replace("\\\n", " ").splitlines()]
    return lines + re.findall(r"`([^`]+)`", prose(page))


@pytest.fixture(scope="module")
def options() -> dict[str, set[str]]:
    """Those of each command."""
    found = {}
    for name in COMMANDS:
        app = typer.Typer(add_completion=False)
        app.command()(import_module(f"nnunet_pelvic.cli.{name}").command)
        parameters = typer.main.get_command(app).params
        found[name] = {"--help"}.union(*(parameter.opts + parameter.secondary_opts for parameter in parameters))
    return found


@every_page
def test_relative_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_options_belong_to_their_command_or_to_some_command_if_they_stand_alone(page, options):
    of_any_command = {"--version"}.union(*options.values())
    for line in code_lines(page):
        call = line.rpartition("nnunet-pelvic ")[2].strip()
        command = call.partition(" ")[0]
        if command in options:
            assert set(OPTION.findall(call)) <= options[command], line
        elif command.startswith("--"):
            assert set(OPTION.findall(call)) <= of_any_command | OF_OTHER_PROGRAMS, line


def test_the_python_names_can_be_imported():
    page = ROOT / "docs" / "reference" / "python.md"
    text = page.read_text(encoding="utf-8")
    names = [f"nnunet_pelvic.{name}" for name in re.findall(r"`(\w+(?:\.\w+)+)", text.partition("## Modules")[2])]
    for module, imported in re.findall(r"^from (\S+) import (.+)", text, re.MULTILINE):
        names += [f"{module}.{name}" for name in imported.split(", ")]
    assert len(names) > 40
    for name in names:
        resolve_name(name)
