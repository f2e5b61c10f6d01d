"""What our trainers share: masked patches, a schedule that can follow the clock, and settled BatchNorm statistics."""

import copy
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from matplotlib import rc_context
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import new_file, write_json
from nnunet_pelvic.model.folder import read_checkpoint
from nnunet_pelvic.model.profile import PROFILE_FILE, summarise
from nnunet_pelvic.preprocessing import REFINE_CONFIGURATION
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo
from nnunet_pelvic.trainers.adoption import adopt_plans, check_nothing_is_stale, model_folder
from nnunet_pelvic.trainers.data.cases import TrainingCase, unpack
from nnunet_pelvic.trainers.data.patches import Batch, Patches
from nnunet_pelvic.trainers.losses import VOXELS, Loss, deeply_supervised
from nnunet_pelvic.trainers.muon import Muon
from nnunet_pelvic.trainers.schedule import Schedule
from nnunet_pelvic.trainers.validation import validate
from nnunet_pelvic.work import every

MINUTES_VARIABLE = "NNUNET_PELVIC_MINUTES"
GRADIENT_LIMIT = 12.0
CHECKPOINT_SECONDS = 300
COMPILE_SECONDS = 1800  # a shorter run would not win back the time that compiling takes
BFLOAT16_EDGE = 4  # on a thinner feature map, oneDNN's 16-bit weight gradients can be garbage
SETTLING_BATCHES = 100
CHECKING_SHARE = 0.04  # of the steps: batches that settle BatchNorm, and batches for the pseudo-Dice


