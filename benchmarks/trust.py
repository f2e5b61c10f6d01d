"""``python -m benchmarks.trust DATA MODEL [OTHER ..]``: what the short cuts cost, and what the flags tell.

MODEL is a head-and-neck model folder. Each OTHER, such as its package or its student, is compared with it too.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from scipy.stats import spearmanr

from benchmarks.variants import mean_dsc, score
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.results import Evaluation
from nnunet_pelvic.inference.contour import Options, contour


def correlations(evaluation: Evaluation, contours: Path) -> str:
    def rank(scores: list) -> str:
        reports = (json.loads((contours / one.case / "quality.json").read_bytes()) for one in scores)
        confidence = [
            report["structures"][one.structure]["confidence"] for report, one in zip(reports, scores, strict=True)
        ]
        return f"{spearmanr(confidence, [one.metrics.dsc for one in scores]).statistic:.2f} (n = {len(scores)})"

    return ", ".join(
        [f"all {rank(evaluation.scores)}", *(f"{g.structure} {rank(g.scores)}" for g in evaluation.groups)]
    )


def main(data: Path, model: Path, others: list[Path], scratch: Path) -> None:
    patients = data / "head-neck-cohort" / "test"
    exact = mean_dsc(score(model, patients, scratch / "exact", Options(exact=True, force=True)))
    print(f"--exact: mean DSC {fmean(exact.values()):.4f}")
    for index, path in enumerate([model, *others]):
        evaluation = score(path, patients, scratch / str(index), Options())
        changes = {name: dsc - exact[name] for name, dsc in mean_dsc(evaluation).items()}
        worst, refused = (
            min(changes, key=changes.__getitem__),
            len({n.case for n in evaluation.notes if n.kind == "no prediction"}),
        )
        print(f"{path.name}: {fmean(changes.values()):+.4f} mean, {changes[worst]:+.4f} for {worst}; {refused} refused")
        print("  Spearman, confidence against DSC:", correlations(evaluation, scratch / str(index) / "contours"))
    for name in ("pelvis-raystation-a", "pelvis-raystation-b", "abdomen-pelvis-3mm/ct.nii.gz"):
        try:
            contour(data / name, model, scratch / "other sites")
            print(f"{name}: NOT refused")
        except InputError as error:
            print(error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("others", type=Path, nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, arguments.model, arguments.others, Path(folder))
