"""Stores in a model what its training patients were like."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.profile import PROFILE_FILE, TrainingPatient, summarise
from nnunet_pelvic.model.provenance import DATASET_FILE, PROFILE_KEY
from nnunet_pelvic.plugin.properties import tissues_of
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.trainers.data.cases import unpack
from nnunet_pelvic.work import every


def write_profile(folder: Path, dataset: Any, dataset_json: Mapping[str, Any], backward: Sequence[int]) -> None:
    """Write a model folder's ``profile.json``, and its ``dataset.json`` with a copy of that.

    Args:
        dataset: nnU-Net's preprocessed dataset.
        backward: The plans' transposition to canonical axes.
    """
    info = DatasetInfo.from_dataset_json(dataset_json)

    def describe(name: str) -> TrainingPatient:
        case, properties = info.cases[name], dataset.load_case(name)[3]
        measured = unpack(dataset, name, info, backward).summary.measurements
        return TrainingPatient(
            measurements={structure: measured[structure] for structure in measured if structure not in case.skipped},
            absent=case.absent,
            spacing=tuple(properties["spacing"]),
            position=case.position,
            metal_cc=properties["metal_cc"],
            tissues=tissues_of(properties),
        )

    profile = summarise(info.protocol, every(describe, list(info.cases), "Profiling")).model_dump(mode="json")
    write_json(folder / PROFILE_FILE, profile)
    write_json(folder / DATASET_FILE, {**dataset_json, PROFILE_KEY: profile})
