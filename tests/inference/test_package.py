import json
import subprocess
import sys
import zipfile

import pytest

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.package import package
from tests.toy import dsc, toy_case

# Any attempt to use the network ends the process before it is made.
OFFLINE = """
import os, sys
network = ("socket.connect", "socket.getaddrinfo", "socket.gethostby", "socket.send", "urllib.")
sys.addaudithook(lambda event, _: event.startswith(network) and os._exit(99))
from nnunet_pelvic.cli import main
from nnunet_pelvic.model import trained
trained.HEAVY_WORK = 0
try:
    main(sys.argv[1:])
finally:
    print("torch" in sys.modules, sys.modules["openvino_telemetry"])
"""


def offline(*arguments):
    done = subprocess.run([sys.executable, "-c", OFFLINE, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_int8_package_is_made_and_run_offline_and_agrees_with_its_folder(trained, tmp_path):
    printed = offline("package", trained.model, "-o", tmp_path / "model.zip")
    assert "runs on a CPU in int8" in printed
    assert "Other patients that INT8 was calibrated on: 1." in printed
    write_mask_folder(toy_case(7), tmp_path / "p")
    printed = offline("contour", tmp_path / "p", "-m", tmp_path / "model.zip", "-o", tmp_path / "int8")
    assert printed.split()[-2:] == ["False", "None"]
    packaged = load_model(tmp_path / "model.zip")
    assert [packaged.identity_on("cpu", exact=exact).precision for exact in (False, True)] == ["int8", "float32"]
    contour(tmp_path / "p", trained.model, tmp_path / "folder")
    contour(tmp_path / "p", tmp_path / "model.zip", tmp_path / "exact", Options(exact=True))
    folder, *others = (find_cases(tmp_path / name).cases[0].structures() for name in ("folder", "int8", "exact"))
    assert min(dsc(a.shape, b.shape) for other in others for a, b in zip(folder[:3], other[:3], strict=True)) > 0.96


def test_a_package_holds_no_pickle_and_a_changed_one_is_refused(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "elsewhere"))
    assert package(trained.model, tmp_path / "model.zip").compiled["coarse"].precision == "float32"
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert {name.rpartition(".")[2] for name in files} == {"json", "md", "safetensors", "xml", "bin", "SHA256SUMS"}
    assert json.loads(files["manifest.json"])["format_version"] == 3
    assert b"clinician must review" in files["MODEL_CARD.md"]
    with zipfile.ZipFile(tmp_path / "changed.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content[:-1] + b"x" if name.endswith("1.bin") else content)
    with pytest.raises(InputError, match="changed after it was packaged"):
        load_model(tmp_path / "changed.zip")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "model.zip").read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path / "cut.zip")
