"""TotalSegmentator's public task ``total`` (Wasserthal et al., 2023): its classes, and where its weights lie.

Nothing is downloaded, and that package is not imported.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.folds import CHECKPOINT
from nnunet_pelvic.model.plans import PLANS_FILE
from nnunet_pelvic.model.trained import SCOUT, Model, Stage

DEFAULT_TEMPLATE = "totalsegmentator-pelvis"


def _both(*names: str) -> list[str]:
    return [f"{name}_{side}" for name in names for side in ("left", "right")]


def _numbered(prefix: str, numbers: range) -> list[str]:
    return [f"{prefix}{number}" for number in numbers]


# In the order of the networks' outputs, which follow the background.
ORGANS = (
    "spleen", "kidney_right", "kidney_left", "gallbladder", "liver", "stomach", "pancreas", "adrenal_gland_right",
    "adrenal_gland_left", "lung_upper_lobe_left", "lung_lower_lobe_left", "lung_upper_lobe_right",
    "lung_middle_lobe_right", "lung_lower_lobe_right", "esophagus", "trachea", "thyroid_gland", "small_bowel",
    "duodenum", "colon", "urinary_bladder", "prostate", *_both("kidney_cyst"),
)  # fmt: skip
VERTEBRAE = (
    "sacrum", "vertebrae_S1", *_numbered("vertebrae_L", range(5, 0, -1)), *_numbered("vertebrae_T", range(12, 0, -1)),
    *_numbered("vertebrae_C", range(7, 0, -1)),
)  # fmt: skip
VESSELS = (
    "heart", "aorta", "pulmonary_vein", "brachiocephalic_trunk", "subclavian_artery_right", "subclavian_artery_left",
    "common_carotid_artery_right", "common_carotid_artery_left", *_both("brachiocephalic_vein"),
    "atrial_appendage_left", "superior_vena_cava", "inferior_vena_cava", "portal_vein_and_splenic_vein",
    *_both("iliac_artery", "iliac_vena"),
)  # fmt: skip
LIMBS = (
    *_both("humerus", "scapula", "clavicula", "femur", "hip"), "spinal_cord",
    *_both("gluteus_maximus", "gluteus_medius", "gluteus_minimus", "autochthon", "iliopsoas"), "brain", "skull",
)  # fmt: skip
RIBS = (*_numbered("rib_left_", range(1, 13)), *_numbered("rib_right_", range(1, 13)), "sternum", "costal_cartilages")
CLASSES = (*ORGANS, *VERTEBRAE, *VESSELS, *LIMBS, *RIBS)
# It is normal for these to go on past the end of a scan.
LONG_CLASSES = frozenset([
    "esophagus", "trachea", "small_bowel", "duodenum", "colon", "aorta", "inferior_vena_cava", "spinal_cord",
    *_both("humerus", "femur", "autochthon", "iliopsoas"),
])  # fmt: skip


@dataclass(frozen=True)
class Part:
    trainer: str
    spacing_mm: float
    classes: tuple[str, ...]

    def folder(self, number: int) -> Path | None:
        pattern = f"Dataset{number}_*/{self.trainer}__nnUNetPlans__3d_fullres/fold_0/{CHECKPOINT}"
        # The shortest name, since an outdated copy has a suffix.
        found = sorted(weights_folder().glob(pattern), key=lambda file: len(str(file)))
        return found[0].parents[1] if found else None


_FINE, _COARSE = "nnUNetTrainerNoMirroring", "nnUNetTrainer_4000epochs_NoMirroring"
PARTS = {
    291: Part(_FINE, 1.5, ORGANS),
    292: Part(_FINE, 1.5, VERTEBRAE),
    293: Part(_FINE, 1.5, VESSELS),
    294: Part(_FINE, 1.5, LIMBS),
    295: Part(_FINE, 1.5, RIBS),
    297: Part(_COARSE, 3.0, CLASSES),
    298: Part(_COARSE, 6.0, CLASSES),
}
SCOUT_PART = 298


def weights_folder() -> Path:
    """Where ``totalseg_download_weights`` puts them."""
    if "TOTALSEG_WEIGHTS_PATH" in os.environ:
        return Path(os.environ["TOTALSEG_WEIGHTS_PATH"])
    home = Path("/tmp") if Path.home() == Path("/") else Path.home()
    return Path(os.environ.get("TOTALSEG_HOME_DIR", home / ".totalsegmentator"), "nnunet", "results")


@dataclass(frozen=True)
class Variant:
    """`task` is what ``totalseg_download_weights`` calls it. Where parts overlap, the later one wins."""

    name: str
    task: str
    parts: tuple[int, ...]

    def folders(self, classes: Collection[str]) -> dict[int, Path]:
        """Those of the parts that draw these classes; and the scout's, if it is there and not all are wanted."""
        folders = {}
        for number in self.parts:
            if not set(classes) & set(PARTS[number].classes):
                continue
            folder = PARTS[number].folder(number)
            if folder is None:
                raise InputError(
                    f"TotalSegmentator's weights (Dataset{number}) are not in {weights_folder()}. Fetch them with "
                    f"`totalseg_download_weights -t {self.task}`, from the package totalsegmentator, or set "
                    "TOTALSEG_WEIGHTS_PATH to a copy of them."
                )
            folders[number] = folder
        scout = PARTS[SCOUT_PART].folder(SCOUT_PART)
        return folders | ({SCOUT_PART: scout} if scout and len(classes) < len(CLASSES) else {})

    def assembled(self, models: Mapping[int, Model], classes: Collection[str]) -> Model:
        """One model of these classes, from those in `folders`."""
        stages: dict[str, Stage] = {}
        for number, model in models.items():
            part, info = PARTS[number], model.coarse.info
            has_classes = len(model.softmax_outputs or ()) == len(part.classes)
            if not has_classes or not np.allclose(info.configuration.spacing, part.spacing_mm):
                raise InputError(
                    f"{part.folder(number)} is not the model of {len(part.classes)} classes at {part.spacing_mm} mm "
                    f"that TotalSegmentator 2 has there. Delete it, and run `totalseg_download_weights -t {self.task}`."
                )
            name = SCOUT if number == SCOUT_PART else f"part_{number}" if stages else "coarse"
            stages[name] = replace(model.coarse, info=info.model_copy(update={"classes": part.classes}))
        names = ["background", *(name for name in CLASSES if name in classes)]
        dataset_json = {"name": self.name, "labels": {name: value for value, name in enumerate(names)}}
        return Model(dataset_json, stages["coarse"]).with_stages(stages)


VARIANTS = (
    Variant("totalsegmentator", "total", (291, 292, 293, 294, 295)),
    Variant("totalsegmentator-3mm", "total_fast", (297,)),
)


def variant_named(path: Path) -> Variant | None:
    """A model folder of the same name comes first."""
    named = next((variant for variant in VARIANTS if variant.name == str(path).casefold()), None)
    return None if named is None or (path / PLANS_FILE).exists() else named
