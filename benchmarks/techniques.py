"""``python -m benchmarks.techniques DATA SCRATCH STUDY``: what a part of the method is worth at equal time."""

import argparse
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import datasets
from benchmarks.variants import score, variant
from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.evaluation.statistics import summarise
from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.trainers.train import train
from nnunet_pelvic.work import cores

Arms = dict[str, Callable[[], int]]  # each makes a dataset; the first is the one that the others are compared with
ELONGATED = ("SpinalCord", "Esophagus")
QUICK = {"network": "pelvic-unet", "window_hu": None}  # learns in a few minutes


def arms(dataset_id: int, changes: Mapping[str, Mapping[str, Any]]) -> Arms:
    numbered = enumerate(changes.items(), dataset_id + 1)
    return {name: partial(variant, dataset_id, number, **change) for number, (name, change) in numbered}


def resolution(data: Path, scratch: Path) -> tuple[Arms, Path]:
    """Head phantoms at 2 x 1 x 1 mm, with the built-in protocol's structures around the eyes."""
    protocol = load_protocol("head-neck")
    kept = ("Brain", "Eye_L", "Eye_R", "Lens_L", "Lens_R", "OpticNrv_L", "OpticNrv_R", "Bone_Mandible")
    for seed in range(14):
        case = phantom("head-neck", seed, spacing_mm=(2.0, 1.0, 1.0))
        write_mask_folder(replace(case, dose=None), scratch / ("train" if seed < 8 else "test") / f"phantom_{seed}")
    convert(scratch / "train", 10, protocol.without({spec.name for spec in protocol.structures} - set(kept)))
    return arms(10, {"off": {"recipe": QUICK, "refine": None}, "on": {"recipe": QUICK}}), scratch / "test"


def extension(data: Path, scratch: Path) -> tuple[Arms, Path]:
    """Real patients whose scans are cut through the cord and the oesophagus, in training and in the test."""
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        for source in find_cases(data / "head-neck-cohort" / split).cases:
            structures = source.structures()
            long = [structure.shape for structure in structures if structure.name in ELONGATED]
            first, last = max(mask.box[0].start for mask in long), min(mask.box[0].stop for mask in long)
            ct = source.ct().crop(np.s_[round(first + random.uniform(0.2, 0.5) * (last - first)) :, :, :])
            cut = tuple(Structure(structure.name, structure.shape.on(ct.grid)) for structure in structures)
            write_mask_folder(Case(source.name, ct, cut), scratch / split / source.name)
    protocol = load_protocol(datasets.EXAMPLES / "openkbp.toml")
    convert(scratch / "train", 20, protocol)
    extended = [spec.model_dump() | {"extend": spec.name in ELONGATED} for spec in protocol.structures]
    return arms(20, {"off": {"recipe": QUICK}, "on": {"recipe": QUICK, "structures": extended}}), scratch / "test"


def ablation(data: Path, scratch: Path) -> tuple[Arms, Path]:
    """Pelvic U-Net without one part at a time. The patients are held out of the training set, not the test set."""
    result = convert(data / "head-neck-cohort" / "train", 30, datasets.EXAMPLES / "openkbp.toml", test=13)
    parts = ("shuffle_attention", "deep_supervision", "structure_masks")
    return arms(30, {"all parts": {}} | {f"no {part}": {"recipe": {part: False}} for part in parts}), result.held_out


def run_arm(dataset_id: int, minutes: float, patients: Path, output: Path) -> dict[tuple[str, str], float]:
    model = train(dataset_id, size="small", folds=["all"], minutes=minutes)
    return {(one.structure, one.case): one.metrics.dsc for one in score(model, patients, output).scores}


def table(results: Mapping[str, Mapping[tuple[str, str], float]]) -> str:
    """Mean DSC, and each arm's paired difference from the first with its bootstrap interval over patients."""
    first, *others = results.values()
    lines = [f"| Structure | {' | '.join(results)} |", "|---" * (len(results) + 1) + "|"]
    for name in [*dict.fromkeys(structure for structure, _ in first), "all"]:
        keys = [key for key in first if name in (key[0], "all")]
        cases = [[key for key in keys if key[1] == case] for case in dict.fromkeys(case for _, case in keys)]
        cells = [f"{np.mean([np.mean([first[key] for key in case]) for case in cases]):.3f}"]
        for other in others:
            change = summarise([float(np.mean([other[key] - first[key] for key in case])) for case in cases])
            cells.append(f"{change.mean:+.3f} ({change.low:+.3f} to {change.high:+.3f})")
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (resolution, extension, ablation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--minutes", type=float, default=5, help="for each arm")
    parser.add_argument("--together", action="store_true", help="run the arms at once, sharing the cores or a GPU")
    arguments = parser.parse_args()
    scratch = arguments.scratch.absolute() / arguments.study
    datasets.use_folders_in(scratch)
    made, patients = studies[arguments.study](arguments.data, scratch)
    if arguments.together:
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores() // len(made)))
    with ProcessPoolExecutor(len(made) if arguments.together else 1, get_context("spawn")) as pool:
        runs = {name: pool.submit(run_arm, made[name](), arguments.minutes, patients, scratch / name) for name in made}
        print(table({name: run.result() for name, run in runs.items()}))
