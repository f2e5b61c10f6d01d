"""Splits a large cohort over a Slurm array."""

import math
from functools import partial
from pathlib import Path

from nnunet_pelvic.cluster import Slurm, run_on_slurm
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.inference.contour import Options, Result, contour, find_scans
from nnunet_pelvic.inference.loading import load_model

CASES_A_JOB = 20


def contour_on_slurm(
    source: Path, model: Path, output: Path, options: Options, slurm: Slurm, *, overwrite: bool = False
) -> list[Result]:
    """As `contour`, in jobs of up to `CASES_A_JOB` cases. They ask for a GPU unless the options' device is "cpu"."""
    load_model(model, folds=options.folds)  # so that a bad model fails here, and not in every job
    names = [scan.name for scan in find_scans(source, options)]
    count = math.ceil(len(names) / CASES_A_JOB)
    paths = source.absolute(), model.absolute(), output.absolute()
    jobs = [partial(_share, *paths, options, names[index::count], overwrite) for index in range(count)]
    shares = run_on_slurm(jobs, output.absolute() / ".slurm", slurm, gpu=options.device != "cpu")
    return sorted((result for share in shares for result in share), key=lambda result: result.case)


def _share(
    source: Path, model: Path, output: Path, options: Options, names: list[str], overwrite: bool
) -> list[Result]:
    try:
        return contour(source, model, output, options, only=names, overwrite=overwrite)
    except InputError as error:
        return [Result(name, error=str(error)) for name in names]
