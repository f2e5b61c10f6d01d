"""What a model was trained on, from the two files that nnU-Net keeps in a model and copies beside its predictions."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.plans import PLANS_FILE, Plans, read_json
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo

DATASET_FILE = "dataset.json"
MANIFEST = "manifest.json"  # in a package, it holds both
PROFILE_KEY = "nnunet_pelvic_profile"  # a copy of the profile, in a model's dataset.json


def same_dataset(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two ``dataset.json`` say the same, apart from the profile that a model's copy carries."""
    return {**first, PROFILE_KEY: None} == {**second, PROFILE_KEY: None}


@dataclass(frozen=True)
class Provenance:
    """Scans are given by their digests. The sets are empty where a model does not say.

    Attributes:
        info: The model's dataset; None if another project made it.
        own_scans: That dataset's training scans. Every fold's preprocessing and profile have learnt from them all.
        inherited_scans: Those of the models that it was fine-tuned or distilled from.
    """

    info: DatasetInfo | None = None
    own_scans: frozenset[str] = frozenset()
    inherited_scans: frozenset[str] = frozenset()

    @property
    def trained_on(self) -> frozenset[str]:
        return self.own_scans | self.inherited_scans

    @classmethod
    def of(cls, dataset_json: Mapping[str, Any], plans: Plans | None, where: object = DATASET_FILE) -> Self:
        if KEY not in dataset_json:
            return cls()
        info = DatasetInfo.from_dataset_json(dataset_json, where)
        if plans is None or plans.origin is None:
            return cls(info, frozenset(info.scans))
        return cls(info, frozenset(info.scans or plans.origin.own_scans), frozenset(plans.origin.inherited_scans))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Of a model folder, a package or the output of ``nnUNetv2_predict``. It reads no weights."""
        if path.is_file():
            return cls._of_package(path)
        if not (path / DATASET_FILE).is_file():
            return cls()
        plans = Plans.read(path / PLANS_FILE) if (path / PLANS_FILE).is_file() else None
        return cls.of(read_json(path / DATASET_FILE), plans, path / DATASET_FILE)

    @classmethod
    def _of_package(cls, path: Path) -> Self:
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = json.loads(archive.read(MANIFEST))
            plans = Plans.from_dict(manifest["stages"]["coarse"]["plans"], path)
            return cls.of(manifest["dataset_json"], plans, path)
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError) as error:
            raise InputError(f"{path} is damaged, or is not a package ({error}). Copy it again.") from error
