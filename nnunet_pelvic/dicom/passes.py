"""Acquisitions of one series whose slices fall between each other's, and so must never make up one stack."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.dicom.gaps import WIDE_GAP
from nnunet_pelvic.dicom.images import Image
from nnunet_pelvic.geometry.contours import MAX_SLAB_MM, SAME_PLANE_MM

ROUNDING_MM = 0.15  # by which the gaps of an even stack may differ, if its positions are rounded
FEWEST_IN_RUN = 4  # slices: fewer may be evenly spaced by chance

Pass = list[int]  # indices of slices, from the feet to the head


def is_even(planes: NDArray) -> bool:
    return bool(np.ptp(np.diff(planes)) <= ROUNDING_MM)


def woven_passes(images: Sequence[Image], planes: NDArray) -> list[tuple[Pass, Pass]]:
    """Pairs of passes that overlap, by the first evidence that shows any. `planes` are their heights, in order."""
    if len(images) < FEWEST_IN_RUN:
        return []
    thickness = max(image.thickness or 0 for image in images)
    if thickness and is_even(planes) and np.diff(planes).min() >= thickness - ROUNDING_MM:
        return []  # even slices that do not overlap are one stack, in whatever order they were taken
    for labels in _evidence(images, planes):
        pairs = _overlapping(labels, planes)
        if pairs:
            return pairs
    return []


def _evidence(images: Sequence[Image], planes: NDArray) -> Iterator[Sequence[Hashable]]:
    """Ways to tell each slice's pass: what its header says, then the order of the numbers, then the gaps alone."""
    yield from zip(*(image.acquisition for image in images), strict=True)
    yield _runs(images, planes)
    yield _alternation(images, planes)


def _runs(images: Sequence[Image], planes: NDArray) -> list[int | None]:
    """Slices whose numbers follow each other at an even pace are one run."""
    labels: list[int | None] = [None] * len(images)
    order = sorted(range(len(images)), key=lambda index: (images[index].number or 0, images[index].frame or 0))
    steps = np.diff(planes[order])
    start = 0
    while start < len(steps):
        stop = start + 1
        while stop < len(steps) and abs(steps[stop] - steps[start]) <= ROUNDING_MM:
            stop += 1
        run = order[start : stop + 1]
        if len(run) < FEWEST_IN_RUN:
            start += 1
            continue
        for index in run:
            labels[index] = start
        start = stop + 1
    return labels


def _alternation(images: Sequence[Image], planes: NDArray) -> list[int | None]:
    """Where short and long gaps take turns, and every second slice alone would cover the patient, there are two."""
    labels: list[int | None] = [None] * len(images)
    for start in range(len(images) - 2 * FEWEST_IN_RUN + 1):
        window = range(start, start + 2 * FEWEST_IN_RUN)
        first, second = planes[start + 1 : start + 3] - planes[start : start + 2]
        if abs(first - second) <= ROUNDING_MM:
            continue
        covered = first + second <= (images[start].thickness or np.inf) + ROUNDING_MM
        if covered and np.allclose(np.diff(planes[window]), np.resize([first, second], len(window) - 1), atol=0.02):
            for index in window:
                labels[index] = index % 2
    return labels


def _overlapping(labels: Sequence[Hashable], planes: NDArray) -> list[tuple[Pass, Pass]]:
    passes: defaultdict[Hashable, Pass] = defaultdict(list)
    for index, label in enumerate(labels):
        passes[label].append(index)
    passes.pop(None, None)
    pairs = []
    for label, members in passes.items():
        intruders = Counter(labels[index] for index in _between_neighbours(members, planes))
        pairs += [
            (members, passes[other]) for other, count in intruders.items() if count > 1 and other not in (label, None)
        ]
    return pairs


def _between_neighbours(members: Pass, planes: NDArray) -> Iterator[int]:
    """The slices that lie between neighbouring slices of a pass, and on neither."""
    if len(members) < 3:
        return
    reach = min(WIDE_GAP * np.median(np.diff(planes[members])), MAX_SLAB_MM + ROUNDING_MM)
    for lower, upper in pairwise(members):
        if planes[upper] - planes[lower] > reach:
            continue
        for index in range(lower + 1, upper):
            if planes[lower] + SAME_PLANE_MM < planes[index] < planes[upper] - SAME_PLANE_MM:
                yield index
