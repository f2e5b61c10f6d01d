"""What our trainers share: masked patches, a schedule that can follow the clock, and settled BatchNorm statistics."""

import copy
import json
import os
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from matplotlib import rc_context
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, distributed

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import exclusive, new_file, write_json
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.model.folds import ALL, CHECKPOINT, LATEST_CHECKPOINT
from nnunet_pelvic.model.plans import PLANS_FILE, Plans
from nnunet_pelvic.model.provenance import same_dataset
from nnunet_pelvic.model.torch_backend import choose_device
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.recipe import Network
from nnunet_pelvic.trainers.adoption import adopt_plans, check_nothing_is_stale, model_folder, recipe_for, stage_folder
from nnunet_pelvic.trainers.data.cases import TrainingCase, unpack
from nnunet_pelvic.trainers.data.patches import Batch, Patches
from nnunet_pelvic.trainers.heads import fit_heads
from nnunet_pelvic.trainers.learner import Learner, training_precision
from nnunet_pelvic.trainers.losses import VOXELS
from nnunet_pelvic.trainers.preparation import FINGERPRINT, ensure_preprocessed
from nnunet_pelvic.trainers.profiling import write_profile
from nnunet_pelvic.trainers.run import Run
from nnunet_pelvic.trainers.schedule import Schedule
from nnunet_pelvic.trainers.transfer import FINE_TUNING_RATE_SHARE, start_from
from nnunet_pelvic.trainers.validation import calibrate, validate
from nnunet_pelvic.work import every

RUN_KEY = "run"  # an argument that travels in the plans, as nnU-Net's own "continue_training" does
CHECKPOINT_SECONDS = 300
PROGRESS_SECONDS = 30
COMPILE_SECONDS = 1800  # a shorter run would not win back the time that compiling takes
CALIBRATED_FROM_CASES = 25  # a fifth of fewer would say too little
CALIBRATING_SHARE = 0.05  # of a timed run, at most
HEAD_BATCHES = 24
SETTLING_BATCHES = (4, 100)
CHECKING_SHARE = 0.04  # of the steps: batches that settle BatchNorm, and batches for the pseudo-Dice


