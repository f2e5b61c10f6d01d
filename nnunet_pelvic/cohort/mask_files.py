"""Files that hold one mask, and 3D Slicer's segmentations, which hold several."""

import re
from pathlib import Path

import numpy as np

from nnunet_pelvic.case import Color, Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.image_files import read_as_stored, read_image_header, read_layers
from nnunet_pelvic.geometry.volume import Mask

SEGMENT_KEY = re.compile(r"Segment(\d+)_(\w+)")


def read_mask(file: Path) -> Mask:
    """The voxels of a file that has 0 and one other value."""
    stored = read_as_stored(file)
    mask = Mask.from_array(stored.array, stored.grid)
    values = stored.array[mask.box][mask.voxels]
    if not np.isfinite(values).all():
        raise InputError(f"{file} has voxels that are not numbers. Export it again.")
    if values.size and not 0 < values.min() == values.max():
        raise InputError(
            f"{file} is not a mask: besides 0 it has values from {values.min():g} to {values.max():g}, as a label map "
            "or an image does. Save each structure as a file of 0 and 1, named after it, and the CT as ct.nii.gz in "
            "Hounsfield units."
        )
    return mask.reoriented()


def segments_of(file: Path) -> list[dict[str, str]]:
    """What the header says of each of Slicer's segments; nothing for any other file."""
    segments: dict[int, dict[str, str]] = {}
    if file.suffix.lower() in (".nrrd", ".nhdr"):
        for key, value in read_image_header(file).texts.items():
            match = SEGMENT_KEY.fullmatch(key)
            if match:
                segments.setdefault(int(match[1]), {})[match[2]] = value
    return [segments[number] for number in sorted(segments)]


def read_segments(file: Path) -> list[Structure]:
    """Segments that overlap lie in different layers. Before Slicer 4.11 each had its own, and no label value."""
    layers = read_layers(file)
    structures = []
    for number, segment in enumerate(segments_of(file)):
        try:
            layer = layers[int(segment.get("Layer", number if len(layers) > 1 else 0))]
            voxels = layer.array == int(segment["LabelValue"]) if "LabelValue" in segment else layer.array
            structures.append(Structure(segment["Name"], Mask.from_array(voxels, layer.grid), _color(segment)))
        except (ValueError, LookupError) as error:
            raise InputError(
                f"{file} does not say which voxels or name its segment {number} has. Save each segment as a file."
            ) from error
    return structures


def _color(segment: dict[str, str]) -> Color | None:
    if "Color" not in segment:
        return None
    red, green, blue = (round(255 * min(max(float(share), 0), 1)) for share in segment["Color"].split())
    return red, green, blue
