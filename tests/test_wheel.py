"""An editable installation finds every module. A wheel holds only the packages that pyproject.toml lists."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_of_the_source_is_listed():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    on_disk = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for package, folder in setuptools["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert set(setuptools["packages"]) == on_disk
