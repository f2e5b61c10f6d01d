"""Everything is read from the main project, less what training and compiling need, and two large extras."""

import re
import tomllib
from pathlib import Path

from setuptools import setup

LEFT_OUT = {"dynamic-network-architectures", "nncf", "nnunetv2", "rt-utils", "simpleitk", "submitit", "torch"}

root = Path(__file__).resolve().parents[1]
main = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
project, layout = main["project"], main["tool"]["setuptools"]
setup(
    name=f"{project['name']}-server",
    version=re.findall('__version__ = "(.+)"', (root / "nnunet_pelvic" / "__init__.py").read_text(encoding="utf-8"))[0],
    description=project["description"],
    license_expression=project["license"],
    python_requires=project["requires-python"],
    install_requires=[entry for entry in project["dependencies"] if re.split("[<>=; ]", entry)[0] not in LEFT_OUT],
    packages=layout["packages"],
    package_dir={name: f"../{folder}" for name, folder in layout["package-dir"].items()},
    package_data={"": layout["package-data"]["*"]},
    entry_points={"console_scripts": [f"{name} = {target}" for name, target in project["scripts"].items()]},
)
