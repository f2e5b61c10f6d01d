"""Networks run by torch, on a GPU if there is one."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import shape3
from nnunet_pelvic.networks.pelvic_unet import Decoder


def choose_device(name: str | None = None) -> torch.device:
    """The device of that name, or the best one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Device {name!r} cannot be used here. Leave --device out, or give cpu or cuda.") from error
    return device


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

    @torch.inference_mode()
    def __call__(self, tile: NDArray, members: int) -> tuple[NDArray, NDArray | None]:
        x = torch.from_numpy(tile).to(self.device).permute(self.forward)[None]
        x = (x if self.flat else x[None]).contiguous(memory_format=self.layout)
        with torch.autocast(self.device.type, enabled=self.device.type == "cuda"):
            outputs = torch.stack([network(x)[0] for network in self.networks[:members]])
        outputs = (outputs[:, :, None] if self.flat else outputs).permute(0, 1, *(axis + 2 for axis in self.backward))
        logits = outputs.mean(0, dtype=torch.float32).contiguous().cpu().numpy()
        return logits, (outputs > 0).mean(0, dtype=torch.float32).contiguous().cpu().numpy() if members > 1 else None
