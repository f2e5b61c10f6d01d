"""An editable installation finds every module. A wheel holds only the packages that pyproject.toml lists."""

import runpy
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from nnunet_pelvic import __version__

ROOT = Path(__file__).parents[1]


def test_every_package_of_the_source_is_listed():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    on_disk = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for package, folder in setuptools["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert set(setuptools["packages"]) == on_disk


def test_the_server_lacks_only_what_training_and_compiling_need(monkeypatch):
    given = {}
    monkeypatch.setattr("setuptools.setup", given.update)
    runpy.run_path(str(ROOT / "server" / "setup.py"))
    required = {Requirement(entry).name for entry in given["install_requires"]}
    assert {"openvino", "pydicom", "pynetdicom"} <= required
    assert required.isdisjoint({"torch", "nnunetv2", "nncf"})
    assert given["version"] == __version__
    assert all((ROOT / "server" / folder).is_dir() for folder in given["package_dir"].values())
