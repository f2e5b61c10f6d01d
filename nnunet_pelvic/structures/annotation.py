"""On which slices a structure's contours can be believed."""

import math
from collections.abc import Collection, Mapping

from nnunet_pelvic.structures.protocol import Protocol

Range = tuple[float, float]
EVERYWHERE: Range = (-math.inf, math.inf)
NOWHERE: Range = (math.inf, -math.inf)


def annotated_ranges(
    protocol: Protocol, extents: Mapping[str, tuple[int, int]], unknown: Collection[str]
) -> dict[str, Range]:
    """The first and last slice on which each structure is known, both included.

    Args:
        extents: The first and last slice, counted towards the head, of each structure that has voxels.
        unknown: The structures that were not contoured.
    """

    def known(name: str) -> Range:
        spec = protocol[name]
        if name in unknown or (spec.open_ends and name not in extents):
            return NOWHERE
        first = extents[name][0] if "inferior" in spec.open_ends else -math.inf
        last = extents[name][1] if "superior" in spec.open_ends else math.inf
        # Past the open end of one part, a union lacks that part, however far the others go.
        parts = [known(part) for part in spec.union_of if part in extents and part not in unknown]
        return max([first, *(part[0] for part in parts)]), min([last, *(part[1] for part in parts)])

    return {name: known(name) for name in protocol.names}
