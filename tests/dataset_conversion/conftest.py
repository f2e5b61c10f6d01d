from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

SHAPE = (12, 24, 40)
ORGANS = {
    "Bladder": np.s_[2:6, 4:10, 16:24],
    "Rectum": np.s_[1:8, 9:14, 18:22],
    "SmallBowel": np.s_[7:11, 4:10, 10:20],
    "LargeBowel": np.s_[7:11, 8:12, 18:28],
    "Femur left": np.s_[0:5, 10:16, 30:35],
    "Femur right": np.s_[0:5, 10:16, 5:10],
}
PROTOCOL = """
name = "own"
structures = [
    {name = "Bladder"}, {name = "Rectum"}, {name = "Bowel", union_of = ["Bowel_Small", "Bowel_Large"]},
    {name = "Bowel_Small"}, {name = "Bowel_Large"}, {name = "Femur_L"}, {name = "Femur_R"},
]
"""


@pytest.fixture
def protocol(tmp_path) -> Path:
    (tmp_path / "own.toml").write_text(PROTOCOL)
    return tmp_path / "own.toml"


@pytest.fixture
def export(tmp_path) -> Path:
    return tmp_path / "export"


@pytest.fixture
def patient(export):
    """Write a mask folder of 4 mm voxels with SimpleITK alone, and return its masks. None removes an organ."""

    def write(name, seed, changes=None, *, metal=None, fat=None, offset=0, into=export, orientation="LPS"):
        ct = np.full(SHAPE, -1000, np.int16)
        ct[:, 2:-2, 2:-2] = np.random.default_rng(seed).integers(-50, 80, (12, 20, 36))
        if metal:
            ct[metal] = 3071
        if fat:
            ct[fat] = -100
        ct += offset
        masks = {}
        for roi, where in (ORGANS | (changes or {})).items():
            if where is not None:
                masks[roi] = np.zeros(SHAPE, np.uint8)
                masks[roi][where] = 1
        (into / name / "masks").mkdir(parents=True, exist_ok=True)
        for stem, array in {"ct": ct, **{f"masks/{roi}": mask for roi, mask in masks.items()}}.items():
            image = sitk.GetImageFromArray(array)
            image.SetSpacing((4, 4, 4))
            sitk.WriteImage(sitk.DICOMOrient(image, orientation), into / name / f"{stem}.nii.gz")
        return masks

    return write


@pytest.fixture
def cohort(patient, export):
    def write(count):
        for number in range(count):
            patient(f"Svensson{number}", number)
        return export

    return write
