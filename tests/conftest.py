import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import submitit  # noqa: F401 (imported after absl, it would close pytest's captured streams)
from hypothesis import settings

from nnunet_pelvic.cli import main
from nnunet_pelvic.paths import ROOTS

pytest_plugins = ["tests.browser", "tests.exports", "tests.written_dicom"]

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and their networks are tiny

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data() -> Path:
    """The folder of unpacked real data sets."""
    if not os.environ.get("NNUNET_PELVIC_DATA"):
        pytest.skip("NNUNET_PELVIC_DATA is not set")
    return Path(os.environ["NNUNET_PELVIC_DATA"])


@pytest.fixture(scope="session")
def second_reader():
    pytest.importorskip("rt_utils", reason="rt-utils needs libGL", exc_type=ImportError)


@pytest.fixture(autouse=True)
def nnunet_folders(tmp_path, monkeypatch):
    """No test touches the user's own datasets or models."""
    for name in ROOTS:
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture(autouse=True)
def _compiling_only_where_tested(request, monkeypatch):
    """It takes seconds for each model that a test trains."""
    if not request.node.get_closest_marker("compiles"):
        monkeypatch.setattr("nnunet_pelvic.inference.readiness.is_due", lambda *_: False)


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


@dataclass(frozen=True)
class Trained:
    """Toy dataset 1, in nnU-Net folders under `home`, and a model of two folds."""

    home: Path
    model: Path


@pytest.fixture(scope="session")
def _trained(tmp_path_factory) -> Trained:
    import torch

    from nnunet_pelvic.dataset_conversion.convert import convert
    from nnunet_pelvic.trainers.train import train
    from tests.toy import toy_protocol, write_toy_cohort

    home = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        for name in ROOTS:
            patch.setenv(name, str(home / name))
        patch.setattr("nnunet_pelvic.inference.readiness.is_due", lambda *_: False)
        convert(write_toy_cohort(home / "export"), 1, toy_protocol())
        torch.manual_seed(0)
        return Trained(home, train(1, folds=[0, 1], device="cpu"))


@pytest.fixture
def trained(_trained, nnunet_folders, monkeypatch) -> Trained:
    """Shared by all tests, so none may change it. Whatever a test trains goes to its own ``nnUNet_results``."""
    for name in ("nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.setenv(name, str(_trained.home / name))
    return _trained
