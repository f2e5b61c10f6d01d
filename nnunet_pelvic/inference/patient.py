"""One patient's CT, with what every model needs to know of it, worked out once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.case import Sex
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.tissues import Tissues, tissues
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.open_ends import Target

FIELD_EDGE_MM = 3.0  # a structure this near to what was not scanned may go on there
COMPARED_SLICES = 16


@dataclass(frozen=True, eq=False)
class Patient:
    """Attributes:
    ct: In HU, in the canonical orientation.
    position: DICOM's Patient Position, if known.
    """

    ct: Volume
    position: str | None = None
    sex: Sex | None = None
    target: Target | None = None

    @cached_property
    def body(self) -> Mask:
        body = body_mask(self.ct)
        if body.empty:
            raise InputError("The image shows no patient: it is all air. Give the planning CT.")
        return body

    @cached_property
    def tissues(self) -> Tissues:
        return tissues(self.ct, self.body)

    @cached_property
    def field_edge(self) -> NDArray[np.bool_]:
        """The pixels at or beside the edge of the field of view, which may be the image's, or a circle inside it.

        Outside the field, a scanner writes one value on every slice.
        """
        from scipy.ndimage import maximum_filter

        body, grid = self.body, self.ct.grid
        some = self.ct.array[body.box[0]][:: max(len(body.voxels) // COMPARED_SLICES, 1)]
        unscanned = some.min(axis=0) == some.max(axis=0)
        unscanned[body.box[1:]] &= ~body.voxels.any(axis=0)
        reach = np.maximum(np.round(FIELD_EDGE_MM / np.array(grid.spacing[1:])), 1).astype(int)
        return maximum_filter(unscanned, 2 * reach + 1, mode="constant", cval=True)
