"""Joins holes to the contour around them, for planning systems that do not subtract nested contours."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from nnunet_pelvic.geometry.trace import Ring


def join_holes(rings: Sequence[Ring]) -> list[Ring]:
    """The same region of one slice, with each hole joined on by a channel of no width. Rings must not cross.

    A channel runs along a row from a hole's top corner to the first edge that it meets. That edge belongs to the
    outer ring or to a hole that begins earlier, so channels cross nothing and always lead to the outer ring.
    """
    if len(rings) < 2:
        return list(rings)
    rings = [np.round(ring, 6) for ring in rings]  # so that the ends of a level edge are exactly level
    begins = np.concatenate(rings)
    ends = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
    lengths = [len(ring) for ring in rings]
    owners, firsts = np.repeat(np.arange(len(rings)), lengths), np.cumsum([0, *lengths])
    tops = [int(np.lexsort(ring.T[::-1])[0]) for ring in rings]

    # For each ring, what is spliced in: (position along the ring, points). Later rings are finished first.
    splices: dict[int, list[tuple[float, Ring]]] = defaultdict(list)
    outer = []
    for number in sorted(range(len(rings)), key=lambda n: tuple(rings[n][tops[n]]), reverse=True):
        row, column = rings[number][tops[number]]
        edges = np.flatnonzero(((begins[:, 0] <= row) != (ends[:, 0] <= row)) & (owners != number))
        rises, runs = (ends[edges] - begins[edges]).T
        along = (row - begins[edges, 0]) / rises
        crossings = begins[edges, 1] + along * runs
        before = np.flatnonzero(crossings < column)
        ring = _spliced(rings[number], splices.pop(number, []), tops[number])
        if len(before) % 2 == 0:
            outer.append(ring)
            continue
        # Of two edges that leave one corner, the nearer is the one that leans towards the hole.
        hit = before[np.argmax((crossings + 1e-9 * runs / rises)[before])]
        edge, mouth = edges[hit], np.array([[row, crossings[hit]]])
        loop = np.concatenate([mouth, ring, ring[:1], mouth])
        # The hole must run against the edge that it is joined to, or its area would be added.
        if (_signed_area(ring) > 0) != (rises[hit] < 0):
            loop = loop[::-1]
        owner = int(owners[edge])
        splices[owner].append((edge - firsts[owner] + min(along[hit], 1 - 1e-9), loop))
    return outer[::-1]


def _spliced(ring: Ring, splices: list[tuple[float, Ring]], first: int) -> Ring:
    """The ring from its point `first`, with each loop inserted at its position and no point twice in a row."""
    parts, done = [], 0
    ring = np.roll(ring, -first, axis=0)
    for position, loop in sorted(((at - first) % len(ring), n) for n, (at, _) in enumerate(splices)):
        parts += [ring[done : int(position) + 1], splices[loop][1]]
        done = int(position) + 1
    joined = np.concatenate([*parts, ring[done:]])
    return joined[(joined != np.roll(joined, -1, axis=0)).any(axis=1)]


def _signed_area(ring: Ring) -> float:
    return float(ring[:, 0] @ np.roll(ring[:, 1], -1) - ring[:, 1] @ np.roll(ring[:, 0], -1)) / 2
