"""Masks to RTSTRUCT in process, beside rt-utils. Both start from whole arrays in memory and the CT's folder."""

from pathlib import Path

import numpy as np

from benchmarks.timing import Row, time_call
from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.volume import Mask


def run(data: Path, scratch: Path) -> list[Row]:
    from rt_utils import RTStructBuilder

    folder = data / "pelvis-raystation-a"
    (case,) = find_cases(folder).cases
    ct = case.ct()
    masks = {structure.name: structure.shape.on(ct.grid).to_array() for structure in case.structures()}

    def ours() -> None:
        series = find_cases(folder).cases[0].series
        assert series
        structures = [Structure(name, Mask.from_array(array, series.grid)) for name, array in masks.items()]
        write_structure_set(scratch / "ours.dcm", series, structures, overwrite=True)

    def theirs() -> None:
        structure_set = RTStructBuilder.create_new(str(folder))
        for name, array in masks.items():
            structure_set.add_roi(np.moveaxis(array, 0, -1), name=name)
        structure_set.save(str(scratch / "theirs.dcm"))

    return [
        Row(f"{len(masks)} masks to RTSTRUCT, in process", time_call(ours), "rt-utils", time_call(theirs)),
        Row("body outline, 163 x 512 x 512", time_call(lambda: body_mask(ct))),
    ]
