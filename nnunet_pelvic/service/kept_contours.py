"""Delivered contours as a file of masks, with no image, header, UID or date."""

import json
from dataclasses import asdict
from io import BytesIO
from pathlib import Path

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.monitoring.delivered import Delivery
from nnunet_pelvic.geometry.grid import Grid, shape3, triple
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.service.disk import write_durably
from nnunet_pelvic.structures.protocol import Protocol

FORMAT_VERSION = 1


def write_contours(path: Path, delivery: Delivery, grid: Grid) -> None:
    """On the CT's own voxels, which is where `evaluate` scores them."""
    masks = {structure.name: structure.shape.on(grid) for structure in delivery.structures}
    about = {
        "format_version": FORMAT_VERSION,
        "grid": asdict(grid),
        "protocol": delivery.protocol and delivery.protocol.model_dump(mode="json", exclude_defaults=True),
        "names": dict(delivery.names),
        "starts": {name: mask.start for name, mask in masks.items()},
    }
    content = BytesIO()
    np.savez_compressed(content, *(mask.voxels for mask in masks.values()), about=json.dumps(about))
    write_durably(path, content.getvalue())


def read_contours(path: Path) -> Delivery:
    with np.load(path) as arrays:
        about = json.loads(arrays["about"].item())
        if about["format_version"] != FORMAT_VERSION:
            raise InputError(f"{path} is from a newer release. Upgrade nnunet-pelvic.")
        grid = _grid(**about["grid"])
        starts = enumerate(about["starts"].items())
        structures = [Structure(name, Mask(arrays[f"arr_{n}"], grid, shape3(start))) for n, (name, start) in starts]
    protocol = Protocol.model_validate(about["protocol"]) if about["protocol"] else None
    return Delivery(structures, grid, protocol, about["names"])


def _grid(shape: list, spacing: list, origin: list, axes: list, uneven: list | None) -> Grid:
    across, down, along = map(triple, axes)
    return Grid(shape3(shape), triple(spacing), triple(origin), (across, down, along), tuple(uneven or ()) or None)
