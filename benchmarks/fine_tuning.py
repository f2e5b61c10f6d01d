"""``python -m benchmarks.fine_tuning DATA SCRATCH``: ten patients, from a stock nnU-Net model and from scratch.

The base is nnU-Net's own network and training on `head-neck-cohort/train`, at the size of our small network. By default
it has Adam and no mirroring, since ``nnUNetTrainer``'s SGD learns next to nothing in the time that a CPU affords.
Both runs take ten patients of `head-neck-more/train`, and are scored on `head-neck-cohort/test`.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from benchmarks import datasets, peer
from benchmarks.variants import mean_dsc, score
from nnunet_pelvic import paths
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.inference.contour import Options
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.model.folds import CHECKPOINT
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.train import train

GENERAL, FEW = 71, 72
PATIENTS = 10


def base_model(data: Path, minutes: float, trainer: type[nnUNetTrainer]) -> Path:
    found = list(paths.root("nnUNet_results").glob(f"*_peer/{trainer.__name__}__*/fold_all/{CHECKPOINT}"))
    if found:
        return found[0].parents[1]
    dataset = Dataset(convert(data / "head-neck-cohort" / "train", GENERAL, datasets.PROTOCOLS["pelvic-unet"]).folder)
    plans = peer.shrunk(peer.prepare(dataset, ignore=False), dataset, residual=False)
    peer.train(peer.Peer(trainer, 0.01), plans, torch.device("cpu"), minutes, None)
    folder = base_model(data, minutes, trainer)
    file = folder / "fold_all" / CHECKPOINT
    torch.save(read_checkpoint(file) | {"trainer_name": "nnUNetTrainer"}, file.with_suffix(".new"))  # the same network
    file.with_suffix(".new").replace(file)
    return folder


def main(arguments: argparse.Namespace) -> None:
    scratch = arguments.scratch.absolute()
    datasets.use_folders_in(scratch)
    base = base_model(arguments.data, arguments.base_minutes, nnUNetTrainer if arguments.sgd else peer.Adam)
    cases = sorted(find_cases(arguments.data / "head-neck-more" / "train").cases, key=lambda case: -len(case.files()))
    convert([case.path for case in cases[:PATIENTS]], FEW, datasets.PROTOCOLS["pelvic-unet"])
    settings = {"size": "small", "folds": ["all"], "minutes": arguments.minutes}
    runs = {"tuned": {"base": base, "orientation": "LPS"}, "scratch": {}}
    for name in arguments.only or runs:
        torch.manual_seed(0)
        model = train(FEW, **settings, **runs[name])
        scores = mean_dsc(score(model, arguments.data / "head-neck-cohort" / "test", scratch / name, Options()))
        print(
            f"{name}: {fmean(scores.values()):.3f}", *(f"{organ} {dsc:.3f}" for organ, dsc in scores.items()), sep="; "
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--base-minutes", type=float, default=30)
    parser.add_argument("--sgd", action="store_true", help="train the base with nnUNetTrainer itself")
    parser.add_argument("--only", action="append", choices=["tuned", "scratch"])
    main(parser.parse_args())
