"""One network and its optimiser on one device: the training step, whatever the precision, compiled or not."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from nnunet_pelvic import internals
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.recipe import ResolvedRecipe
from nnunet_pelvic.trainers.data.patches import Batch
from nnunet_pelvic.trainers.losses import Loss, deeply_supervised, dice_bce, weighted_cross_entropy
from nnunet_pelvic.trainers.muon import Muon

log = logging.getLogger(__name__)

GRADIENT_LIMIT = 12.0
BFLOAT16_EDGE = 4  # on a thinner feature map, oneDNN's 16-bit weight gradients can be garbage


def training_precision(device: torch.device, patch: Sequence[int], strides: Sequence[Sequence[int]]) -> torch.dtype:
    """bfloat16 where the device has it, since it cannot overflow; otherwise float16 on a GPU, and float32 on a CPU."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    is_thick = min(patch // np.prod(strides, axis=0)) >= BFLOAT16_EDGE
    if device.type == "cpu" and is_thick and internals.processor_has_bfloat16():
        return torch.bfloat16
    return torch.float32


class Learner:
    """Under DDP, every process has one.

    Args:
        outputs: The network's outputs that batches have targets for; by default all.
        compiled: Whether to try `torch.compile`. Where that fails, steps run without it.
    """

    def __init__(
        self,
        network: Any,
        recipe: ResolvedRecipe,
        device: torch.device,
        precision: torch.dtype,
        *,
        outputs: Sequence[int] | None = None,
        compiled: bool = False,
    ) -> None:
        self.device, self.precision, self.outputs = device, precision, outputs
        self.network = network.to(device, memory_format=torch.channels_last_3d)
        if not recipe.deep_supervision:  # DDP would wait for the gradients of the heads that are never run
            self.network.decoder.seg_layers[:-1].requires_grad_(False)
        self._shared = self.network
        if distributed.is_available() and distributed.is_initialized():
            on_gpu = device.type == "cuda"
            if on_gpu:
                self.network = nn.SyncBatchNorm.convert_sync_batchnorm(self.network)
            self._shared = DistributedDataParallel(self.network, device_ids=[device] if on_gpu else None)
        self._norms = [part for part in self.network.modules() if isinstance(part, nn.BatchNorm3d | nn.SyncBatchNorm)]
        self.norms_frozen = False
        self._criterion = _criterion(recipe)
        self.optimiser = _optimiser(self.network, recipe, precision)
        self.scaler = torch.GradScaler(device.type, enabled=precision == torch.float16)
        self._compiled = None
        if compiled:
            torch.compiler.reset()  # what an earlier stage compiled counts towards torch's limit
            self._compiled = torch.compile(self.assess, dynamic=False)

    def autocast(self) -> contextlib.AbstractContextManager:
        if self.precision == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.precision)

    def assess(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and the finest logits."""
        with self.autocast():
            logits = self._shared(batch["data"])
        levels = logits if isinstance(logits, list) else [logits]
        if self.outputs is not None:
            levels = [level[:, self.outputs] for level in levels]
        return deeply_supervised(self._criterion, levels, batch["target"], batch["mask"]), levels[0]

    def step(self, batch: Batch, learning_rate: float) -> Tensor:
        """Returns the loss, without waiting for a GPU. A batch that overflows has no gradient."""
        with self._explaining_lack_of_memory(batch):
            loss = self._differentiate(batch)
            self.scaler.unscale_(self.optimiser)
            weights = [weight for weight in self.network.parameters() if weight.grad is not None]
            nn.utils.clip_grad_norm_(weights, GRADIENT_LIMIT)
            for weight in weights:
                weight.grad.nan_to_num_(0.0, 0.0, 0.0)
            for group in self.optimiser.param_groups:
                group["lr"] = learning_rate
            self.scaler.step(self.optimiser)
            self.scaler.update()
        return loss.detach()

    def _differentiate(self, batch: Batch) -> Tensor:
        self.optimiser.zero_grad(set_to_none=True)
        try:
            loss, _ = (self._compiled or self.assess)(batch)
            self.scaler.scale(loss).backward()
        except Exception as error:  # compiling can fail in many ways; any other fault recurs without it
            if self._compiled is None or isinstance(error, torch.OutOfMemoryError):
                raise
            log.warning("torch.compile failed (%s), so training goes on without it.", str(error).partition("\n")[0])
            self._compiled = None
        else:
            return loss
        return self._differentiate(batch)

    @contextlib.contextmanager
    def _explaining_lack_of_memory(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            count, _, *patch = batch["data"].shape
            raise InputError(
                f"A batch of {count} patches of {' x '.join(map(str, patch))} voxels does not fit into the GPU's free "
                "memory. Close other programs on it, use a larger one, or train with --size small. Or set a smaller "
                "patch or batch_size in the protocol's [recipe], and convert again."
            ) from error

    def train_mode(self) -> None:
        self.network.train()
        for norm in self._norms:
            norm.train(not self.norms_frozen)

    @property
    def norms_are_finite(self) -> bool:
        return all(statistic.isfinite().all() for norm in self._norms for statistic in norm.buffers())

    @torch.no_grad()
    def average_norms(self, batches: Iterable[Batch]) -> None:
        """Replace BatchNorm's running statistics, which lag and may have overflowed, by averages over these batches."""
        momenta = [norm.momentum for norm in self._norms]
        for norm in self._norms:
            norm.reset_running_stats()
            norm.momentum = None
        self.network.train()
        for batch in batches:
            with contextlib.nullcontext() if self.precision == torch.float16 else self.autocast():
                self.network(batch["data"])
        for norm, momentum in zip(self._norms, momenta, strict=True):
            norm.momentum = momentum
        self.train_mode()

    def freeze_norms(self) -> None:
        """Later steps fit the weights to the statistics that prediction uses, not to those of a tiny batch."""
        self.norms_frozen = True
        self.train_mode()

    def resume(self, checkpoint: dict[str, Any]) -> None:
        """From any device's checkpoint: how the optimiser computes is for this device to say."""
        self.network.load_state_dict(checkpoint["network_weights"])
        groups = self.optimiser.state_dict()["param_groups"]
        self.optimiser.load_state_dict({"state": checkpoint["optimizer_state"]["state"], "param_groups": groups})
        if checkpoint["grad_scaler_state"]:
            self.scaler.load_state_dict(checkpoint["grad_scaler_state"])


def _criterion(recipe: ResolvedRecipe) -> Loss:
    if recipe.loss == "weighted-entropy":
        return weighted_cross_entropy
    return partial(dice_bce, entropy_weight=recipe.entropy_weight)


def _optimiser(network: nn.Module, recipe: ResolvedRecipe, precision: torch.dtype) -> torch.optim.Optimizer:
    if recipe.optimiser == "muon":
        precision = precision if precision == torch.bfloat16 else torch.float32
        return Muon(network, recipe.learning_rate, precision, weight_decay=recipe.adam_decay)
    return torch.optim.Adam(network.parameters(), recipe.learning_rate, weight_decay=recipe.adam_decay)
