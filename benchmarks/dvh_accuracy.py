"""The agreement figures of docs/reference/dose.md: ``python -m benchmarks.dvh_accuracy DATA``."""

import csv
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.dose_image import read_dose_image
from nnunet_pelvic.dicom.dose import read_dose
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.evaluation.dvh import Dvh, compute_dvh, compute_dvhs
from nnunet_pelvic.evaluation.dvh.reference import read_embedded
from nnunet_pelvic.geometry.volume import Volume

Pair = tuple[str, Dvh, Dvh]  # a structure, our DVH and Eclipse's


def nelms_errors(data: Path) -> Iterator[tuple[str, str, str, float]]:
    """Structure file, dose file, index and its error in per cent, for each analytical value."""
    folder = data / "nelms-dvh"
    shapes = cache(lambda name: next(s for s in read_structures(folder / "STRUCTURES" / name) if not s.shape.empty))
    doses = cache(lambda name: read_dose([folder / "DOSE" / name]))
    for row in csv.DictReader((folder / "reference/analytical.csv").read_text().splitlines()):
        structure, dose = row.pop("structure_file"), row.pop("dose_file")
        values = compute_dvh(shapes(structure), doses(dose)).values()
        for column, expected in row.items():
            yield structure, dose, column, 100 * ((values[column] or 0) / float(expected) - 1)


def _by_name(structures: tuple[Structure, ...], dose: Volume) -> dict[str, Dvh]:
    return {s.name: dvh for s, dvh in zip(structures, compute_dvhs(structures, dose), strict=True)}


def prostate_pairs(data: Path) -> Iterator[Pair]:
    folder = data / "eclipse-prostate-phantom"
    dose = read_dose_image(folder / "reference/EclipseProstate_Dose.nrrd")
    ours = _by_name(read_structures(next(folder.glob("RS*"))), dose)
    header, *rows = csv.reader((folder / "reference/EclipseProstate_DvhTable_Eclipse.csv").read_text().splitlines())
    for i in range(0, len(header) - 1, 2):
        name = next(name for name in ours if name.replace(" ", "") == header[i].split("_")[0])
        volume = float(re.findall(r"([\d.]+) cc", header[i + 1])[0])
        gray, percent = np.array([row[i : i + 2] for row in rows if row[i]], dtype=float).T
        sound = gray == np.maximum.accumulate(gray)  # one row of this table is garbled
        gray, percent = gray[sound], percent[sound]
        mean = float(np.trapezoid(percent, gray)) / 100
        yield name, ours[name], Dvh(gray, percent * volume / 100, volume, 100, mean)


def breast_pairs(data: Path) -> Iterator[Pair]:
    structures, dose = (data / "eclipse-breast-dvh" / name for name in ("rtss.dcm", "rtdose.dcm"))
    ours = _by_name(read_structures(structures), read_dose([dose]))
    for name, theirs in read_embedded(dose, structures).items():
        yield name, ours[name], theirs


def differences(ours: Dvh, theirs: Dvh) -> tuple[float, float]:
    """That of Dmean in per cent, and the largest among V10Gy to V50Gy in percentage points."""
    largest = max(abs((ours[f"V{gray}Gy"] or 0) - (theirs[f"V{gray}Gy"] or 0)) for gray in range(10, 60, 10))
    return 100 * ((ours.mean_gy or 0) / (theirs.mean_gy or np.nan) - 1), largest


def main(data: Path) -> None:
    errors = list(nelms_errors(data))
    sizes = np.abs([error for *_, error in errors])
    print(f"nelms-dvh: {(sizes > 3).sum()} of {len(sizes)} off by more than 3%; mean error {sizes.mean():.2f}%")
    for structure, dose, column, error in errors:
        if abs(error) > 3:
            print(f"  {structure} {dose} {column} {error:+.1f}%")
    print("| structure | cc | Eclipse | Dmean, Gy | Eclipse | difference | V10-V50, pp |")
    for name, ours, theirs in (*prostate_pairs(data), *breast_pairs(data)):
        mean, largest = differences(ours, theirs)
        print(
            f"| {name} | {ours.volume_cc:.2f} | {theirs.volume_cc:.2f} | {ours.mean_gy:.3f} | {theirs.mean_gy:.3f} "
            f"| {mean:+.2f}% | {largest:.2f} |"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
