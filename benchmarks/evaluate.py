"""``evaluate --metrics-only`` beside a loop of rt-utils and surface-distance, on the two real pelvis patients."""

import sys
from pathlib import Path

from benchmarks.timing import PROGRAM, Row, time_command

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
    return rows
