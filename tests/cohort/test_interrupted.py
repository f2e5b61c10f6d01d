import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

# The command signals itself once the zip is unpacked and its output is begun.
PROGRAM = """
import os, sys
from nnunet_pelvic.cli import main
from nnunet_pelvic.cohort import masks
masks.fill_mask_folder = lambda *_: os.kill(os.getpid(), int(sys.argv[1]))
main(sys.argv[2:])
"""

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")


@pytest.fixture
def interrupt(export, tmp_path):
    export.save(tmp_path / "p", export.structure_set())
    shutil.make_archive(tmp_path / "p", "zip", tmp_path / "p")
    (tmp_path / "tmp").mkdir()

    def run(number):
        command = [sys.executable, "-c", PROGRAM, str(int(number)), "masks", "p.zip", "-o", "out"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path / "tmp")}).returncode

    return run


def entries(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_terminated_run_leaves_no_unzipped_dicom(interrupt, tmp_path):
    assert interrupt(signal.SIGTERM) == 128 + signal.SIGTERM
    assert entries(tmp_path / "tmp") == []
    assert entries(tmp_path) == ["p", "p.zip", "tmp"]


def test_the_next_run_clears_what_a_killed_one_left(interrupt, cli, tmp_path, monkeypatch):
    interrupt(signal.SIGKILL)
    assert any((tmp_path / "tmp").rglob("*.dcm"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    assert cli("masks", tmp_path / "p", "-o", tmp_path / "out").status == 0
    assert entries(tmp_path / "tmp") == []
    assert entries(tmp_path) == ["out", "p", "p.zip", "tmp"]
