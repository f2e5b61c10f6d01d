"""Real pelvis CTs for the stand-in weights: a few with model-labelled organs, and one that none of them has seen."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import cc3d
import numpy as np
import pydicom
from numpy.typing import NDArray
from scipy import ndimage
from skimage.morphology import convex_hull_image

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.grid import triple
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.volume import Mask, Volume

Masks = dict[str, NDArray[np.bool_]]

BONE_HU = 180
LEAST_BONE_VOXELS = 30_000
ABOVE_FEMURS_MM = 130  # to the top of the fifth lumbar vertebra
BELOW_FEMURS_MM = 100  # to the bottom of the ischial tuberosities
SACRUM_HALF_WIDTH_MM = 48
RECTUM_MM = 80
CLASSES = (
    "small_bowel", "colon", "urinary_bladder", "prostate", "sacrum", "vertebrae_S1", "vertebrae_L5", "femur_left",
    "femur_right", "hip_left", "hip_right",
)  # fmt: skip


def labelled(data: Path) -> dict[str, tuple[Volume, Masks]]:
    """Three CTs, each with these `CLASSES` of TotalSegmentator's."""
    folder = data / "abdomen-pelvis-3mm"
    values = {name: int(value) for value, name in json.loads((folder / "labels.json").read_bytes()).items()}
    labels = read_volume(folder / "labels.nii.gz").array
    abdomen = read_volume(folder / "ct.nii.gz"), {name: labels == values.get(name, -1) for name in CLASSES}
    folder = data / "totalsegmentator-sample" / "with-ct" / "s0009"
    masks = {name: read_volume(folder / "segmentations" / f"{name}.nii.gz").array > 0 for name in CLASSES}
    return {"abdomen": abdomen, "spine": (read_volume(folder / "ct.nii.gz"), masks), "prostate": _planning_ct(data)}


