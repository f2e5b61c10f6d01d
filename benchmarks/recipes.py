"""``python -m benchmarks.recipes DATA SCRATCH``: the default recipe against the paper's, both at the small size.

Each recipe is trained with several seeds, on real head-and-neck patients and on pelvis phantoms, and is scored on
held-out patients as they are, with added noise and tilted. Runs that are finished in SCRATCH are kept.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import datasets
from benchmarks.robustness import CONDITIONS, NOISE_HU, TILT_DEGREES, read_cases, write_conditions
from benchmarks.variants import lasting, mean_dsc, score
from nnunet_pelvic import paths
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.files import write_json
from nnunet_pelvic.inference.contour import Options
from nnunet_pelvic.model.plans import CONFIGURATION, Architecture, Plans
from nnunet_pelvic.model.recipe import resolve
from nnunet_pelvic.networks.architecture import describe
from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.trainers.jobs import FoldJob
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.run import Run

HELD_OUT = 25
COHORTS = {"head and neck": 61, "pelvis phantoms": 62}


def make_cohort(cohort: str, data: Path, folder: Path, steps: int, network: str) -> None:
    if cohort == "head and neck":
        protocol = lasting(load_protocol(datasets.PROTOCOLS[network]), steps)
        held_out = convert(datasets.head_neck_patients(data), COHORTS[cohort], protocol, test=HELD_OUT).held_out
        cases = read_cases(held_out)
    else:
        for seed in range(16):
            write_mask_folder(replace(phantom("pelvis", seed), dose=None), folder / "train" / f"phantom_{seed}")
        protocol = load_protocol("pelvis" if network == "pelvic-unet" else "male-pelvis")
        convert(folder / "train", COHORTS[cohort], lasting(protocol, steps))
        cases = [replace(phantom("pelvis", seed), name=f"phantom_{seed}", dose=None) for seed in range(16, 20)]
    write_conditions(cases, folder)


def plans_for(dataset: Dataset, recipe: str) -> Plans:
    """The small size's plans; for the paper's recipe, with its intensities and heads."""
    small = dataset.plan("small")
    if recipe == "full":
        return small
    paper, configuration = dataset.plan("paper"), small.configuration()
    levels = configuration.architecture.arch_kwargs
    sizes = (levels[key] for key in ("features_per_stage", "kernel_sizes", "strides"))
    network = describe(resolve(dataset.info.protocol.recipe, "paper"), *sizes, paper.intensities.padding)
    shrunk = configuration.changed(architecture=Architecture.model_validate(network), data_identifier="PaperSmall_3d")
    return paper.with_configurations({CONFIGURATION: shrunk}).changed(plans_name="PaperSmall")


def prepare(cohort: str, recipes: list[str], data: Path, folder: Path, steps: int, network: str) -> dict[str, Plans]:
    if not (folder / CONDITIONS[-1]).exists():
        make_cohort(cohort, data, folder, steps, network)
    dataset = Dataset(paths.raw_dataset(COHORTS[cohort]))
    plans = {recipe: plans_for(dataset, recipe) for recipe in recipes}
    for one in plans.values():
        dataset.preprocess(one)
    return plans


def run_one(
    plans: Plans, seed: int, minutes: float | None, patients: Path, output: Path
) -> dict[str, dict[str, float]]:
    """Each condition's mean DSC, by structure."""
    if not (output / "dsc.json").exists():
        torch.manual_seed(seed)
        run = Run(model=output / "model", seconds=minutes and 60 * minutes)
        FoldJob(plans, paths.root("nnUNet_preprocessed") / plans.dataset_name, CONFIGURATION, "all", run=run)()
        scored = {name: score(run.model, patients / name, output / name, Options(force=True)) for name in CONDITIONS}
        write_json(output / "dsc.json", {name: mean_dsc(evaluation) for name, evaluation in scored.items()})
    return json.loads((output / "dsc.json").read_bytes())


def main(arguments: argparse.Namespace) -> None:
    scratch = arguments.scratch.absolute() / f"recipes-{arguments.network}"
    datasets.use_folders_in(scratch)
    steps = dict(zip(COHORTS, arguments.steps, strict=True))
    cohorts = [cohort for cohort in COHORTS if steps[cohort]]
    recipes, runs = ["paper", "full"], {}
    with ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool:
        prepared = {
            cohort: pool.submit(
                prepare, cohort, recipes, arguments.data, scratch / cohort, steps[cohort], arguments.network
            )
            for cohort in cohorts
        }
        for seed, cohort, recipe in product(range(arguments.seeds), cohorts, recipes):
            plans, output = prepared[cohort].result()[recipe], scratch / cohort / f"{recipe}-{seed}"
            run = pool.submit(run_one, plans, seed, arguments.minutes, scratch / cohort, output)
            runs.setdefault((cohort, recipe), []).append(run)
        print(
            f"| Patients | Recipe | Mean DSC of each seed | {NOISE_HU} HU of noise | tilted by {TILT_DEGREES} degrees |"
        )
        print("|---" * 5 + "|")
        for (cohort, recipe), seeds in runs.items():
            plain, *changed = ([fmean(run.result()[name].values()) for run in seeds] for name in CONDITIONS)
            cells = [", ".join(f"{dsc:.3f}" for dsc in plain), *(f"{fmean(x) - fmean(plain):+.3f}" for x in changed)]
            print(f"| {cohort} | {recipe} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--network", choices=datasets.PROTOCOLS, default="pelvic-unet")
    parser.add_argument("--steps", type=int, nargs=2, default=[4000, 1000], help="for the patients, and the phantoms")
    parser.add_argument("--minutes", type=float, help="for each run, in place of the steps")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=1, help="runs at once, which share the cores or a GPU")
    main(parser.parse_args())