class MaskedTrainer(nnUNetTrainer):
    """A subclass names its network. All else comes from the plans, the protocol's recipe and the `Run`."""

    network_name: ClassVar[Network]
    current_epoch: int

    def __init__(
        self,
        plans: dict,
        configuration: str,
        fold: int | str,
        dataset_json: dict,
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net records this exact signature)
    ) -> None:
        given = dict(plans)
        self.run: Run = given.pop(RUN_KEY, None) or Run.from_environment()
        choose_device(str(device))
        self.info = DatasetInfo.from_dataset_json(dataset_json)
        self.plans = adopt_plans(Plans.from_dict(given), configuration, self.info, self.network_name)
        self.recipe = recipe_for(self.plans, self.info, self.network_name)
        if self.run.beliefs:
            self.recipe = self.recipe.model_copy(update={"optimiser": "muon"})
        model = self.run.model or model_folder(type(self).__name__, self.plans, configuration)
        self.model_folder = stage_folder(model, configuration) if self.run.model else model
        check_nothing_is_stale(self.plans, self.info, self.model_folder, fold)

        plans = self.plans.to_dict() | {"continue_training": given.get("continue_training", False)}
        super().__init__(plans, configuration, fold, dataset_json, device)
        if device.type != "cuda":  # under DDP, nnU-Net assumes a GPU
            self.device = device
        self.initial_lr = self.recipe.learning_rate * (FINE_TUNING_RATE_SHARE if self.run.base else 1)
        self.num_epochs = self.recipe.epochs
        self.num_iterations_per_epoch = self.recipe.steps_per_epoch
        self.enable_deep_supervision = self.recipe.deep_supervision
        self.schedule = Schedule(self.recipe.steps, self.run, is_validated=fold != ALL)
        refine = self.info.protocol.refine if configuration == REFINE_CONFIGURATION else None
        self.names = [name for name in self.info.protocol.names if refine is None or name in refine.structures]
        self.pause = threading.Event()  # once set, `run_training` ends its step, saves and returns

    @classmethod
    def for_run(
        cls, run: Run, plans: Plans, configuration: str, fold: int | str, dataset_json: dict, device: torch.device
    ) -> Self:
        return cls(plans.to_dict() | {RUN_KEY: run}, configuration, fold, dataset_json, device)

    @property
    def output_folder_base(self) -> str:
        return str(self.model_folder)

    @output_folder_base.setter
    def output_folder_base(self, _: str) -> None:
        """nnU-Net's choice is ours too, except for the fine stage, and where the `Run` names a folder."""

    def initialize(self) -> None:
        protocol = self.info.protocol
        self.batch_size = self._own_batch_size()
        self.num_input_channels = 1
        network = self.build_network_architecture(
            self.plans_manager, self.configuration_manager, 1, len(protocol.names), self.enable_deep_supervision
        )
        self.has_foreign_heads = False
        if self.run.base:
            kept, self.has_foreign_heads = start_from(
                self.run.base, network, protocol, self.configuration_name, str(self.fold)
            )
            self.print_to_log_file(f"Fine-tuning; outputs kept from the general model: {', '.join(kept) or 'none'}")
        outputs = [protocol.names.index(name) for name in self.names]
        configuration = self.plans.configuration(self.configuration_name)
        self.learner = Learner(
            network,
            self.recipe,
            self.device,
            training_precision(
                self.device, configuration.patch_size, configuration.architecture.arch_kwargs["strides"]
            ),
            outputs=outputs if len(outputs) < len(protocol.names) else None,
            compiled=self._is_worth_compiling(),
        )
        self.network = self.learner.network
        self.optimizer = self.learner.optimiser
        self.grad_scaler = self.learner.scaler if self.learner.scaler.is_enabled() else None
        self.was_initialized = True

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        self.network.decoder.deep_supervision = enabled

    def _own_batch_size(self) -> int:
        """This process's share of the batch. With more processes than patches, the batch grows to one for each."""
        processes = distributed.get_world_size() if self.is_ddp else 1
        batch = max(self.configuration_manager.batch_size, processes)
        if batch > self.configuration_manager.batch_size:
            self.print_to_log_file(f"The batch grows to {batch} patches, one for each GPU.")
        return len(range(self.local_rank, batch, processes))

    def _is_worth_compiling(self) -> bool:
        if self.device.type != "cuda":
            return False
        if "nnUNet_compile" in os.environ:
            return os.environ["nnUNet_compile"].lower() in ("true", "1", "t")  # noqa: SIM112 (nnU-Net's name)
        is_short = self.run.seconds is not None and self.run.seconds < COMPILE_SECONDS
        return self.plans.ours.size != "small" and not is_short

    def open_dataset(self) -> Any:
        """nnU-Net's preprocessed dataset."""
        ensure_preprocessed(self.plans, self.configuration_name)
        self.dataset_class = infer_dataset_class(self.preprocessed_dataset_folder)
        return self.dataset_class(self.preprocessed_dataset_folder)

    def get_dataloaders(self) -> tuple[Patches, Patches]:
        dataset = self.open_dataset()
        is_fine = self.configuration_name == REFINE_CONFIGURATION

        def read(name: str) -> TrainingCase | None:
            """None for a case that says nothing of this stage's structures."""
            case = unpack(dataset, name, self.info, self.plans.transpose_backward)
            if self.run.beliefs:
                case = replace(case, beliefs=Path(self.preprocessed_dataset_folder, self.run.beliefs, f"{name}.npy"))
            absent = () if is_fine else self.info.cases[name].absent  # the fine stage has no crop without contours
            return case if set(self.names) & {*case.summary.measurements, *absent} else None

        def patches(cases: list[TrainingCase], *, augment: bool) -> Patches:
            return Patches(
                cases,
                self.info,
                self.recipe,
                names=self.names,
                intensities=self.plans.intensities,
                patch=self.configuration_manager.patch_size,
                spacing=self.configuration_manager.spacing,
                batch_size=self.batch_size,
                device=self.device,
                forward=self.plans.transpose_forward,
                augment=augment,
                seed=int(torch.randint(2**31, ())) + self.local_rank,  # so that seeding torch repeats a run
            )

        trained_on, scored_on = self.do_split()
        self.withheld = self._withheld()
        splits = [name for name in trained_on if name not in self.withheld], scored_on
        training, held_out = (list(filter(None, every(read, names, "Unpacking"))) for names in splits)
        if not any(set(self.names) & set(case.summary.measurements) for case in training):
            raise InputError(f"No training case of fold {self.fold} has any of {', '.join(self.names)}. Add patients.")
        unlabelled = () if is_fine else self.run.unlabelled
        return patches([*training, *unlabelled], augment=True), patches(held_out or training, augment=False)

    @cached_property
    def holds_out(self) -> bool:
        """Fold all does not, and nor does a fold whose patients have all left the cohort."""
        if self.fold == ALL:
            return False
        splits = json.loads(Path(self.preprocessed_dataset_folder_base, paths.SPLITS).read_bytes())
        return bool(splits[int(self.fold)]["val"])

    def _withheld(self) -> list[str]:
        """The patients that a model of every case is calibrated on. They join the others once the norms are frozen.

        They are one fold's, so each comes with all of their scans. None is withheld who alone has a structure.
        """
        if self.fold != ALL or self.plans.ours.size == "paper" or not self.recipe.frozen_norm_share:
            return []
        splits = paths.root("nnUNet_raw") / self.plans.dataset_name / paths.SPLITS
        if self._is_freezing_due() or len(self.info.cases) < CALIBRATED_FROM_CASES or not splits.exists():
            return []
        first = next(split for split in json.loads(splits.read_bytes()) if split["val"])
        others = [self.info.cases[name] for name in first["train"]]
        if any(all(name in (*case.unknown, *case.absent) for case in others) for name in self.names):
            return []
        return first["val"]

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        self.dataloader_train, self.dataloader_val = self.get_dataloaders()
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
        if self.has_foreign_heads and not self.schedule.steps:
            fit_heads(self.learner, (next(self.dataloader_train) for _ in range(HEAD_BATCHES)))
        if self.local_rank == 0:
            with new_file(self.model_folder / FINGERPRINT, overwrite=True) as partial:
                partial.write_bytes(Path(self.preprocessed_dataset_folder_base, FINGERPRINT).read_bytes())
            write_profile(self.model_folder, self.open_dataset(), self.dataset_json, self.plans.transpose_backward)
            write_json(self.model_folder / PLANS_FILE, self.plans.to_dict())
        self.print_to_log_file(self.configuration_manager, self.recipe, also_print_to_console=False)

    def run_training(self) -> None:
        with exclusive(Path(self.output_folder, CHECKPOINT)) if self.local_rank == 0 else nullcontext():
            self.on_train_start()
            self.schedule.start()
            saved = time.monotonic()
            while self.schedule.progress < 1:
                self.on_epoch_start()
                self._end_epoch(self._train_epoch())
                if self.pause.is_set() and self.schedule.progress < 1:
                    self.save_progress()
                    return
                if time.monotonic() - saved > CHECKPOINT_SECONDS:
                    self.save_progress()
                    saved = time.monotonic()
                self.current_epoch += 1
            self.on_train_end()

    def _train_epoch(self) -> Tensor:
        """Returns each step's loss."""
        self.learner.train_mode()
        losses: list[Tensor] = []
        reported = time.monotonic()
        while len(losses) < self.num_iterations_per_epoch and self.schedule.progress < 1:
            self._freeze_norms_when_due()
            losses.append(self.train_step(next(self.dataloader_train))["loss"])
            self.schedule.advance(self.device)
            if self.pause.is_set():
                break
            if time.monotonic() - reported > PROGRESS_SECONDS:
                self.print_to_log_file(f"Fold {self.fold}: {self.schedule}")
                reported = time.monotonic()
        self._freeze_norms_when_due()
        return torch.stack(losses)

    def _is_freezing_due(self) -> bool:
        return self.schedule.progress >= 1 - self.recipe.frozen_norm_share

    def _freeze_norms_when_due(self) -> None:
        if self.learner.norms_frozen or not self._is_freezing_due():
            return
        self._average_norms()
        self.learner.freeze_norms()
        if not self.withheld:
            return
        if self.local_rank == 0:
            self.print_to_log_file(f"Fold {self.fold}: calibrating on {len(self.withheld)} scans not yet trained on")
            seconds = self.run.seconds and CALIBRATING_SHARE * self.run.seconds
            calibrate(self, self.withheld, seconds and time.monotonic() + seconds)
        self.dataloader_train, self.dataloader_val = self.get_dataloaders()

    def _average_norms(self) -> None:
        count = int(np.clip(self.schedule.steps * CHECKING_SHARE, *SETTLING_BATCHES))
        self.learner.average_norms(next(self.dataloader_train) for _ in range(count))

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.learner.step(batch, self.initial_lr * self.recipe.rate_share(self.schedule.progress))}

    def validation_step(self, batch: Batch) -> dict[str, Any]:
        loss, logits = self.learner.assess(batch)
        found = (logits > 0) & batch["mask"]
        truth = (batch["target"] > 0.5) & batch["mask"]
        counts = {"tp_hard": found & truth, "fp_hard": found & ~truth, "fn_hard": ~found & truth}
        return {"loss": loss.item()} | {key: voxels.sum(VOXELS).cpu().numpy() for key, voxels in counts.items()}

    def _end_epoch(self, losses: Tensor) -> None:
        if not self.learner.norms_are_finite:  # one batch that overflowed is enough for this
            self._average_norms()
        finite_losses = losses[losses.isfinite()]
        weights_are_finite = all(weights.isfinite().all() for weights in self.network.state_dict().values())
        if not weights_are_finite or len(finite_losses) < len(losses) // 2:
            raise InputError("Training diverged: its numbers are no longer finite. Lower the recipe's learning_rate.")
        self.logger.log("lrs", self.optimizer.param_groups[0]["lr"], self.current_epoch)
        self.on_train_epoch_end([{"loss": finite_losses.mean().item()}])
        with torch.no_grad(), np.errstate(invalid="ignore"):
            self.on_validation_epoch_start()
            batches = range(max(2, round(len(losses) * CHECKING_SHARE)))
            self.on_validation_epoch_end([self.validation_step(next(self.dataloader_val)) for _ in batches])
        self.logger.log("epoch_end_timestamps", time.time(), self.current_epoch)
        loss = self.logger.get_value("train_losses", -1)
        dice = self.logger.get_value("mean_fg_dice", -1)
        patients = "held-out" if self.holds_out else "training"
        self.print_to_log_file(
            f"Fold {self.fold}: {self.schedule}, loss {loss:.3f}, Dice on patches of {patients} patients {dice:.3f}"
        )

    def save_progress(self) -> None:
        self.save_checkpoint(str(Path(self.output_folder, LATEST_CHECKPOINT)))
        if self.local_rank == 0:
            with rc_context():  # nnU-Net changes Matplotlib's style for the whole process
                self.logger.plot_progress_png(self.output_folder)

    def save_checkpoint(self, filename: str) -> None:
        """In nnU-Net's form, and in one step, so that a job that is killed meanwhile can still resume."""
        if self.local_rank != 0 or self.disable_checkpointing:
            return
        checkpoint = {
            "network_weights": self.network.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.learner.scaler.state_dict() or None,
            "logging": self.logger.get_checkpoint(),
            "_best_ema": None,
            "current_epoch": self.current_epoch + 1,
            "init_args": self.my_init_kwargs | {"schedule": self.schedule.record()},
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": None,
        }
        with new_file(Path(filename), overwrite=True) as partial:
            torch.save(checkpoint, partial)

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        file = Path(filename_or_checkpoint)
        checkpoint = copy.deepcopy(read_checkpoint(file))  # out of the file, which the next checkpoint replaces
        recorded = checkpoint["init_args"]
        has_same_data = same_dataset(recorded["dataset_json"], self.dataset_json)
        if not has_same_data or not Plans.from_dict(recorded["plans"], file).train_alike(self.plans):
            raise InputError(f"{file} belongs to other data or plans. Train this fold from the start.")
        if not self.was_initialized:
            self.initialize()
        self.learner.resume(checkpoint)
        self.logger.load_checkpoint(checkpoint["logging"])
        self.current_epoch = checkpoint["current_epoch"]
        self.schedule.progress = recorded["schedule"]["progress"]
        self.schedule.steps = recorded["schedule"]["steps"]

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        if not self.holds_out:
            self.print_to_log_file("This model saw every case, so there are no held-out figures.")
        elif self.local_rank == 0:
            scores = validate(self, save_probabilities=save_probabilities)
            listed = ", ".join(f"{name} {score:.3f}" for name, score in scores.items())
            self.print_to_log_file(f"Fold {self.fold}: DSC on held-out patients, where known: {listed}")
