"""Overlapping structures as one label a voxel: a consecutive code for each combination of structures."""

from collections.abc import Iterable, Mapping
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Box, Grid, bounding_box, box_between
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol

Combination = tuple[str, ...]
MAX_CODES = 30_000  # nnU-Net holds labels as 16-bit signed integers


def code_table(protocol: Protocol, seen: Iterable[Iterable[str]] = ()) -> tuple[Combination, ...]:
    """For each label value, from 0 for the background, the structures that it stands for.

    Codes 1 to n are the n structures, each with the unions that contain it, so no two regions are equal. The declared
    overlaps follow (by twos, and by threes where all three may meet), and then the other combinations in `seen`.
    """
    names = protocol.names
    parts = {name: protocol.parts(name) for name in names}
    carried = {name: {name} | {union for union in names if name in parts[union]} for name in names}

    def closed(members: Iterable[str]) -> Combination:
        present = {name for member in members for name in carried[member]}
        return tuple(name for name in names if name in present)

    meets: dict[str, set[str]] = {name: set() for name in names}
    for spec in protocol.learnt:
        for first in (spec.name, *parts[spec.name]):
            for second in (name for other in spec.overlaps for name in (other, *parts[other])):
                meets[first].add(second)
                meets[second].add(first)
    twos = [(a, b) for a, b in combinations(names, 2) if b in meets[a]]
    threes = ((a, b, c) for a, b in twos for c in names[names.index(b) + 1 :] if c in meets[a] and c in meets[b])
    table: dict[Combination, None] = {}
    for group in ([()], zip(names), twos, threes, sorted(map(closed, seen))):
        for members in group:
            table[closed(members)] = None
            if len(table) > MAX_CODES:
                raise InputError(
                    f"The structures of the protocol {protocol.name} overlap in more than {MAX_CODES} ways, which "
                    "nnU-Net's labels cannot hold. Declare fewer overlaps, or divide the protocol."
                )
    return tuple(table)


def combine(masks: Mapping[str, Mask]) -> tuple[NDArray[np.uint32], Box, list[Combination]]:
    """Number the combinations of masks that share a grid and are not empty.

    Returns:
        Labels for the box around the masks, that box, and the structures that each label stands for, 0 for none.
    """
    if not masks:
        return np.zeros((0, 0, 0), dtype=np.uint32), box_between((0, 0, 0), (0, 0, 0)), [()]
    start = np.min([mask.start for mask in masks.values()], axis=0)
    stop = np.max([np.add(mask.start, mask.voxels.shape) for mask in masks.values()], axis=0)
    labels = np.zeros(stop - start, dtype=np.uint32)
    table: list[Combination] = [()]
    for name, mask in masks.items():
        view = labels[box_between(mask.start - start, mask.start - start + mask.voxels.shape)]
        before = view[mask.voxels]
        met = np.flatnonzero(np.bincount(before))
        after = np.zeros(len(table), dtype=np.uint32)
        after[met] = len(table) + np.arange(len(met))
        view[mask.voxels] = after[before]
        table += [(*table[label], name) for label in met]
    used = np.union1d(0, np.flatnonzero(np.bincount(labels[labels != 0])))
    consecutive = np.zeros(len(table), dtype=np.uint32)
    consecutive[used] = np.arange(len(used))
    return consecutive[labels], box_between(start, stop), [table[label] for label in used]


def recode(labels: NDArray, box: Box, table: Iterable[Combination], grid: Grid, info: DatasetInfo) -> Volume:
    """What `combine` gave, on the whole grid and in a dataset's codes, less structures that the dataset lacks."""
    protocol = info.protocol
    codes = {members: code for code, members in enumerate(info.codes)}
    contents = {name: {name, *protocol.parts(name)} for name in protocol.names}
    values = [codes[tuple(n for n in contents if not contents[n].isdisjoint(members))] for members in table]
    array = np.zeros(grid.shape, dtype=np.min_scalar_type(len(codes)))
    array[box] = np.array(values, dtype=array.dtype)[labels]
    return Volume(array, grid)


def decode(labels: Volume, info: DatasetInfo) -> dict[str, Mask]:
    """The mask of every learnt structure, empty ones included, from labels in this dataset's codes."""
    box = bounding_box(labels.array)
    values = labels.array[box]
    if values.size:
        whole = values.dtype.kind != "f" or np.array_equal(values, np.round(values))
        if not whole or values.min() < 0 or values.max() >= len(info.codes):
            raise InputError(
                f"The labels run from {values.min()} to {values.max()}, but the codes of {info.protocol.name} are the "
                f"whole numbers from 0 to {len(info.codes) - 1}. Use the dataset.json of the model that made them, "
                "and never interpolate labels."
            )
    values = values.astype(np.min_scalar_type(len(info.codes)), copy=False)
    start = [part.start for part in box]
    return {
        name: Mask.from_array(np.array([name in members for members in info.codes])[values], labels.grid, start)
        for name in info.protocol.names
    }
