"""From a CT to structures on its own slices, and how far to trust them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import box_between
from nnunet_pelvic.geometry.trace import trace
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.quality import (
    Quality,
    assess_scan,
    assess_structure,
    other_site_by_organs,
    other_site_by_shape,
)
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.tiling import FLOOR_LOGIT, Placed

CUT_MARGIN_MM = 20.0
CT_AIR_HU = -300  # every CT has voxels below it; MR and PET have none


@dataclass(frozen=True)
class Delineation:
    """`structures` are in the protocol's order; one that was not found is there, and empty."""

    structures: tuple[Structure, ...]
    masks: dict[str, Mask]
    quality: Quality


def delineate(
    ct: Volume,
    segmenter: Segmenter,
    *,
    smooth: bool = True,
    position: str | None = None,
    target: Mask | None = None,
    force: bool = False,
) -> Delineation:
    """Args:
    ct: In HU, in the canonical orientation.
    smooth: Whether structures get sub-voxel contours, traced from the logits, in place of masks.
    position: DICOM's Patient Position, if known.
    target: Structures whose top is an open end are cut 2 cm above it.
    force: Whether to contour a scan that seems to be of another body site.
    """
    model, body = segmenter.model, _body(ct)
    protocol, flags = model.protocol, assess_scan(ct, body, position, segmenter)

    def refuse(reason: str | None) -> None:
        if reason and not force:
            raise InputError(
                f"The scan does not seem to show the body site of the model {protocol.name}: {reason}. "
                "Use the model for its site, or pass --force."
            )
        flags.extend([("other_site", f"The scan may show another body site: {reason}.")] if reason else [])

    refuse(other_site_by_shape(body, model))
    parts = {part for spec in protocol.structures for part in spec.union_of}
    kept: dict[str, Placed | None] = {}
    shapes: dict[str, Contours | Mask] = {}
    masks, assessed = {}, {}
    for finding in segmenter(ct, body):
        spec = protocol[finding.name]
        placed = _maximum(
            [finding.field.on(ct.grid) if finding.field else None, *(kept[part] for part in spec.union_of)], ct
        )
        if spec.name in parts:
            kept[spec.name] = placed
        cut = target is not None and "superior" in spec.open_ends
        shapes[spec.name] = mask = Mask.from_array(np.zeros((0, 0, 0)), ct.grid)
        if placed:
            logits, start = placed
            if target is not None and cut:
                above = ct.grid.planes > ct.grid.planes[target.box[0].stop - 1] + CUT_MARGIN_MM + 1e-3
                above = above[start[0] : start[0] + len(logits.array), None, None]
                logits = Volume(np.where(above, np.float32(FLOOR_LOGIT), logits.array), logits.grid)
            mask = Mask.from_array(logits.array > 0, ct.grid, start)
            shapes[spec.name] = trace(logits) if smooth else mask
        masks[spec.name] = mask
        assessed[spec.name] = assess_structure(finding, mask, body, model, cut=cut)
    refuse(other_site_by_organs(masks, model))
    structures = tuple(spec.with_shape(body if spec.outline else shapes[spec.name]) for spec in protocol.structures)
    quality = Quality.of(model, flags, {name: assessed[name] for name in protocol.names})
    return Delineation(structures, {name: masks[name] for name in protocol.names}, quality)


def _body(ct: Volume) -> Mask:
    lowest = ct.array.min()
    if not np.isfinite(lowest) or lowest > CT_AIR_HU:
        raise InputError(f"The image is not a CT in Hounsfield units: its lowest value is {lowest:g}. Give the CT.")
    body = body_mask(ct)
    if body.empty:
        raise InputError("The image shows no patient: it is all air. Give the planning CT.")
    return body


def _maximum(fields: Sequence[Placed | None], ct: Volume) -> Placed | None:
    """This is what makes a union contain its parts."""
    present = [placed for placed in fields if placed]
    if len(present) < 2:
        return present[0] if present else None
    low = np.min([start for _, start in present], axis=0)
    high = np.max([np.add(start, logits.grid.shape) for logits, start in present], axis=0)
    result = np.full(high - low, FLOOR_LOGIT, np.float32)
    for logits, start in present:
        view = result[box_between(start - low, start - low + logits.grid.shape)]
        np.maximum(view, logits.array, out=view)
    return Volume(result, ct.grid.crop(box_between(low, high))), low.tolist()
