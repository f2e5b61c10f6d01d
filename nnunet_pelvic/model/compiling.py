"""Compiles a stage's networks for the CPU, in INT8 if that gives the same structures as float."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nnunet_pelvic.files import saving
from nnunet_pelvic.model.compiled import CompiledEnsemble, quietly
from nnunet_pelvic.model.package_file import Compilation
from nnunet_pelvic.model.torch_backend import for_prediction
from nnunet_pelvic.model.trained import Stage
from nnunet_pelvic.scratch import scratch_folder
from nnunet_pelvic.work import track

# DSC between the INT8 and the float ensemble, pooled over the tiles of the check.
LEAST_AGREEMENT = 0.97
LEAST_MEAN_AGREEMENT = 0.985
FLOAT_OPERATIONS = ["ReduceMean", "Sigmoid", "Multiply", "Subtract", "Power"]  # shuffle attention


class _OnCanonicalAxes(nn.Module):
    def __init__(self, network: nn.Module, forward: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        self.there, self.back = ((0, 1, *(int(axis) + 2 for axis in order)) for order in (forward, np.argsort(forward)))

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x.permute(self.there)).permute(self.back)


def compile_stage(
    stage: Stage, calibration: Sequence[NDArray], check: Sequence[NDArray], outputs: dict[str, int]
) -> tuple[list[tuple[bytes, bytes]], Compilation]:
    """Each fold's XML and weights. Without tiles to calibrate and to check on, they are float.

    Args:
        outputs: The structures that the stage is for, and their outputs.
    """
    graphs = [_convert(network, stage) for network in track(stage.networks(), "Compiling", len(stage.info.folds))]
    if not calibration or not check:
        return [_serialise(graph) for graph in graphs], Compilation(precision="float32")
    quantised = [_serialise(_quantise(graph, calibration)) for graph in graphs]
    agreement = _agreement(stage, CompiledEnsemble(quantised), check, outputs)
    scores = list(agreement.values())
    if min(scores) >= LEAST_AGREEMENT and np.mean(scores) >= LEAST_MEAN_AGREEMENT:
        return quantised, Compilation(precision="int8", int8_agreement=agreement)
    return [_serialise(graph) for graph in graphs], Compilation(precision="float32", int8_agreement=agreement)


def _convert(network: nn.Module, stage: Stage) -> Any:
    forward = stage.info.plans.transpose_forward
    patch = stage.info.configuration.patch_size
    # Tracing runs the network, so it is given the least tile that the poolings allow.
    least = 2 * np.prod(stage.info.configuration.architecture.arch_kwargs["strides"], axis=0)
    example, shape = ([1, 1, *np.take(size, np.argsort(forward)).tolist()] for size in (least, patch))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = _OnCanonicalAxes(for_prediction(network), forward).eval()
        return quietly("openvino").convert_model(module, example_input=torch.zeros(example), input=shape)


def _quantise(graph: Any, tiles: Sequence[NDArray]) -> Any:
    nncf = quietly("nncf")
    nncf.set_log_level(logging.ERROR)
    # The first convolution sees soft-tissue contrast that 8 bits would lose, and the last places the surface.
    convolutions = [op.get_friendly_name() for op in graph.get_ordered_ops() if op.get_type_name() == "Convolution"]
    scope = nncf.IgnoredScope(names=[convolutions[0], convolutions[-1]], types=FLOAT_OPERATIONS, validate=False)
    # Without VNNI, sums of full-range products overflow; the fix keeps one package right on every processor.
    # NNCF's bias correction doubles the error of these networks' logits near a surface.
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE, disable_bias_correction=True)
    dataset = nncf.Dataset([tile[None, None] for tile in tiles])
    preset = nncf.QuantizationPreset.MIXED
    return nncf.quantize(
        graph, dataset, preset=preset, subset_size=len(tiles), ignored_scope=scope, advanced_parameters=advanced
    )


def _serialise(graph: Any) -> tuple[bytes, bytes]:
    with scratch_folder() as folder:
        file = folder / "network.xml"
        with saving(folder):
            quietly("openvino").save_model(graph, file, compress_to_fp16=False)
        return file.read_bytes(), file.with_suffix(".bin").read_bytes()


def _agreement(
    stage: Stage, compiled: CompiledEnsemble, tiles: Sequence[NDArray], outputs: dict[str, int]
) -> dict[str, float]:
    """A structure that neither form finds has not been checked, and counts as 0."""
    in_float = stage.ensemble(exact=True)
    chosen = list(outputs.values())
    both = np.zeros(len(outputs))
    sizes = np.zeros(len(outputs))
    for tile in track(tiles, "Checking INT8", len(tiles)):
        wanted = in_float(tile, in_float.size)[0][chosen] > 0
        found = compiled(tile, compiled.size)[0][chosen] > 0
        both += (wanted & found).sum(axis=(1, 2, 3))
        sizes += wanted.sum(axis=(1, 2, 3)) + found.sum(axis=(1, 2, 3))
    return dict(zip(outputs, np.round(2 * both / np.maximum(sizes, 1), 4).tolist(), strict=True))
