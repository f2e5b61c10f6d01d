"""CT series to write structure sets for, and the validator that checks them."""

import shutil
import subprocess
import warnings

import numpy as np
import pytest
from pydicom import Dataset, dcmwrite
from pydicom.uid import CTImageStorage, generate_uid

from nnunet_pelvic.dicom.ct import CtSeries

ORIENTATIONS = {
    "HFS": (1, 0, 0, 0, 1, 0),
    "HFP": (-1, 0, 0, 0, -1, 0),
    "FFS": (-1, 0, 0, 0, 1, 0),
    "FFP": (1, 0, 0, 0, -1, 0),
    "HFDL": (0, -1, 0, 1, 0, 0),
    "HFDR": (0, 1, 0, -1, 0, 0),
    "FFDL": (0, 1, 0, 1, 0, 0),
    "FFDR": (0, -1, 0, -1, 0, 0),
}


@pytest.fixture(scope="session")
def make_ct(tmp_path_factory):
    """Writes a small CT with plain pydicom: a block of tissue with noise, in air."""

    def make(position="HFS", shape=(4, 20, 20), spacing=(1, 1), planes=None, origin=(-9, -12, 30), seed=0, **header):
        folder = tmp_path_factory.mktemp("ct")
        orientation = ORIENTATIONS.get(position, position)
        normal = np.cross(orientation[:3], orientation[3:])
        pixels = np.full(shape, -1000, np.int16)
        pixels[:, 2:-2, 2:-2] = np.random.default_rng(seed).integers(-150, 400, shape)[:, 2:-2, 2:-2]
        shared = {
            "StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid(),
            "FrameOfReferenceUID": generate_uid(), "SOPClassUID": CTImageStorage, "Modality": "CT",
            "PatientName": "Doe^Jo", "PatientID": "P1", "ImageOrientationPatient": list(orientation),
            "PixelSpacing": list(spacing), "Rows": shape[1], "Columns": shape[2], "BitsAllocated": 16, "BitsStored": 16,
            "HighBit": 15, "PixelRepresentation": 1, "SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2",
            "RescaleSlope": 1, "RescaleIntercept": 0,
        }  # fmt: skip
        for k, plane in enumerate(planes or [3 * k for k in range(shape[0])]):
            own = {"SOPInstanceUID": generate_uid(), "InstanceNumber": k + 1, "PixelData": pixels[k].tobytes()}
            own["ImagePositionPatient"] = [f"{value:.6f}" for value in origin + plane * normal]
            with warnings.catch_warnings(action="ignore"):  # some headers are wrong on purpose
                dataset = Dataset()
                dataset.update(shared | own | header)
                dcmwrite(folder / f"{k}.dcm", dataset, implicit_vr=True, little_endian=True, enforce_file_format=True)
        return CtSeries.from_files(folder.iterdir())

    return make


@pytest.fixture(scope="session")
def dicom_errors():
    """The errors that dciodvfy finds in a structure set."""
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy is not installed")

    def check(file):
        lines = subprocess.run(["dciodvfy", file], capture_output=True, text=True, errors="replace").stderr.splitlines()
        assert "RTStructureSet" in lines
        return [line for line in lines if "Error" in line]

    return check
