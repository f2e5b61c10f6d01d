"""What a model was trained on, from the two files that nnU-Net keeps in a model and copies beside its predictions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_pelvic.model.plans import PLANS_FILE, Plans, read_json
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo

DATASET_FILE = "dataset.json"
PROFILE_KEY = "nnunet_pelvic_profile"  # a copy of the profile, in a model's dataset.json


def same_dataset(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two ``dataset.json`` say the same, apart from the profile that a model's copy carries."""
    return {**first, PROFILE_KEY: None} == {**second, PROFILE_KEY: None}


def training_scans(dataset_json: Mapping[str, Any], plans: Plans | None) -> frozenset[str]:
    """The digests of the dataset's training scans, and of those of every model that this one came from."""
    if KEY not in dataset_json:
        return frozenset()
    own = getattr(DatasetInfo.from_dataset_json(dataset_json), "scan_digests", ())
    inherited = plans.origin.inherited_scans if plans and plans.origin else ()
    return frozenset(own) | frozenset(inherited)


def read_training_scans(folder: Path) -> frozenset[str]:
    """`training_scans` of a model folder, or of the output of ``nnUNetv2_predict``. Empty if it does not say."""
    if not (folder / DATASET_FILE).is_file():
        return frozenset()
    plans = Plans.read(folder / PLANS_FILE) if (folder / PLANS_FILE).is_file() else None
    return training_scans(read_json(folder / DATASET_FILE), plans)
