"""One pass over a raw dataset, for all that the planner needs to know."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic import paths
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.work import every

HU_LEVELS = np.arange(-2048, 8192)


@dataclass(frozen=True)
class Survey:
    """Each ``(cases, 3)`` array is in array order.

    Attributes:
        body_mm: The size of the box around the body.
        organs_mm: The size of the box around all structures.
        refined_mm: The size of the box around the refined structures; zero without any.
        histogram: How many foreground voxels of all cases have each of `HU_LEVELS`.
    """

    spacings: NDArray
    shapes: NDArray
    body_mm: NDArray
    organs_mm: NDArray
    refined_mm: NDArray
    histogram: NDArray

    def percentile(self, percent: float) -> float:
        rank = max(1.0, self.histogram.sum() * percent / 100)
        return float(HU_LEVELS[np.searchsorted(np.cumsum(self.histogram), rank)])

    def intensities(self) -> dict[str, float]:
        """Foreground statistics under nnU-Net's names."""
        mean = np.average(HU_LEVELS, weights=self.histogram)
        deviation = np.sqrt(np.average((HU_LEVELS - mean) ** 2, weights=self.histogram))
        ranks = {"min": 0, "percentile_00_5": 0.5, "median": 50, "percentile_99_5": 99.5, "max": 100}
        return {"mean": float(mean), "std": max(float(deviation), 1.0)} | {
            k: self.percentile(p) for k, p in ranks.items()
        }

    def fingerprint(self) -> dict[str, Any]:
        """nnU-Net's ``dataset_fingerprint.json``. Its crop removes only exact zeros, so CTs keep their shapes."""
        return {
            "spacings": self.spacings.tolist(),
            "shapes_after_crop": self.shapes.tolist(),
            "foreground_intensity_properties_per_channel": {"0": self.intensities()},
            "median_relative_size_after_cropping": 1.0,
        }


def refined_codes(info: DatasetInfo) -> list[int]:
    names = info.protocol.refine.structures if info.protocol.refine else ()
    return sorted({code for name in names for code in info.region(name)})


def survey_dataset(folder: Path, info: DatasetInfo) -> Survey:
    def measure(case: str) -> tuple[Any, ...]:
        ct = read_volume(folder / paths.image_file(case))
        labels = read_volume(folder / paths.label_file(case)).array
        organs = Mask.from_array(labels, ct.grid)
        refined = Mask.from_array(np.isin(labels[organs.box], refined_codes(info)), ct.grid, organs.start)
        levels = np.clip(np.round(ct.array[organs.box][organs.voxels]), HU_LEVELS[0], HU_LEVELS[-1]).astype(int)
        sizes = (np.multiply(mask.voxels.shape, ct.grid.spacing) for mask in (body_mask(ct), organs, refined))
        return ct.grid.spacing, ct.grid.shape, *sizes, np.bincount(levels - HU_LEVELS[0], minlength=len(HU_LEVELS))

    rows = every(measure, list(info.cases), "Surveying")
    spacings, shapes, body, organs, refined, histograms = map(np.array, zip(*rows, strict=True))
    return Survey(spacings, shapes, body, organs, refined, histograms.sum(axis=0))
