"""Stores in a model what its training patients were like."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.profile import PROFILE_FILE, summarise
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.trainers.data.cases import unpack


def write_profile(folder: Path, dataset: Any, dataset_json: Mapping[str, Any], backward: Sequence[int]) -> None:
    """Write a model folder's ``profile.json`` and ``dataset.json``."""
    info = DatasetInfo.from_dataset_json(dataset_json)
    summaries = [unpack(dataset, name, info, backward).summary for name in info.cases]
    profile = summarise(
        info.protocol,
        [summary.measurements for summary in summaries],
        [summary.original_spacing for summary in summaries],
        {case.position for case in info.cases.values() if case.position},
    )
    write_json(folder / PROFILE_FILE, profile.model_dump(mode="json"))
    write_json(folder / "dataset.json", dataset_json)
