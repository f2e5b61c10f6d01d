"""Trains one dataset under several recipes, and scores the models."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from nnunet_pelvic import paths
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.results import Evaluation
from nnunet_pelvic.files import write_json
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.model.recipe import SMALL_EPOCHS
from nnunet_pelvic.structures.dataset_info import KEY
from nnunet_pelvic.structures.protocol import Protocol

MAIN_ORGANS = ("Brainstem", "SpinalCord", "Parotid_L", "Parotid_R", "Bone_Mandible")


def variant(dataset_id: int, new_id: int, recipe: Mapping[str, Any] | None = None, **protocol: Any) -> int:
    """A copy of a raw dataset with some of its recipe, or other parts of its protocol, changed."""
    folder = paths.root("nnUNet_raw") / f"Dataset{new_id:03d}_variant"
    shutil.copytree(paths.raw_dataset(dataset_id), folder)
    content = json.loads((folder / "dataset.json").read_bytes())
    content[KEY]["protocol"] |= protocol
    content[KEY]["protocol"]["recipe"] |= recipe or {}
    write_json(folder / "dataset.json", content)
    return new_id


def lasting(protocol: Protocol, steps: int) -> Protocol:
    """The protocol with a run of about this many steps, at any size."""
    epochs = min(SMALL_EPOCHS, steps)
    recipe = protocol.recipe.model_copy(update={"epochs": epochs, "steps_per_epoch": steps // epochs})
    return protocol.model_copy(update={"recipe": recipe})


def score(model: Path, patients: Path, output: Path, options: Options | None = None) -> Evaluation:
    """Contour the patients, and compare with their own contours."""
    loaded = load_model(model)
    contour(patients, loaded, output / "contours", options or Options(force=True))
    return evaluate(patients, output / "contours", output / "scores", protocol=loaded.protocol, metrics_only=True)


def mean_dsc(evaluation: Evaluation, metric: str = "dsc") -> dict[str, float]:
    return {group.structure: fmean(group.values(metric)) for group in evaluation.groups}
