"""``python -m benchmarks.monitor DATA MODEL``: how soon `monitor` finds a doubling of edits, and how often it errs.

The spread of the edits from patient to patient is real: that between MODEL, a head-and-neck model, and the clinic's
contours of 14 patients, and that between two observers. Each structure's added path is drawn from the gamma
distribution with its measured mean and spread. Of 200 patients, either none change, or those after the 100th double.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from nnunet_pelvic import contour, monitor
from nnunet_pelvic.evaluation.monitoring import control
from nnunet_pelvic.evaluation.monitoring.charts import ADDED_PATH
from nnunet_pelvic.evaluation.monitoring.result import Monitoring

PATIENTS, WITHIN = 200, 15
CHANGES = (100, 30)  # the patients before the doubling


def signals(values: np.ndarray, limit: float = ADDED_PATH.rise_limit, *, rising: bool = True) -> list[int]:
    _, runs = control.cusum(control.normal_scores(values), limit, rising=rising)
    return [index for run in runs for index in run.signals]


def false_alarms(seeds: int) -> np.ndarray:
    """For each seed, the signals of a structure's charts of added path, surface DSC and confidence, up and down.

    Ranks make this the same for every distribution. The three are drawn apart, so that no two signals are one event.
    """
    counts = []
    for seed in range(seeds):
        path, *others = np.random.default_rng(seed).random((3, PATIENTS))
        strict = [(path, False), *((values, rising) for values in others for rising in (True, False))]
        counts.append(len(signals(path)) + sum(len(signals(v, control.STRICT_LIMIT, rising=r)) for v, r in strict))
    return np.array(counts)


def delays(spread: float, before: int, seeds: int) -> np.ndarray:
    """For each seed, how many doubled patients it took; infinite if the rest of the 200 did not do."""
    found = []
    for seed in range(seeds):
        values = np.random.default_rng(seed).gamma(spread**-2, size=PATIENTS)
        values[before:] *= 2
        found.append(next((index + 1 - before for index in signals(values) if index >= before), np.inf))
    return np.array(found)


def ideal(spread: float, false_alarms: float, seeds: int) -> float:
    """The share found in time by Page's likelihood-ratio CUSUM, which is told both distributions, and errs as often."""
    shape = spread**-2
    values = np.random.default_rng(0).gamma(shape, size=(PATIENTS, seeds))

    def alarms(values: np.ndarray, limit: float) -> np.ndarray:
        totals, found = np.zeros(seeds), []
        for row in values:
            totals = np.maximum(totals + row / 2 - shape * np.log(2), 0)
            found.append(totals > limit)
            totals[found[-1]] = 0
        return np.array(found)

    limit = next(limit for limit in np.arange(1, 9, 0.1) if alarms(values, limit).sum() / seeds <= false_alarms)
    values[CHANGES[0] :] *= 2
    return alarms(values, limit)[CHANGES[0] : CHANGES[0] + WITHIN].any(axis=0).mean()


def spreads(found: Monitoring) -> dict[str, tuple[float, float]]:
    """Each structure's mean added path, and its standard deviation as a share of that."""
    paths = {subject.name: subject.charts["apl_mm"].values for subject in found.subjects if subject.count("apl_mm")}
    return {name: (v.mean(), v.std(ddof=1) / v.mean()) for name, v in paths.items() if v.any()}


def main(data: Path, model: Path, seeds: int, scratch: Path) -> None:
    patients, observers = data / "head-neck-cohort" / "test", data / "two-observers"
    contour(patients, model, scratch)
    sources = {
        "model": monitor(scratch, patients),
        "observers": monitor(observers / "radiographer", observers / "oncologist"),
    }
    counts = false_alarms(seeds)
    print(f"False alarms in {PATIENTS} patients, {seeds} seeds: mean {counts.mean():.2f}; none in ", end="")
    print(f"{np.mean(counts == 0):.1%} of the seeds, at most one in {np.mean(counts <= 1):.1%}.\n")
    headings = "".join(f" Median delay after {before} | Found within {WITHIN} |" for before in CHANGES)
    print(f"| Against | Structure | Mean (mm) | SD / mean |{headings} Ideal |\n|{'---|' * (5 + 2 * len(CHANGES))}")
    for source, found in sources.items():
        for name, (mean, spread) in spreads(found).items():
            runs = [delays(spread, before, seeds) for before in CHANGES]
            cells = "".join(f" {np.median(run):.0f} | {np.mean(run <= WITHIN):.0%} |" for run in runs)
            best = ideal(spread, counts.mean(), seeds)
            print(f"| {source} | {name} | {mean:.0f} | {spread:.2f} |{cells} {best:.0%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--seeds", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, arguments.model, arguments.seeds, Path(folder))