def _planning_ct(data: Path) -> tuple[Volume, Masks]:
    """Its bones and bowels come from thresholds, and are told apart by where they lie."""
    case = find_cases(data / "pelvis-raystation-a").cases[0]
    ct = case.ct()
    drawn = {structure.name: structure.shape.on(ct.grid) for structure in case.structures()}
    heads = Mask.union([drawn["FemoreSinistro"], drawn["FemoreDestro"]])
    body = body_mask(ct).to_array()
    smooth = ndimage.uniform_filter(ct.array, (1, 5, 5))
    dense = cc3d.dust((smooth > BONE_HU) & body, LEAST_BONE_VOXELS, connectivity=6) > 0  # without contrast agent
    bone = ndimage.minimum_filter(ndimage.maximum_filter(dense, (1, 13, 13)), (1, 13, 13))
    z, _, x = np.ogrid[: ct.grid.shape[0], :1, : ct.grid.shape[2]]
    above_mm = (z - heads.box[0].stop) * ct.grid.spacing[0]
    left_mm = (x - (heads.box[2].start + heads.box[2].stop) / 2) * ct.grid.spacing[2]
    femurs = heads.to_array() | (bone & (z < heads.box[0].start + 5))
    pelvis = bone & ~femurs & (above_mm <= ABOVE_FEMURS_MM)
    spine = pelvis & (above_mm > 10) & (np.abs(left_mm) < SACRUM_HALF_WIDTH_MM)
    masks = {"urinary_bladder": drawn["Vescica"].to_array(), "prostate": drawn["Prostata"].to_array()}
    masks |= {"sacrum": spine & (above_mm < 75), "vertebrae_S1": spine & (above_mm >= 75) & (above_mm < 100)}
    masks |= {"vertebrae_L5": spine & (above_mm >= 100)}
    for side, half in (("left", left_mm > 0), ("right", left_mm <= 0)):
        masks |= {f"femur_{side}": femurs & half, f"hip_{side}": pelvis & ~spine & half}
    rows = np.arange(ct.grid.shape[1])[:, None]
    behind_skin_mm = (rows - body[:, :, ct.grid.shape[2] // 2].argmax(axis=1)[:, None, None]) * ct.grid.spacing[1]
    half_width_mm = np.clip(60 + 0.8 * above_mm, 0, 140)
    cavity = (left_mm / np.maximum(half_width_mm, 1)) ** 2 + ((behind_skin_mm - 75) / 55) ** 2 < 1
    cavity &= (above_mm > 15) & ~bone & ~ndimage.maximum_filter(masks["urinary_bladder"], (3, 7, 7))
    loops = ndimage.uniform_filter((cavity & ((smooth > -30) | (smooth < -300))).astype("f4"), (3, 9, 9)) > 0.5
    is_lateral = np.abs(left_mm) > 0.55 * half_width_mm
    colon = (loops & is_lateral) | drawn["Retto"].to_array()
    return ct, masks | {"small_bowel": loops & ~is_lateral, "colon": colon}


def _slices(mask: NDArray) -> NDArray:
    return np.flatnonzero(mask.any(axis=(1, 2)))


def _as_pelvis(ct: Volume, classes: Masks) -> Masks:
    """The structures of the protocol ``pelvis``."""
    z = np.arange(ct.grid.shape[0])[:, None, None]
    hips = classes["hip_left"] | classes["hip_right"]
    femurs = classes["femur_left"] | classes["femur_right"]
    spine = classes["sacrum"] | classes["vertebrae_S1"] | classes["vertebrae_L5"]
    is_low = z <= _slices(femurs).max(initial=-1)
    above_ischium = z >= _slices(femurs).max(initial=-1) - BELOW_FEMURS_MM / ct.grid.spacing[0]
    masks = {"BoneMarrow^Iliac": hips & ~is_low, "BoneMarrow^LowPv": (hips | femurs) & is_low & above_ischium}
    masks |= {"BoneMarrow^LS": spine, "Bladder": classes["urinary_bladder"]}
    is_contoured = z <= _slices(spine).max()
    is_rectum = z < _slices(classes["colon"]).min() + RECTUM_MM / ct.grid.spacing[0]
    small, large = classes["small_bowel"] & is_contoured, classes["colon"] & is_contoured & ~is_rectum
    cavity = np.array([convex_hull_image(plane) if plane.any() else plane for plane in small | large])
    masks |= {"Bowel_Small": small, "Bowel_Large": large, "Rectum": classes["colon"] & is_rectum}
    return masks | {"Spc_Bowel": cavity & ~hips & ~spine & ~masks["Bladder"]}


def _case(name: str, ct: Volume, masks: Masks, slices: slice, scale: Iterable[float] = (1, 1, 1)) -> Case:
    grid = ct.grid.crop((slices, slice(None), slice(None)))
    grid = replace(grid, spacing=triple(np.multiply(grid.spacing, list(scale))))
    structures = (Structure(key, Mask.from_array(mask[slices], grid)) for key, mask in masks.items())
    return Case(name, Volume(ct.array[slices], grid), tuple(each for each in structures if not each.shape.empty))


def training_cases(data: Path) -> Iterator[Case]:
    """Five folds need five cases, so two of the three CTs come again, mirrored and at another size."""
    for name, (ct, classes) in labelled(data).items():
        masks = _as_pelvis(ct, classes)
        length = {"abdomen": 80, "spine": 160, "prostate": 150}[name]
        yield _case(name, ct, masks, slice(0, length))
        if name != "spine":
            mirrored = Volume(np.ascontiguousarray(ct.array[..., ::-1]), ct.grid)
            scale = (1, 0.9, 0.92) if name == "abdomen" else (1.05, 1.05, 0.95)
            yield _case(
                f"{name}_mirrored", mirrored, {k: m[..., ::-1] for k, m in masks.items()}, slice(0, length), scale
            )


def new_pelvis(data: Path, folder: Path, count: int = 120) -> Path:
    """So many slices of ``pelvis-raystation-b``, from below its elbows down, as DICOM."""
    if not folder.exists():
        images = [pydicom.dcmread(file) for file in sorted((data / "pelvis-raystation-b").rglob("*.dcm"))]
        slices = sorted((image for image in images if image.Modality == "CT"), key=lambda i: i.ImagePositionPatient[2])
        folder.mkdir(parents=True)
        for number, image in enumerate(slices[:-12][-count:]):
            image.save_as(folder / f"CT{number:03d}.dcm")
    return folder
