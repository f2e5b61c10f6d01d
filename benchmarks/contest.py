"""``python -m benchmarks.contest DATA SCRATCH``: our small network against stock nnU-Net, in the same time.

Contestants that are finished in SCRATCH are kept, so the run can be taken up again.
"""

import argparse
import shutil
from pathlib import Path
from statistics import fmean

from benchmarks import datasets, peer
from benchmarks.variants import MAIN_ORGANS, mean_dsc, variant
from nnunet_pelvic import paths
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.inference.contour import contour
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.train import train


def main(data: Path, scratch: Path, minutes: float, only: list[str]) -> None:
    datasets.use_folders_in(scratch)
    cohort, predictions = data / "head-neck-cohort", scratch / "predictions"
    dataset = Dataset(paths.raw_dataset(datasets.head_neck(data)))
    protocol, plans = dataset.info.protocol, None

    def wanted(name: str) -> bool:
        return (not only or name in only) and not (predictions / name).exists()

    for number, name, share in ((41, "ours", 1.0), (42, "ours, half the time", 0.5)):
        if wanted(name):
            for folder in paths.dataset_folders("nnUNet_raw", number):
                shutil.rmtree(folder)
            model = train(
                variant(datasets.HEAD_NECK, number),
                size="small",
                folds=["all"],
                minutes=share * minutes,
                device="cpu",
                overwrite=True,
            )
            contour(cohort / "test", model, predictions / name)
    for name in filter(wanted, peer.TRAINERS):
        plans = plans or peer.prepare(cohort / "train", protocol, dataset.plan("small")["configurations"]["3d_fullres"])
        outputs = predictions / name, predictions / f"{name}, largest piece"
        peer.predict(peer.train(plans, name, minutes), cohort / "test", protocol.names, *outputs)

    for folder in sorted(predictions.iterdir()):
        scores = evaluate(
            cohort / "test",
            folder,
            scratch / "scores" / folder.name,
            protocol=protocol,
            metrics_only=True,
            overwrite=True,
        )
        print(f"\n{folder.name}: mean DSC {fmean(map(mean_dsc(scores).__getitem__, MAIN_ORGANS)):.3f}\n{scores}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--only", action="append", default=[], choices=["ours", "ours, half the time", *peer.TRAINERS])
    arguments = parser.parse_args()
    main(arguments.data, arguments.scratch.absolute(), arguments.minutes, arguments.only)
