"""``dvh`` beside dicompyler-core with its defaults, each as a whole command."""

import subprocess
import venv
from pathlib import Path

from benchmarks.timing import PROGRAM, Row, time_command

PEER = ("dicompyler-core==0.5.6", "pydicom<3")  # it does not import under pydicom 3
SCRIPT = """
import sys
from dicompylercore import dicomparser, dvhcalc
structures, dose = (dicomparser.DicomParser(path) for path in sys.argv[1:])
for number, roi in structures.GetStructures().items():
    dvh = dvhcalc.get_dvh(structures.ds, dose.ds, number)
    if dvh.volume:
        volumes = [dvh.relative_volume.volume_constraint(gray, "Gy").value for gray in range(10, 60, 10)]
        print(roi["name"], dvh.volume, dvh.mean, dvh.D95.value, dvh.D5.value, *volumes)
"""


def run(data: Path, scratch: Path) -> list[Row]:
    files = [data / "eclipse-breast-dvh" / name for name in ("rtss.dcm", "rtdose.dcm")]
    python = scratch / "dicompyler/bin/python"
    if not python.exists():
        venv.create(python.parents[1], with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *PEER], check=True)
    ours = time_command(PROGRAM, "dvh", *files, "-o", scratch / "dvh.csv", "--overwrite", repeats=3)
    theirs = time_command(python, "-c", SCRIPT, *files, repeats=3)
    return [Row("`dvh` on `eclipse-breast-dvh`", ours, "dicompyler-core 0.5.6", theirs)]
