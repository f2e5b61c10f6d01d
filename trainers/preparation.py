"""Plans and preprocesses a dataset for `train` and `distill`, once."""

import copy
import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.plans.planner import CONFIGURATION, PelvicPlanner
from nnunet_pelvic.plans.settings import Size
from nnunet_pelvic.plans.survey import refined_codes, survey_dataset
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo
from nnunet_pelvic.work import MAX_WORKERS

log = logging.getLogger(__name__)

PLANS_NAMES: dict[Size, str] = {"paper": "PelvicPlans", "small": "PelvicPlansSmall"}


class Dataset:
    """A raw dataset of ours. Opening one tells nnU-Net, through the environment, where its folders are."""

    def __init__(self, raw: Path) -> None:
        os.environ.update({name: str(paths.root(name)) for name in paths.ROOTS})
        self.raw, self.preprocessed = raw, paths.root("nnUNet_preprocessed") / raw.name
        self.json = json.loads((raw / "dataset.json").read_bytes())
        self.info = DatasetInfo.from_dataset_json(self.json, raw / "dataset.json")
        copied = self.preprocessed / "dataset.json"
        if copied.exists() and json.loads(copied.read_bytes()) != self.json:
            raise InputError(
                f"{self.preprocessed} was made from an earlier form of {raw}. Delete it, and run this again."
            )

    @property
    def folds(self) -> list[int]:
        splits = json.loads((self.raw / "splits_final.json").read_bytes())
        return [fold for fold, split in enumerate(splits) if split["train"] and split["val"]]

    def plan(self, size: Size) -> dict[str, Any]:
        """Plans that are already there are kept, with any edits."""
        file = self.preprocessed / f"{PLANS_NAMES[size]}.json"
        if not file.exists():
            log.info("Planning %s.", self.raw.name)
            survey = survey_dataset(self.raw, self.info)
            if not (self.preprocessed / "dataset_fingerprint.json").exists():
                write_json(self.preprocessed / "dataset_fingerprint.json", survey.fingerprint())
            planner = PelvicPlanner(self.raw.name, plans_name=PLANS_NAMES[size])
            planner.size, planner.survey = size, survey
            planner.plan_experiment()
        return json.loads(file.read_bytes())

    def plans_like(self, model: Model, suffix: str) -> dict[str, Any]:
        """Plans that feed a network from this dataset just as `model`'s networks were fed."""
        if not model.coarse.info.is_ours:
            raise InputError("This model comes from one of nnU-Net's own trainers. Give one that `train` made.")
        plans = model.coarse.info.plans.to_dict()
        configurations = {CONFIGURATION: model.coarse.info.configuration.to_dict()}
        own = self.plan(plans[KEY]["size"])["configurations"]
        if self.info.protocol.refine:
            if plans["transpose_forward"] != [0, 1, 2]:
                raise InputError("This model's plans transpose the axes, so it cannot get a fine stage. Train anew.")
            fine = model.fine.info.configuration.to_dict() if model.fine else own[REFINE_CONFIGURATION]
            configurations[REFINE_CONFIGURATION] = copy.deepcopy(fine) | {"refined_codes": refined_codes(self.info)}
        name = plans["plans_name"] + suffix
        for key, configuration in configurations.items():
            configuration["data_identifier"] = f"{name}_{key}"
        ours = plans[KEY] | {"digest": self.info.digest, "derived_from": plans[KEY]["digest"]}
        return plans | {"dataset_name": self.raw.name, "plans_name": name, "configurations": configurations, KEY: ours}

    def preprocess(self, plans: dict[str, Any]) -> None:
        """Save the plans, and make the data of each configuration unless it was made from the same."""
        write_json(self.preprocessed / f"{plans['plans_name']}.json", plans)
        for name in plans["configurations"]:
            configuration = PlansManager(plans).get_configuration(name)
            stamp = self.preprocessed / configuration.data_identifier / "made-from" / "plans.json"
            if not stamp.exists() or json.loads(stamp.read_bytes()) != plans:
                log.info("Preprocessing %s for %s.", self.raw.name, name)
                configuration.preprocessor_class(verbose=False).run(
                    self.raw.name, name, plans["plans_name"], MAX_WORKERS
                )
                write_json(stamp, plans)
        shutil.copytree(self.raw / "labelsTr", self.preprocessed / "gt_segmentations", dirs_exist_ok=True)
