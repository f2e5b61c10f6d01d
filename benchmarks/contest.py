"""``python -m benchmarks.contest DATA SCRATCH``: our small network against stock nnU-Net, in the same time.

With ``--steps``, a GPU stands in for the CPU: each side makes as many steps as it would make there in that time, which
the job ``training`` tells. Contestants that are finished in SCRATCH are kept, so the run can be taken up again.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import datasets, peer
from benchmarks.variants import MAIN_ORGANS, lasting, mean_dsc
from nnunet_pelvic import paths
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.inference.contour import contour
from nnunet_pelvic.model.torch_backend import choose_device
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.train import train

OURS = {"ours": (41, "small"), "ours, full size": (42, "full")}  # the dataset's number, and the size


def run_ours(name: str, arguments: argparse.Namespace, patients: Path, output: Path) -> None:
    number, size = OURS[name]
    protocol = load_protocol(datasets.PROTOCOLS["pelvic-unet"])
    by_steps = arguments.steps and size == "small"
    convert(
        datasets.head_neck_patients(arguments.data),
        number,
        lasting(protocol, arguments.steps[0]) if by_steps else protocol,
    )
    device = "cpu" if size == "small" and not by_steps else None
    torch.manual_seed(0)
    model = train(number, size=size, folds=["all"], minutes=None if by_steps else arguments.minutes, device=device)
    contour(patients, model, output)


def run_peer(name: str, plans: dict, arguments: argparse.Namespace, patients: Path, output: Path) -> None:
    dataset = Dataset(paths.raw_dataset(datasets.HEAD_NECK))
    device, steps = (choose_device(), arguments.steps[1]) if arguments.steps else (torch.device("cpu"), None)
    plans = peer.shrunk(plans, dataset, peer.PEERS[name].residual)
    predictor = peer.train(peer.PEERS[name], plans, device, arguments.minutes, steps)
    peer.predict(predictor, patients, dataset.info.protocol.names, output, output.with_name(f"{name}, largest piece"))


def table_row(patients: Path, predictions: Path, output: Path) -> str:
    protocol = datasets.PROTOCOLS["pelvic-unet"]
    scores = evaluate(patients, predictions, output, protocol=protocol, metrics_only=True, overwrite=True)
    clipped, exported = mean_dsc(scores), mean_dsc(scores, "dsc_exported")
    means = [fmean(clipped[name] for name in MAIN_ORGANS), fmean(clipped.values()), fmean(exported.values())]
    return f"| {predictions.name} | {' | '.join(f'{dsc:.3f}' for dsc in [*means, *clipped.values()])} |"


def main(arguments: argparse.Namespace) -> None:
    scratch = arguments.scratch.absolute()
    datasets.use_folders_in(scratch)
    patients, predictions = arguments.data / "head-neck-cohort" / "test", scratch / "predictions"
    wanted = [name for name in arguments.only or ["ours", *peer.PEERS] if not (predictions / name).exists()]
    with ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool:
        runs = [pool.submit(run_ours, name, arguments, patients, predictions / name) for name in wanted if name in OURS]
        for name in (name for name in wanted if name in peer.PEERS):
            if arguments.processes == 1:  # preparing a peer must not take the cores from a timed run
                [run.result() for run in runs]
            plans = peer.prepare(
                Dataset(paths.raw_dataset(datasets.head_neck(arguments.data))), peer.PEERS[name].ignore
            )
            runs.append(pool.submit(run_peer, name, plans, arguments, patients, predictions / name))
        for run in runs:
            run.result()
        folders = sorted(predictions.glob("[!.]*/"))
        rows = [pool.submit(table_row, patients, folder, scratch / "scores" / folder.name) for folder in folders]
        names = load_protocol(datasets.PROTOCOLS["pelvic-unet"]).names
        print(
            f"| DSC | first five | all | all, as exported | {' | '.join(names)} |\n" + "|---" * (len(names) + 4) + "|"
        )
        print("\n".join(row.result() for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--steps", type=int, nargs=2, metavar=("OURS", "THEIRS"))
    parser.add_argument("--only", action="append", choices=[*OURS, *peer.PEERS])
    parser.add_argument("--processes", type=int, default=1, help="contestants at once; for --steps")
    main(parser.parse_args())
