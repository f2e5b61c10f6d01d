"""Splits a large cohort over a Slurm array."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nnunet_pelvic.cluster import Slurm, require_slurm, run_on_slurm
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import check_folder
from nnunet_pelvic.inference.contour import (
    CONTENTS,
    Options,
    Result,
    contour,
    find_scans,
    load_models,
    require_sources_somewhere,
)
from nnunet_pelvic.model.totalsegmentator import variant_named
from nnunet_pelvic.structures.template import Template

log = logging.getLogger(__name__)

CASES_A_JOB = 20


def contour_on_slurm(
    source: Path, models: Sequence[Path], output: Path, options: Options, slurm: Slurm, *, overwrite: bool = False
) -> list[Result]:
    """As `contour`, in jobs of up to `CASES_A_JOB` cases. They ask for a GPU unless the options' device is "cpu"."""
    source, output = source.absolute(), output.absolute()
    models = [model if variant_named(model) else model.absolute() for model in models]
    options = replace(
        options.checked(), device=options.device or "cuda"
    )  # so that no job falls back to a CPU unnoticed
    logs = output / ".slurm"
    require_slurm(logs)
    loaded = load_models(models, options)  # so that a bad model or template fails here, and not in every job
    scans = find_scans(source, options)
    if isinstance(options.template, Template):
        require_sources_somewhere(options.template, loaded, scans)
    names, results = [], []
    for scan in scans:
        try:
            check_folder(output / scan.name, CONTENTS, inputs=scan.files(), overwrite=overwrite)
            names.append(scan.name)
        except InputError as error:
            results.append(Result(scan.name, error=str(error)))
    if count := math.ceil(len(names) / CASES_A_JOB):
        jobs = [partial(_share, source, models, output, options, names[index::count]) for index in range(count)]
        shares = run_on_slurm(jobs, logs, slurm, gpu=options.device != "cpu")
        results += [result for share in shares for result in share]
        shutil.rmtree(logs, ignore_errors=True)
    results.sort(key=lambda result: result.case)
    for result in results:
        if result.quality:
            log.info("%s", "\n  ".join([f"{result.case}: contoured", *result.quality.remarks]))
    return results


def _share(source: Path, models: list[Path], output: Path, options: Options, names: list[str]) -> list[Result]:
    """The folders were free when the job was submitted, so a job that Slurm restarts may replace its own work."""
    logging.getLogger("nnunet_pelvic").setLevel(logging.ERROR)  # the submitter has shown these, and they name cases
    try:
        done = {result.case: result for result in contour(source, models, output, options, only=names, overwrite=True)}
    except InputError as error:
        return [Result(name, error=str(error) or f"{source} has changed. Run this again.") for name in names]
    return [done.get(name) or Result(name, error=f"{name} is no longer in {source}. Put it back.") for name in names]
