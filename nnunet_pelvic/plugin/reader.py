"""The image reader that our datasets name, so that every stock command sees one orientation."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import IMAGE_SUFFIXES, read_as_stored, write_volume
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.plugin.properties import describe_image


class PelvicIO(BaseReaderWriter):
    """Reads in the canonical orientation, and writes predictions in the orientation of their CT's file."""

    supported_file_endings: ClassVar = list(IMAGE_SUFFIXES)

    def read_images(self, image_fnames: Sequence[str]) -> tuple[NDArray[np.float32], dict[str, Any]]:
        if len(image_fnames) != 1:
            raise InputError(f"{image_fnames[0]} has {len(image_fnames)} channels. Give one CT a case.")
        stored = read_as_stored(Path(image_fnames[0]))
        ct = stored.reoriented()
        properties = describe_image(ct) | {"stored_grid": asdict(stored.grid)}
        return ct.array[None].astype(np.float32), properties

    def read_seg(self, seg_fname: str) -> tuple[NDArray[np.int16], dict[str, Any]]:
        stored = read_as_stored(Path(seg_fname))
        labels = stored.reoriented()
        properties = {"spacing": list(labels.grid.spacing), "stored_grid": asdict(stored.grid)}
        return labels.array[None].astype(np.int16), properties

    def write_seg(self, seg: NDArray, output_fname: str, properties: dict[str, Any]) -> None:
        stored = Grid(**properties["stored_grid"])
        labels = Volume(seg.astype(np.min_scalar_type(int(seg.max()))), stored.reoriented())
        write_volume(labels.reoriented(stored.axes), Path(output_fname))
