"""Networks run by torch, on a GPU if there is one."""

import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import shape3
from nnunet_pelvic.geometry.memory import HOST, Memory
from nnunet_pelvic.networks.pelvic_unet import Decoder

log = logging.getLogger(__name__)

BLENDING_SHARE = 0.5  # of a GPU's free memory; a slab of tiles that needs more is blended on the host
SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")


def choose_device(name: str | None = None) -> torch.device:
    """The device of that name, or the best one that works. A job that has reserved a GPU never gets the CPU."""
    if name is not None:
        problem = device_problem(name)
        if problem:
            raise InputError(f"Device {name!r} cannot be used: {problem}. Give --device cpu, or one that works.")
        return torch.device(name)
    is_reserved = any(os.environ.get(variable) for variable in SLURM_GPU_VARIABLES)
    if not is_reserved and not has_gpu():
        return torch.device("cpu")
    problem = device_problem("cuda")
    if not problem:
        return torch.device("cuda")
    if is_reserved:
        raise InputError(f"This job has reserved a GPU, but {problem}. Or ask for no GPU, and give --device cpu.")
    _warn_once(f"The GPU is not used, since {problem}.")
    return torch.device("cpu")


def has_gpu() -> bool:
    """Whether this process is meant to see an NVIDIA GPU, whether or not torch can use it."""
    if torch.cuda.is_available():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return "GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout


def device_problem(name: str) -> str | None:
    """Why a convolution does not run there. Memory alone can be had on a GPU that torch has no kernels for."""
    try:
        ones = torch.ones((1, 4, 3, 3, 3), device=name)
        functional.conv3d(ones, ones).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        if not name.startswith("cuda"):
            return cause
        if "out of memory" in cause:
            return "its memory is full; close other programs on it"
        return (
            f"torch {torch.__version__} fails on it ({cause}); install the build of torch for this card and driver "
            "from pytorch.org"
        )
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def for_prediction(network: nn.Module) -> nn.Module:
    """Merge BatchNorms and channel shuffles into the convolutions beside them, in place."""
    for block in network.eval().modules():
        if isinstance(block, Decoder):
            block.fold_shuffles()
        if isinstance(block, nn.Sequential):
            for index, (first, second) in enumerate(pairwise(list(block))):
                if isinstance(first, nn.Conv3d) and isinstance(second, nn.BatchNorm3d):
                    block[index], block[index + 1] = fuse_conv_bn_eval(first, second), nn.Identity()
    return network


class _OneDnnConv3d(nn.Conv3d):
    """For one small tile, torch would pick a plain convolution that takes three times as long."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        padding, stride = shape3(self.padding), self.stride
        return torch.mkldnn_convolution(x, self.weight, self.bias, padding, stride, self.dilation, self.groups)


class TorchEnsemble:
    """Args:
    networks: They are changed in place, and are for prediction only from then on.
    patch: The plans' patch size, of two axes for a 2D network.
    forward: The plans' transposition from the image's axes to the network's.
    """

    def __init__(
        self, networks: Sequence[nn.Module], patch: Sequence[int], forward: Sequence[int], device: torch.device
    ) -> None:
        self.flat, self.forward, self.backward = len(patch) == 2, tuple(forward), np.argsort(forward).tolist()
        self.patch, self.size, self.device = shape3(np.take([1, *patch][-3:], self.backward)), len(networks), device
        self.layout = torch.channels_last if self.flat else torch.channels_last_3d
        self.networks = [network.to(device, memory_format=self.layout).eval() for network in networks]  # type: ignore[call-overload]
        if device.type == "cpu" and torch.backends.mkldnn.is_available():
            for module in (module for network in networks for module in network.modules()):
                if type(module) is nn.Conv3d and module.padding_mode == "zeros" and isinstance(module.padding, tuple):
                    module.__class__ = _OneDnnConv3d

    @torch.no_grad()
    def logits(self, tile: NDArray, member: int) -> Any:
        x = torch.from_numpy(tile).to(self.device).permute(self.forward)[None]
        x = (x if self.flat else x[None]).contiguous(memory_format=self.layout)
        logits = self._logits(self.networks[member], x)
        logits = (logits[:, None] if self.flat else logits).permute(0, *(axis + 1 for axis in self.backward))
        logits = logits.contiguous().float()
        return logits.numpy() if self.device.type == "cpu" else logits

    def release(self) -> None:
        """Torch frees what a tile needed by itself."""

    def _logits(self, network: nn.Module, x: torch.Tensor) -> torch.Tensor:
        """A GPU computes in float16, as nnU-Net's prediction does, unless that overflows."""
        try:
            if self.device.type == "cuda":
                with torch.autocast("cuda"):
                    logits = network(x)[0]
                if logits.isfinite().all():
                    return logits
            return network(x)[0]
        except torch.OutOfMemoryError as error:
            raise InputError(
                "One tile does not fit into the GPU's free memory. Close other programs on it, or give --device cpu."
            ) from error

    def memory(self, values: int = 0) -> Memory:
        if self.device.type == "cpu":
            return HOST
        is_full = False
        if self.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(self.device)
            is_full = values * torch.float32.itemsize > BLENDING_SHARE * free_bytes
        return Memory(torch, "cpu" if is_full else self.device)
