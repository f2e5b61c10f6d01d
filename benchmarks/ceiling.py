"""``python -m benchmarks.ceiling DATA``: the DSC that no model can pass, since contourers disagree among themselves.

Two observers' contours of four scans are put on voxels like those of the head-and-neck cohort. If each errs as much as
the other, and independently, a perfect contour is off from either by their disagreement over the root of two. These
two followed one guideline, and the cohort's contourers did not, so its own ceiling is lower.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

from nnunet_pelvic.cohort.mask_files import read_mask
from nnunet_pelvic.geometry.volume import dice

SPACING_MM = (3.0, 4.68, 4.68)
ORGANS = ("Brainstem", "Spinal-Cord", "Parotid-Lt", "Parotid-Rt", "Mandible")


def main(data: Path) -> None:
    first, second = sorted((data / "two-observers").glob("*/"))
    scores = defaultdict(list)
    for organ in ORGANS:
        for file in sorted(first.rglob(f"{organ}.nrrd")):
            one, other = read_mask(file), read_mask(second / file.relative_to(first))
            coarse = one.grid.with_shape(np.round(np.multiply(one.grid.shape, one.grid.spacing) / SPACING_MM))
            shared = max(one.box[0].start, other.box[0].start), np.inf
            if organ == "Spinal-Cord":  # its lower end is open
                one, other = one.between(*shared), other.between(*shared)
            scores[organ].append(dice(one.on(coarse), other.on(coarse)))
    means = {organ: fmean(values) for organ, values in scores.items()}
    for organ, dsc in (means | {"mean": fmean(means.values())}).items():
        print(f"{organ}: the observers agree at {dsc:.3f}; the ceiling is {1 - (1 - dsc) / np.sqrt(2):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
