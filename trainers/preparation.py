"""Plans and preprocesses a dataset for `train` and `distill`, once, however many of them run side by side."""

import json
import logging
import os
import shutil
from pathlib import Path

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import new_file, write_json
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.model.plans import CONFIGURATION, PLANS_FILE, Plans, read_json
from nnunet_pelvic.model.provenance import DATASET_FILE, same_dataset
from nnunet_pelvic.model.recipe import Size
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.plans.planner import PelvicPlanner
from nnunet_pelvic.plans.survey import refined_codes, survey_dataset
from nnunet_pelvic.plugin.preprocessor import STAMP_FILE, PelvicPreprocessor, Stamp, preprocessing_lock
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.trainers.transfer import plans_for_stock_model
from nnunet_pelvic.work import MAX_WORKERS, every

log = logging.getLogger(__name__)

PLANS_NAMES: dict[Size, str] = {"full": "PelvicPlansFull", "paper": "PelvicPlans", "small": "PelvicPlansSmall"}
FINGERPRINT = "dataset_fingerprint.json"


class Dataset:
    """A raw dataset of ours. Opening one tells nnU-Net, through the environment, where its folders are."""

    def __init__(self, raw: Path) -> None:
        os.environ.update({name: str(paths.root(name)) for name in paths.ROOTS})
        self.raw = raw
        self.preprocessed = paths.root("nnUNet_preprocessed") / raw.name
        self.json = read_json(raw / DATASET_FILE)
        self.info = DatasetInfo.from_dataset_json(self.json, raw / DATASET_FILE)

    @property
    def folds(self) -> list[int]:
        """One whose patients have all left the cohort trains on everybody, since nobody changes folds."""
        splits = json.loads((self.raw / paths.SPLITS).read_bytes())
        filled = [fold for fold, split in enumerate(splits) if split["train"] and split["val"]]
        return filled if len(filled) < 2 else [fold for fold, split in enumerate(splits) if split["train"]]

    def plans_of_model(self, size: Size) -> Plans | None:
        """Those of the model of this size that was begun on the dataset as it is now, if there is one."""
        results = paths.root("nnUNet_results") / self.raw.name
        for file in sorted(results.glob(f"*__{PLANS_NAMES[size]}__{CONFIGURATION}/{PLANS_FILE}")):
            if same_dataset(read_json(file.with_name(DATASET_FILE)), self.json):
                return Plans.read(file)
        return None

    def plan(self, size: Size) -> Plans:
        """Plans that are already there are kept, with any edits. So are a model's, if only it still has them."""
        file = self.preprocessed / f"{PLANS_NAMES[size]}.json"
        with preprocessing_lock(self.preprocessed):
            self._clear_if_stale()
            if not file.exists():
                self._write_plans(size)
            plans = Plans.read(file)
            if not self.info.scans and not plans.ours.own_scans:
                plans = plans.changed(origin=plans.ours.changed(own_scans=self._digest_scans()))
                write_json(file, plans.to_dict())
        return plans

    def _write_plans(self, size: Size) -> None:
        log.info("Planning %s.", self.raw.name)
        survey = survey_dataset(self.raw, self.info)
        if not (self.preprocessed / FINGERPRINT).exists():
            write_json(self.preprocessed / FINGERPRINT, survey.fingerprint())
        planner = PelvicPlanner(self.raw.name, plans_name=PLANS_NAMES[size])
        planner.size, planner.survey = size, survey
        earlier = self.plans_of_model(size)
        planner.save_plans(earlier.to_dict() if earlier else planner.make_plans())

    def _digest_scans(self) -> tuple[str, ...]:
        images = [self.raw / paths.image_file(case) for case in self.info.cases]
        return tuple(sorted(every(lambda image: scan_digest(read_volume(image)), images, "Reading scans")))

    def _clear_if_stale(self) -> None:
        """Remove what was derived from an earlier form of the dataset. Plans from nnU-Net's own commands stay."""
        copied = self.preprocessed / DATASET_FILE
        if not copied.exists() or same_dataset(read_json(copied), self.json):
            return
        log.info("%s has changed, so it is planned and preprocessed again.", self.raw.name)
        for file in self.preprocessed.glob("*.json"):
            for data in self.preprocessed.glob(f"{file.stem}_[23]d*/"):
                shutil.rmtree(data)
        shutil.rmtree(self.preprocessed / paths.PREPROCESSED_LABELS, ignore_errors=True)
        for name in (*(f"{plans}.json" for plans in PLANS_NAMES.values()), FINGERPRINT, paths.SPLITS, DATASET_FILE):
            (self.preprocessed / name).unlink(missing_ok=True)

    def plans_like(self, model: Model, suffix: str, size: Size | None = None, orientation: str | None = None) -> Plans:
        """Plans that feed a network from this dataset just as `model`'s networks were fed, and remember its scans.

        Args:
            size, orientation: For a model from one of nnU-Net's own trainers, whose plans do not say.
        """
        if not model.coarse.info.is_ours:
            return self._plans_like_stock(model, suffix, size or "full", orientation)
        theirs = model.coarse.info.plans
        own = self.plan(theirs.ours.size)
        configurations = {CONFIGURATION: model.coarse.info.configuration}
        if self.info.protocol.refine:
            if theirs.transpose_forward != (0, 1, 2):
                raise InputError("This model's plans transpose the axes, so it cannot get a fine stage. Train anew.")
            fine = model.fine.info.configuration if model.fine else own.configuration(REFINE_CONFIGURATION)
            configurations[REFINE_CONFIGURATION] = fine.changed(refined_codes=tuple(refined_codes(self.info)))
        if not model.trained_on and theirs.ours.digest != self.info.digest:
            log.warning(
                "%s does not record its training scans, so `evaluate` cannot keep them out of a verdict. Run its "
                "`train` command again first, which records them and trains nothing.",
                model.identity.name,
            )
        origin = theirs.ours.changed(
            digest=self.info.digest,
            derived_from=theirs.ours.digest,
            parent=model.identity.digest,
            inherited_scans=tuple(sorted(model.trained_on)),
            own_scans=own.ours.own_scans,
        )
        name = theirs.plans_name + suffix
        renamed = {key: entry.changed(data_identifier=f"{name}_{key}") for key, entry in configurations.items()}
        return theirs.with_configurations(renamed).changed(dataset_name=self.raw.name, plans_name=name, origin=origin)

    def _plans_like_stock(self, model: Model, suffix: str, size: Size, orientation: str | None) -> Plans:
        if self.info.protocol.refine:
            raise InputError(f"{model.name} is another project's, so it cannot get a fine stage. Remove [refine].")
        own = self.plan(size)
        plans = plans_for_stock_model(model, own, orientation)
        name = own.plans_name + suffix
        configuration = plans.configuration().changed(data_identifier=f"{name}_{CONFIGURATION}")
        origin = own.ours.changed(parent=model.identity.digest, inherited_scans=tuple(sorted(model.trained_on)))
        return plans.with_configurations({CONFIGURATION: configuration}).changed(plans_name=name, origin=origin)

    def preprocess(self, plans: Plans) -> None:
        """Save the plans, and make the data of each configuration unless this release made it from the same."""
        with preprocessing_lock(self.preprocessed):
            write_json(self.preprocessed / f"{plans.plans_name}.json", plans.to_dict())
            self._copy_labels()
            for name in plans.configurations:
                _preprocess_unless_current(plans, name)

    def _copy_labels(self) -> None:
        """For validation. If one was edited since it was copied, no data that was made before is current."""
        (self.preprocessed / paths.PREPROCESSED_LABELS).mkdir(exist_ok=True)
        for labels in (self.raw / paths.TRAINING_LABELS).glob("*.nii.gz"):
            copy = self.preprocessed / paths.PREPROCESSED_LABELS / labels.name
            if copy.exists() and copy.read_bytes() == labels.read_bytes():
                continue
            if copy.exists():
                for stamp in self.preprocessed.glob(f"*/{STAMP_FILE}"):
                    stamp.unlink()
            with new_file(copy, overwrite=True) as partial:
                shutil.copyfile(labels, partial)


def ensure_preprocessed(plans: Plans, name: str) -> None:
    """For ``nnUNetv2_train``: make our preprocessor's data again if it is an older release's, or of other plans."""
    if plans.configuration(name).preprocessor_name == PelvicPreprocessor.__name__:
        _preprocess_unless_current(plans, name)


def _preprocess_unless_current(plans: Plans, name: str) -> None:
    base = paths.root("nnUNet_preprocessed") / plans.dataset_name
    manager = PlansManager(plans.to_dict())
    stamp = Stamp(base, manager, name)
    if stamp.is_current():  # a training node may be unable to write here, or to lock
        return
    with preprocessing_lock(base):
        if not stamp.is_current():
            log.info("Preprocessing %s for %s.", plans.dataset_name, name)
            preprocessor = manager.get_configuration(name).preprocessor_class(verbose=False)
            preprocessor.run(plans.dataset_name, name, plans.plans_name, MAX_WORKERS)
            stamp.write()
