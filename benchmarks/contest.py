"""``python -m benchmarks.contest DATA SCRATCH``: our small network against stock nnU-Net, in the same time.

Contestants that are finished in SCRATCH are kept, so the run can be taken up again.
"""

import argparse
import shutil
from pathlib import Path
from statistics import fmean

from benchmarks import datasets, peer
from benchmarks.variants import MAIN_ORGANS, mean_dsc
from nnunet_pelvic import paths
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.inference.contour import contour
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.train import train

# The dataset's number, the share of the time, and the form in which the patients are read.
OURS = {"ours": (41, 1.0, "head-neck-cohort"), "ours, half the time": (42, 0.5, "head-neck-dicom")}


def main(data: Path, scratch: Path, minutes: float, only: list[str]) -> None:
    datasets.use_folders_in(scratch)
    cohort, predictions = data / "head-neck-cohort", scratch / "predictions"
    dataset = Dataset(paths.raw_dataset(datasets.head_neck(data)))
    protocol, plans = dataset.info.protocol, None

    def wanted(name: str) -> bool:
        return (not only or name in only) and not (predictions / name).exists()

    for name in filter(wanted, OURS):
        number, share, form = OURS[name]
        for folder in (folder for root in paths.ROOTS for folder in paths.dataset_folders(root, number)):
            shutil.rmtree(folder)
        convert(data / form / "train", number, protocol)
        model = train(number, size="small", folds=["all"], minutes=share * minutes, device="cpu")
        contour(data / form / "test", model, predictions / name)
    for name in filter(wanted, peer.TRAINERS):
        plans = plans or peer.prepare(cohort / "train", protocol, dataset.plan("small")["configurations"]["3d_fullres"])
        outputs = predictions / name, predictions / f"{name}, largest piece"
        peer.predict(peer.train(plans, name, minutes), cohort / "test", protocol.names, *outputs)

    for folder in sorted(predictions.iterdir()):
        reference = data / OURS.get(folder.name, OURS["ours"])[2] / "test"
        output = scratch / "scores" / folder.name
        scores = evaluate(reference, folder, output, protocol=protocol, metrics_only=True, overwrite=True)
        print(f"\n{folder.name}: mean DSC {fmean(map(mean_dsc(scores).__getitem__, MAIN_ORGANS)):.3f}\n{scores}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--only", action="append", default=[], choices=[*OURS, *peer.TRAINERS])
    arguments = parser.parse_args()
    main(arguments.data, arguments.scratch.absolute(), arguments.minutes, arguments.only)
