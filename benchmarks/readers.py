"""The readers that are written here, each against the library call that would replace it."""

import sys
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

from benchmarks.timing import Cost, Row, time_call, time_command
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.elements import items, numbers
from nnunet_pelvic.dicom.index import read_header
from nnunet_pelvic.geometry.image_files import read_as_stored

OURS = "import sys, pathlib, nnunet_pelvic.geometry.image_files as f; f.read_as_stored(pathlib.Path(sys.argv[1]))"
ITK = "import sys, SimpleITK as sitk; sitk.GetArrayFromImage(sitk.ReadImage(sys.argv[1]))"


def _image(file: Path) -> Row:
    """Time without start-up, and the peak memory of a process that does nothing else."""
    ours = time_call(lambda: read_as_stored(file))
    theirs = time_call(lambda: sitk.GetArrayFromImage(sitk.ReadImage(file)))
    our_peak, their_peak = (time_command(sys.executable, "-c", code, file).peak_gb for code in (OURS, ITK))
    job = f"a CT of 652 slices from `{file.suffix}`"
    return Row(job, Cost(ours.seconds, our_peak), "SimpleITK", Cost(theirs.seconds, their_peak))


def _contours(file: Path) -> list[pydicom.Dataset]:
    return items(pydicom.dcmread(file), "ROIContourSequence", "ContourSequence")


def _geometry(file: Path) -> list[object]:
    dataset = pydicom.dcmread(file, stop_before_pixels=True)
    return [dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing]


def run(data: Path, scratch: Path) -> list[Row]:
    (case,) = find_cases(data / "pelvis-raystation-a").cases
    structure_set = case.structure_set_file()
    slices = case.series.files
    long_ct = sitk.GetImageFromArray(np.tile(case.ct().array, (4, 1, 1)))
    rows = []
    for name in ("ct.nrrd", "ct.mha"):
        sitk.WriteImage(long_ct, scratch / name, useCompression=True, compressionLevel=1)
        rows.append(_image(scratch / name))

    ours = time_call(lambda: [numbers(contour, "ContourData") for contour in _contours(structure_set)])
    theirs = time_call(lambda: [np.array(contour.ContourData, float) for contour in _contours(structure_set)])
    rows.append(Row("the points of a structure set", ours, "pydicom", theirs))

    ours = time_call(lambda: [read_header(file) for file in slices] and case.ct())
    theirs = time_call(lambda: [(_geometry(file), pydicom.dcmread(file).pixel_array) for file in slices])
    rows.append(Row("a DICOM CT: its headers, then its pixels", ours, "pydicom", theirs))
    return rows
