"""``python -m benchmarks.confidence DATA MODEL``: how well a head-and-neck model knows its errors."""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.inference.contour import contour
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.quality import Quality
from nnunet_pelvic.structures.matching import protocol_masks

FAILED_DSC, GOOD_DSC = 0.6, 0.7


@dataclass(frozen=True)
class Contour:
    case: str
    structure: str
    dsc: float
    quality: Quality


def contoured(patients: Path, model: Path, scratch: Path) -> tuple[list[Contour], int]:
    """Every scored contour, and how many reference contours the refused patients have."""
    loaded = load_model(model)
    results = {result.case: result.quality for result in contour(patients, loaded, scratch / "contours")}
    evaluation = evaluate(patients, scratch / "contours", scratch / "scores", metrics_only=True, skip_unpredicted=True)
    refused = [case for case in find_cases(patients).cases if results[case.name] is None]
    lost = sum(len(protocol_masks(case.structures(), loaded.protocol, case.grid()).masks) for case in refused)
    print(f"{patients.name}: {len(refused)} of {len(results)} patients refused")
    return [Contour(s.case, s.structure, s.metrics.dsc, results[s.case]) for s in evaluation.scores], lost


def confidence(contours: list[Contour]) -> None:
    names = np.array([one.structure for one in contours])
    dsc = np.array([one.dsc for one in contours])
    own = [one.quality.structures[one.structure] for one in contours]
    expected = np.array([structure.confidence for structure in own])
    ranks = {name: spearmanr(expected[names == name], dsc[names == name]).statistic for name in dict.fromkeys(names)}
    print(f"Mean confidence {expected.mean():.3f}, DSC {dsc.mean():.3f}, error {np.abs(expected - dsc).mean():.3f}")
    print(f"Rank correlation within structures {np.mean(list(ranks.values())):.2f}:", np.round(list(ranks.values()), 2))
    inside = [one.interval[0] <= value <= one.interval[1] for one, value in zip(own, dsc, strict=True) if one.interval]
    print(f"In the interval: {sum(inside)} of {len(inside)}")


def flags(contours: list[Contour], refused: int) -> None:
    failed = [one for one in contours if one.dsc < FAILED_DSC]
    caught = sum(bool(one.quality.flags or one.quality.structures[one.structure].flags) for one in failed)
    print(f"Below {FAILED_DSC}: {caught} of {len(failed)} flagged; {refused} more contours in refused patients")
    patients = {one.case: one.quality for one in contours}
    good = [patients[case] for case in patients if all(one.dsc >= GOOD_DSC for one in contours if one.case == case)]
    print(f"Patients with every contour at {GOOD_DSC}: {sum(bool(q.messages) for q in good)} of {len(good)} flagged")
    print(f"All patients: {sum(bool(quality.messages) for quality in patients.values())} of {len(patients)} flagged")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for cohort in ("head-neck-cohort/test", "head-neck-more/blanked"):
            scored, in_refused = contoured(arguments.data / cohort, arguments.model, Path(folder, cohort))
            confidence(scored)
            flags(scored, in_refused)
