"""The reference's dose in the reference's and the predicted structures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from nnunet_pelvic.cohort.find import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.alignment import Aligned, Roi
from nnunet_pelvic.evaluation.dvh import Dvh, Index, compute_dvh, dvh_row, parse_indices
from nnunet_pelvic.evaluation.dvh.reference import cross_check, find_reference, read_reference_dvhs
from nnunet_pelvic.evaluation.results import Dose, Score
from nnunet_pelvic.geometry.volume import Mask, Volume

CURVE_POINTS = 200
UNTESTED = ("Dmin", "Dmax", "D98", "D50", "D2", "D2cc")


@dataclass(frozen=True)
class DoseScorer:
    """Attributes:
    tested: The paper's indices, D95, D5 and any new ones of the user's, which are tested and shown in the report.
    planned: For a case's name, the planning system's own DVHs of its reference structures.
    """

    indices: Sequence[Index]
    tested: Sequence[Index]
    planned: dict[str, dict[str, Dvh]]

    @classmethod
    def from_options(cls, extra: Sequence[str], tps_dvh: Path | None, sources: Sequence[CaseSource]) -> Self:
        indices = parse_indices(extra)
        tested = [index for index in indices if index not in map(Index.parse, UNTESTED)]
        return cls(indices, tested, _read_planned(tps_dvh, sources) if tps_dvh else {})

    def __call__(self, source: CaseSource, aligned: Aligned, scores: list[Score]) -> list[Score]:
        """`scores`, with their doses if the case has one."""
        dose = source.dose()
        if dose is None:
            return scores
        planned = self.planned.get(source.name)
        aligned = _like_with_like(aligned)
        assumed = source.dose_assumption()
        reference = {key: self._dose(roi, dose, assumed, aligned, planned) for key, roi in aligned.reference.items()}
        dosed = []
        for score in scores:
            roi = aligned.predicted[score.model].get(score.structure)
            predicted = self._dose(roi, dose, assumed, aligned) if roi else None
            dosed.append(replace(score, reference_dose=reference.get(score.structure), prediction_dose=predicted))
        return dosed

    def _dose(
        self, roi: Roi, dose: Volume, assumed: str, aligned: Aligned, planned: dict[str, Dvh] | None = None
    ) -> Dose:
        dvh = compute_dvh(roi.shape, dose, scan=aligned.grid)
        row = dvh_row(roi.name, dvh.assuming(assumed), self.indices)
        if planned:
            row |= cross_check(dvh, find_reference(roi.written, planned), self.indices)
        if not dvh.covered:
            return Dose(row, None)
        # Even steps of volume too, or a hot spot beside a source would leave the rest of the curve a few points.
        steps = np.linspace(0, 1, CURVE_POINTS // 2)
        gray = np.union1d(steps * dvh.dose_gy[-1], np.interp(-100 * steps, -dvh.cumulative_pct, dvh.dose_gy))
        return Dose(row, np.array([gray, np.interp(gray, dvh.dose_gy, dvh.cumulative_pct)], dtype=np.float32))


def _like_with_like(aligned: Aligned) -> Aligned:
    """Where one side is a mask, use masks for all: a paired test would take the formats' difference for the model's."""
    sides = [aligned.reference, *aligned.predicted.values()]
    voxels = {key for rois in sides for key, roi in rois.items() if isinstance(roi.shape, Mask)}
    reference, *predicted = (
        {key: replace(roi, shape=roi.mask) if key in voxels else roi for key, roi in rois.items()} for rois in sides
    )
    return replace(aligned, reference=reference, predicted=dict(zip(aligned.predicted, predicted, strict=True)))


def _read_planned(path: Path, sources: Sequence[CaseSource]) -> dict[str, dict[str, Dvh]]:
    """The planning system's DVHs: one case's text export or RTDOSE, or a folder of them named after the cases."""
    if path.is_dir():
        named = {file.stem.casefold(): file for file in path.iterdir()}
        files = {source: named[source.name.casefold()] for source in sources if source.name.casefold() in named}
    else:
        files = {sources[0]: path} if len(sources) == 1 else {}
    if not files:
        raise InputError(f"{path} belongs to no case. Give a folder with a file for each case, named after the case.")
    return {source.name: read_reference_dvhs(file, source.structure_set_file()) for source, file in files.items()}
