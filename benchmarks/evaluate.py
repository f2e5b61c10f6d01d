"""``evaluate --metrics-only`` beside a loop of rt-utils and surface-distance, on the two real pelvis patients.

Also `evaluate` with its report on 500 head-and-neck patients, who are 50 under ten names each, beside such a loop.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.datasets import PROTOCOLS
from benchmarks.timing import PROGRAM, Row, time_command
from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.geometry.volume import Mask

PAIRS = {
    "pelvis-raystation-a": ("Prostata", "Retto", "Vescica", "FemoreSinistro", "FemoreDestro"),
    "pelvis-raystation-b": ("prostata", "RettoAno", "vescica", "femoreSin", "femoreDes"),
}
PREDICTED = ("Prostate_DL", "Anorectum_DL", "Bladder_DL", "Femur_Head_L_DL", "Femur_Head_R_DL")
PEER = """
import sys
from pathlib import Path
import surface_distance as sd
from rt_utils import RTStructBuilder

export, names = Path(sys.argv[1]), sys.argv[2:]
rtstruct = RTStructBuilder.create_from(str(export), str(next(export.glob("RS*"))))
first, second = rtstruct.series_data[:2]
spacing = *map(float, first.PixelSpacing), abs(second.ImagePositionPatient[2] - first.ImagePositionPatient[2])
for pair in zip(names[::2], names[1::2]):
    a, b = map(rtstruct.get_roi_mask_by_name, pair)
    found = sd.compute_surface_distances(a, b, spacing)
    print(sd.compute_dice_coefficient(a, b), sd.compute_robust_hausdorff(found, 95))
    print(sd.compute_average_surface_distance(found), sd.compute_surface_dice_at_tolerance(found, 2))
"""
COHORT_PEER = """
import sys
from pathlib import Path
import nibabel, numpy, surface_distance as sd

reference, prediction = map(Path, sys.argv[1:])
for file in prediction.glob("*/masks/*.nii.gz"):
    images = nibabel.load(reference / file.relative_to(prediction)), nibabel.load(file)
    a, b = (numpy.asanyarray(image.dataobj) > 0 for image in images)
    found = sd.compute_surface_distances(a, b, images[0].header.get_zooms())
    print(sd.compute_dice_coefficient(a, b), sd.compute_robust_hausdorff(found, 95))
    print(sd.compute_average_surface_distance(found), sd.compute_surface_dice_at_tolerance(found, 2))
"""


def run(data: Path, scratch: Path) -> list[Row]:
    rows = []
    for name, manual in PAIRS.items():
        export, pairs = data / name, list(zip(manual, PREDICTED, strict=True))
        aliases = [f"--alias={ours}={theirs}" for ours, theirs in pairs]
        options = ["--suffix=_DL", *aliases, "--metrics-only", "--overwrite", "-o", scratch / f"evaluate-{name}"]
        ours = time_command(PROGRAM, "evaluate", export, export, *options, repeats=3)
        theirs = time_command(sys.executable, "-c", PEER, export, *(roi for pair in pairs for roi in pair), repeats=3)
        rows.append(
            Row(f"`evaluate --metrics-only`, 5 structures of {name}", ours, "rt-utils and surface-distance", theirs)
        )
    return [*rows, _large_cohort(data, scratch)]


def _large_cohort(data: Path, scratch: Path) -> Row:
    """Each prediction is its reference, moved by a slice."""
    for side in ("reference", "prediction"):
        (scratch / side).mkdir()
    for source in find_cases(data / "head-neck-cohort" / "train").cases[:50]:
        organs = [structure for structure in source.structures() if not structure.name.startswith("PTV")]
        moved = [Structure(s.name, Mask.from_array(np.roll(s.shape.to_array(), 1, 0), s.shape.grid)) for s in organs]
        write_mask_folder(Case(source.name, None, tuple(moved)), scratch / "moved" / source.name)
        for copy in range(10):
            shutil.copytree(source.path, scratch / "reference" / f"{source.name}_{copy}")
            shutil.copytree(scratch / "moved" / source.name, scratch / "prediction" / f"{source.name}_{copy}")
    sides = scratch / "reference", scratch / "prediction"
    ours = time_command(PROGRAM, "evaluate", *sides, "-p", PROTOCOLS["pelvic-unet"], "-o", scratch / "report")
    theirs = time_command(sys.executable, "-c", COHORT_PEER, *sides)
    return Row("`evaluate` with its report, 500 patients", ours, "nibabel and surface-distance, metrics alone", theirs)
