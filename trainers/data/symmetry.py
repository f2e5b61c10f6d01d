"""Whether a mirrored patient is a plausible patient, once left and right labels have changed places."""

from collections.abc import Sequence

import numpy as np

from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.trainers.data.cases import TrainingCase

TOLERANCE_MM = 10.0


def mirror_twins(
    protocol: Protocol, names: Sequence[str], cases: Sequence[TrainingCase], column_mm: float
) -> list[int] | None:
    """For each of `names`, the index of the structure that it becomes in a mirror.

    None unless every structure lies on the midline or opposite its twin. Names alone would miss a liver, or a pair
    whose sides are spelt in an unknown way.
    """
    twins = dict(protocol.pairs) | {right: left for left, right in protocol.pairs}
    middles = [(case.arrays()[0].shape[2] - 1) / 2 for case in cases]
    offsets = {}
    for name in names:
        seen = [
            np.mean(case.summary.locations[name], axis=0)[2] - middle
            for case, middle in zip(cases, middles, strict=True)
            if name in case.summary.locations
        ]
        offsets[name] = np.median(seen) * column_mm if seen else np.nan
    for name in names:
        lone = protocol[name].side and name not in twins
        if lone or not abs(offsets[name] + offsets.get(twins.get(name, name), np.nan)) / 2 <= TOLERANCE_MM:
            return None
    return [names.index(twins.get(name, name)) for name in names]