class MaskedTrainer(nnUNetTrainer):
    """A subclass names its network, loss, settings for Adam and learning-rate decay."""

    network_name: ClassVar[Literal["pelvic-unet", "resunet3d"]]
    adam: ClassVar[dict[str, Any]] = {}
    network: Any
    current_epoch: int
    _best_ema: float | None

    def __init__(
        self,
        plans: dict,
        configuration: str,
        fold: int | str,
        dataset_json: dict,
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net records this exact signature)
    ) -> None:
        self.info = DatasetInfo.from_dataset_json(dataset_json)
        plans, self.recipe = adopt_plans(
            {"continue_training": False, **copy.deepcopy(plans)}, configuration, self.info, self.network_name
        )
        self.model_folder = model_folder(type(self).__name__, plans, configuration)
        check_nothing_is_stale(plans, self.info, self.model_folder, fold)
        super().__init__(plans, configuration, fold, dataset_json, device)
        if device.type != "cuda":  # under DDP, nnU-Net assumes a GPU
            self.device, self.grad_scaler = device, None
        self.initial_lr, self.num_epochs = self.recipe.learning_rate or 0.0, self.recipe.epochs or 1
        self.num_iterations_per_epoch = self.recipe.steps_per_epoch
        self.enable_deep_supervision = bool(self.recipe.deep_supervision)
        minutes = os.environ.get(MINUTES_VARIABLE)
        self.schedule = Schedule(
            self.num_epochs * self.num_iterations_per_epoch, 60 * float(minutes) if minutes else None
        )
        refine = self.info.protocol.refine if configuration == REFINE_CONFIGURATION else None
        self.names = [name for name in self.info.protocol.names if refine is None or name in refine.structures]
        self.extra_cases: list[TrainingCase] = []
        self.teach: Callable[[Batch], Batch] = lambda batch: batch
        self.norms_frozen = False
        self.pause = threading.Event()  # once set, `run_training` ends its step, saves and returns

    @property
    def output_folder_base(self) -> str:
        return str(self.model_folder)

    @output_folder_base.setter
    def output_folder_base(self, _: str) -> None:
        """nnU-Net's choice is ours too, except that the fine stage lives inside its coarse model's folder."""

    def criterion(self) -> Loss:
        raise NotImplementedError

    def decay(self, progress: float) -> float:
        """The share of the initial learning rate."""
        raise NotImplementedError

    @property
    def module(self) -> Any:
        """The network itself, out of DDP's wrapper."""
        return self.network.module if self.is_ddp else self.network

    def initialize(self) -> None:
        self._set_batch_size_and_oversample()
        self.num_input_channels = 1
        outputs, on_gpu = len(self.info.protocol.names), self.device.type == "cuda"
        self.network = self.build_network_architecture(
            self.plans_manager, self.configuration_manager, 1, outputs, self.enable_deep_supervision
        ).to(self.device, memory_format=torch.channels_last_3d)
        if self.is_ddp and on_gpu:
            self.network = nn.SyncBatchNorm.convert_sync_batchnorm(self.network)
        self.loss = self._build_loss()
        if self._do_i_compile():
            self.network.compile()
            self.loss = torch.compile(self.loss)
        if self.is_ddp:
            self.network = DistributedDataParallel(self.network, device_ids=[self.local_rank] if on_gpu else None)
        self.optimizer, self.lr_scheduler = self.configure_optimizers()
        self.was_initialized = True

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, None]:
        if self.recipe.optimiser == "muon":
            return Muon(self.network, self.initial_lr, **self.adam), None
        fused = self.device.type == "cuda"
        return torch.optim.Adam(self.network.parameters(), self.initial_lr, fused=fused, **self.adam), None

    def _do_i_compile(self) -> bool:
        short = self.plans_manager.plans[KEY]["size"] == "small" or (self.schedule.seconds or np.inf) < COMPILE_SECONDS
        return super()._do_i_compile() and (not short or "nnUNet_compile" in os.environ)

    def _build_loss(self) -> Callable[[list[Tensor], Tensor, Tensor], Tensor]:
        criterion = self.criterion()
        return lambda outputs, target, mask: deeply_supervised(criterion, outputs, target, mask)

    def get_dataloaders(self) -> tuple[Patches, Patches]:
        training, validation = self.do_split()
        dataset, backward = self.dataset_class(self.preprocessed_dataset_folder), self.plans_manager.transpose_backward
        names = list(self.info.cases)
        cases = dict(
            zip(names, every(lambda n: unpack(dataset, n, self.info, backward), names, "Unpacking"), strict=True)
        )
        self.profile = summarise(
            self.info.protocol,
            [case.summary.measurements for case in cases.values()],
            [case.summary.original_spacing for case in cases.values()],
            {case.position for case in self.info.cases.values() if case.position},
        )

        def usable(keys: list[str]) -> list[TrainingCase]:
            return [cases[key] for key in keys if set(self.names) & set(cases[key].summary.measurements)]

        def patches(chosen: list[TrainingCase], augment: bool) -> Patches:
            return Patches(
                chosen,
                self.info,
                self.recipe,
                names=self.names,
                patch=self.configuration_manager.patch_size,
                spacing=self.configuration_manager.spacing,
                batch_size=self.batch_size,
                device=self.device,
                forward=self.plans_manager.transpose_forward,
                augment=augment,
                seed=int(torch.randint(2**31, ())) + self.local_rank,  # so that seeding torch repeats a run
            )

        if not usable(training):
            raise InputError(f"No training case of fold {self.fold} has any of {', '.join(self.names)}. Add patients.")
        return patches(usable(training) + self.extra_cases, True), patches(
            usable(validation) or usable(training), False
        )

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        self.dataloader_train, self.dataloader_val = self.get_dataloaders()
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
        if self.local_rank == 0:
            fingerprint = Path(self.preprocessed_dataset_folder_base, "dataset_fingerprint.json")
            with new_file(self.model_folder / fingerprint.name, overwrite=True) as partial:
                partial.write_bytes(fingerprint.read_bytes())
            write_json(self.model_folder / "plans.json", self.plans_manager.plans)
            write_json(self.model_folder / "dataset.json", self.dataset_json)
            write_json(self.model_folder / PROFILE_FILE, self.profile.model_dump(mode="json"))
        self.print_to_log_file(self.configuration_manager, self.recipe, also_print_to_console=False)

    def run_training(self) -> None:
        self.on_train_start()
        self.schedule.start()
        saved = time.monotonic()
        while self.schedule.progress < 1:
            self.on_epoch_start()
            self._train_mode()
            losses: list[Tensor] = []
            while len(losses) < self.num_iterations_per_epoch and self.schedule.progress < 1:
                if not self.norms_frozen and self.schedule.progress >= 1 - (self.recipe.frozen_norm_share or 0):
                    self.settle_norms()
                losses.append(self.train_step(next(self.dataloader_train))["loss"])
                self.schedule.advance(self.device)
                if self.pause.is_set():
                    break
            if self.schedule.progress >= 1 and not self.norms_frozen:
                self.settle_norms()
            self._end_epoch(torch.stack(losses))
            if self.pause.is_set() and self.schedule.progress < 1:
                self.save_progress()
                return
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                self.save_progress()
                saved = time.monotonic()
            self.current_epoch += 1
        self.on_train_end()

    def mixed_precision(self, data: Tensor) -> torch.autocast:
        """16 bits on a GPU, and on a processor that has instructions for them; on others, they are slower than 32."""
        coarsest = data.shape[2:] // np.prod(self.configuration_manager.pool_op_kernel_sizes, axis=0)
        native = self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and min(coarsest) >= BFLOAT16_EDGE
        return torch.autocast(self.device.type, enabled=bool(native) or self.device.type == "cuda")

    def _forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and the finest logits."""
        with self.mixed_precision(batch["data"]):
            outputs = self.network(batch["data"])
        outputs = outputs if isinstance(outputs, list) else [outputs]
        if len(self.names) < len(self.info.protocol.names):
            outputs = [output[:, [self.info.protocol.names.index(name) for name in self.names]] for output in outputs]
        return self.loss(outputs, batch["target"], batch["mask"]), outputs[0]

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """Nothing here waits for the GPU."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.initial_lr * self.decay(self.schedule.progress)
        self.optimizer.zero_grad(set_to_none=True)
        loss, _ = self._forward(self.teach(batch))
        scaler = self.grad_scaler or torch.GradScaler(self.device.type, enabled=False)
        scaler.scale(loss).backward()
        scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), GRADIENT_LIMIT)
        scaler.step(self.optimizer)
        scaler.update()
        return {"loss": loss.detach()}

    def validation_step(self, batch: Batch) -> dict[str, Any]:
        loss, logits = self._forward(batch)
        found, truth = (logits > 0) & batch["mask"], batch["target"] & batch["mask"]
        counts = {"tp_hard": found & truth, "fp_hard": found & ~truth, "fn_hard": ~found & truth}
        return {"loss": loss.item()} | {key: voxels.sum(VOXELS).cpu().numpy() for key, voxels in counts.items()}

    def _norms(self) -> list[_BatchNorm]:
        return [module for module in self.network.modules() if isinstance(module, _BatchNorm)]

    def _train_mode(self) -> None:
        self.network.train()
        for norm in self._norms():
            norm.train(not self.norms_frozen)

    @torch.no_grad()
    def settle_norms(self) -> None:
        """Replace BatchNorm's lagging running statistics by plain averages, and keep them from here on.

        Any steps that follow fit the weights to the statistics that prediction uses, not to those of a tiny batch.
        """
        for count in range(1, int(np.clip(self.schedule.steps * CHECKING_SHARE, 4, SETTLING_BATCHES)) + 1):
            for norm in self._norms():
                norm.momentum = 1 / count
            with torch.compiler.set_stance("force_eager"):
                self._forward(next(self.dataloader_train))
        self.norms_frozen = True
        self._train_mode()

    def _end_epoch(self, losses: Tensor) -> None:
        if not losses.isfinite().any() or not all(w.isfinite().all() for w in self.network.state_dict().values()):
            raise InputError("Training diverged: its numbers are no longer finite. Lower the recipe's learning_rate.")
        self.logger.log("lrs", self.optimizer.param_groups[0]["lr"], self.current_epoch)
        self.on_train_epoch_end([{"loss": losses.nanmean().item()}])
        with torch.no_grad(), np.errstate(invalid="ignore"):
            self.on_validation_epoch_start()
            batches = range(max(2, round(len(losses) * CHECKING_SHARE)))
            self.on_validation_epoch_end([self.validation_step(next(self.dataloader_val)) for _ in batches])
        self.logger.log("epoch_end_timestamps", time.time(), self.current_epoch)
        loss, dice = (self.logger.get_value(key, -1) for key in ("train_losses", "mean_fg_dice"))
        patients = "training" if self.fold == "all" else "held-out"
        self.print_to_log_file(
            f"Fold {self.fold}: {self.schedule.progress:.0%}, step {self.schedule.steps}, loss {loss:.3f}, "
            f"Dice on patches of {patients} patients {dice:.3f}"
        )

    def save_progress(self) -> None:
        self.save_checkpoint(str(Path(self.output_folder, "checkpoint_latest.pth")))
        if self.local_rank == 0:
            with rc_context():  # nnU-Net changes Matplotlib's style for the whole process
                self.logger.plot_progress_png(self.output_folder)

    def save_checkpoint(self, filename: str) -> None:
        """In one step, so that a job that is killed meanwhile can still resume."""
        if self.local_rank == 0 and not self.disable_checkpointing:
            self.my_init_kwargs["schedule"] = {"progress": self.schedule.progress, "steps": self.schedule.steps}
            with new_file(Path(filename), overwrite=True) as partial:
                super().save_checkpoint(str(partial))

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        recorded = read_checkpoint(Path(filename_or_checkpoint))["init_args"]
        if recorded["dataset_json"] != self.dataset_json or recorded["plans"] != self.my_init_kwargs["plans"]:
            raise InputError(
                f"{filename_or_checkpoint} belongs to other data or plans. Train this fold from the start."
            )
        super().load_checkpoint(filename_or_checkpoint)
        self.schedule.progress, self.schedule.steps = recorded["schedule"]["progress"], recorded["schedule"]["steps"]

    def perform_actual_validation(self, save_probabilities: bool = False, deadline: float | None = None) -> None:
        if self.fold == "all":
            self.print_to_log_file("This model saw every case, so there are no held-out figures.")
        elif self.local_rank == 0:
            self.set_deep_supervision_enabled(False)
            scores = validate(self, save_probabilities=save_probabilities, deadline=deadline)
            self.set_deep_supervision_enabled(self.enable_deep_supervision)
            listed = ", ".join(f"{name} {score:.3f}" for name, score in scores.items())
            self.print_to_log_file(f"Fold {self.fold}: DSC on held-out patients, where contoured: {listed}")
