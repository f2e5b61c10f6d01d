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

    None unless every structure lies on the midline, or opposite a twin that looks like it. Names alone would miss a
    liver, or a pair whose sides are spelt in an unknown way.
    """
    twins = dict(protocol.pairs) | {right: left for left, right in protocol.pairs}
    offsets: dict[str, list[float]] = {}
    intensities: dict[str, list[float]] = {}
    for case in cases:
        image, _ = case.arrays()
        for name, locations in case.summary.locations.items():
            z, y, x = np.transpose(locations)
            offsets.setdefault(name, []).append((x.mean() - (image.shape[2] - 1) / 2) * column_mm)
            intensities.setdefault(name, []).extend(image[z, y, x].tolist())

    def mirrors_well(name: str) -> bool:
        twin = twins.get(name, name)
        is_lone = bool(protocol[name].side) and name not in twins
        if is_lone or twin not in names or name not in offsets or twin not in offsets:
            return False
        lies_opposite = abs(np.median(offsets[name]) + np.median(offsets[twin])) / 2 <= TOLERANCE_MM
        contrast = abs(np.mean(intensities[name]) - np.mean(intensities[twin]))
        looks_alike = contrast <= np.std(intensities[name]) + np.std(intensities[twin])
        return bool(lies_opposite and looks_alike)

    if not all(map(mirrors_well, names)):
        return None
    return [names.index(twins.get(name, name)) for name in names]
