import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from nnunet_pelvic.cli import main
from nnunet_pelvic.paths import ROOTS

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data() -> Path:
    """The folder of unpacked real data sets."""
    if not os.environ.get("NNUNET_PELVIC_DATA"):
        pytest.skip("NNUNET_PELVIC_DATA is not set")
    return Path(os.environ["NNUNET_PELVIC_DATA"])


@pytest.fixture(autouse=True)
def nnunet_folders(tmp_path, monkeypatch):
    """No test touches the user's own datasets or models."""
    for name in ROOTS:
        monkeypatch.setenv(name, str(tmp_path / name))


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys) -> Callable[..., Outcome]:
    """Run ``nnunet-pelvic`` in this process."""

    def run(*arguments: object) -> Outcome:
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
