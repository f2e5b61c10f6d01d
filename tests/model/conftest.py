import shutil
from pathlib import Path

import pytest


@pytest.fixture
def folder(trained, tmp_path) -> Path:
    """A copy of the model of folds 0 and 1, to change."""
    return shutil.copytree(trained.model, tmp_path / "model")
