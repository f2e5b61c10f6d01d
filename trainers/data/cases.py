"""Preprocessed cases, unpacked once into files that can be cropped without decompressing anything."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.files import new_file
from nnunet_pelvic.geometry.grid import Shape
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.model.profile import Measurement, measure
from nnunet_pelvic.plugin.properties import body_of, preprocessed_grid
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.annotation import annotated_ranges, skipped_on
from nnunet_pelvic.structures.codes import decode
from nnunet_pelvic.structures.dataset_info import CaseInfo, DatasetInfo

LOCATIONS = 500  # voxels of each structure that patches are centred near


class Summary(Table):
    """Attributes:
    ranges: The first and last slice on which each structure is known; the last comes first if there is none.
    skipped: Slices within those ranges on which it is not known either.
    """

    measurements: dict[str, Measurement]
    ranges: dict[str, tuple[float, float]]
    skipped: dict[str, list[int]]
    locations: dict[str, list[Shape]]


@dataclass(frozen=True)
class TrainingCase:
    """An image and its *states*, on canonical axes.

    A voxel's state is 1 + its overlap code, plus the number of codes if it is inside the body. 0 is left for padding.

    Attributes:
        beliefs: For a student, a file of its teacher's probabilities ``(structures, z, y, x)``, in 255ths.
    """

    stem: Path
    summary: Summary
    beliefs: Path | None = None

    def arrays(self) -> tuple[NDArray, NDArray]:
        image, states = (np.load(f"{self.stem}_{part}.npy", mmap_mode="r") for part in ("image", "states"))
        return image, states

    @classmethod
    def read(cls, stem: Path) -> Self | None:
        file = Path(f"{stem}.json")
        return cls(stem, Summary.model_validate_json(file.read_bytes())) if file.exists() else None

    @classmethod
    def write(cls, stem: Path, image: Volume, codes: NDArray, body: Mask, info: DatasetInfo, case: CaseInfo) -> Self:
        """`body` is on the grid of the original CT. Several processes may write the same case at once."""
        inside = body.on(image.grid)
        decoded = decode(Volume(codes, image.grid), info)
        masks = {name: mask for name, mask in decoded.items() if name not in case.unknown}
        drawn = [name for name, mask in masks.items() if not mask.empty]
        measurements = {name: measure(info.protocol[name], masks, inside) for name in drawn}
        extents = {name: measurement.slices for name, measurement in measurements.items()}
        ranges = annotated_ranges(info.protocol, extents, case.unknown, case.absent)
        random = np.random.default_rng(0)
        locations = {}
        for name in measurements:
            voxels = random.choice(np.flatnonzero(masks[name].voxels), LOCATIONS)
            locations[name] = (
                np.transpose(np.unravel_index(voxels, masks[name].voxels.shape)) + masks[name].start
            ).tolist()
        summary = Summary(
            measurements=measurements,
            ranges={name: np.clip(known, -1, len(codes)).tolist() for name, known in ranges.items()},
            skipped=skipped_on(case, body.grid, image.grid),
            locations=locations,
        )
        states: NDArray = codes.astype(np.uint8 if len(info.codes) < 128 else np.int16) + 1
        states[inside.box][inside.voxels] += len(info.codes)
        for part, array in (("image", image.array.astype(np.float16)), ("states", states)):
            with new_file(Path(f"{stem}_{part}.npy"), overwrite=True) as partial:
                np.save(partial, np.ascontiguousarray(array))
        with new_file(Path(f"{stem}.json"), overwrite=True) as partial:
            partial.write_text(summary.model_dump_json(), encoding="utf-8")
        return cls(stem, summary)


def canonical_image(data: Any, properties: Mapping[str, Any], backward: Sequence[int]) -> tuple[Volume, Mask]:
    """A case of nnU-Net's preprocessed dataset on canonical axes, and its body outline on the original grid."""
    body = body_of(properties)
    return Volume(data[0].transpose(backward), preprocessed_grid(body.grid, properties, data.shape[1:], backward)), body


def unpack(dataset: Any, name: str, info: DatasetInfo, backward: Sequence[int]) -> TrainingCase:
    """The files lie inside the preprocessed folder, so preprocessing again removes them."""
    stem = Path(dataset.source_folder, "unpacked-2", name)
    if case := TrainingCase.read(stem):
        return case
    data, seg, _, properties = dataset.load_case(name)
    image, body = canonical_image(data, properties, backward)
    codes = np.maximum(seg[0].transpose(backward), 0)  # nnU-Net marks what its own crop left out with -1
    return TrainingCase.write(stem, image, codes, body, info, info.cases[name])
