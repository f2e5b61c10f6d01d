"""``python -m benchmarks.trust DATA MODEL [OTHER ..]``: what the short cuts cost.

MODEL is a head-and-neck model folder. Each OTHER, such as its package or its student, is compared with it too.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.variants import mean_dsc, score
from nnunet_pelvic.inference.contour import Options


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("others", type=Path, nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, arguments.model, arguments.others, Path(folder))
