"""Graphs whose convolutions run in 8 bits, which must each know the range of their input.

With BatchNorm, that is much the same in every tile, and is calibrated. InstanceNorm stretches a tile by its own spread:
gas in a tile without air lies several times further out than in any other. So there the range is taken from each tile.

The first convolution stays float, since 8 bits would lose soft-tissue contrast. So does the last, for the surface.
"""

import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.model.compiled import Graph, quietly, serialised
from nnunet_pelvic.work import track

ATTENTION_OPERATIONS = ["ReduceMean", "Sigmoid", "Multiply", "Subtract", "Power"]
# Without VNNI, sums of full-range products overflow. Weights of 7 bits keep one package right on every processor.
WEIGHT_STEPS = 63
RANGE = 8.0  # a usual one, so that a norm's epsilon counts for as little as before
LEAKY_STEPS = 6  # of 255, for what a Leaky ReLU leaves below zero


def calibrated(graphs: Sequence[Graph], tiles: Sequence[NDArray]) -> list[Graph]:
    """The range of every layer's values is the widest that these tiles give."""
    core = quietly("openvino").Core()
    read = (core.read_model(*graph) for graph in graphs)
    return [serialised(_calibrated(graph, tiles)) for graph in track(read, "Calibrating INT8", len(graphs))]


def _convolutions(graph: Any) -> list[Any]:
    return [node for node in graph.get_ordered_ops() if node.get_type_name() == "Convolution"]


def _calibrated(graph: Any, tiles: Sequence[NDArray]) -> Any:
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # NNCF makes it look for CUDA
    nncf = quietly("nncf")
    nncf.set_log_level(logging.ERROR)
    graph.reshape([1, 1, *tiles[0].shape])
    first, *_, last = (node.get_friendly_name() for node in _convolutions(graph))
    scope_class = nncf.Scope if hasattr(nncf, "Scope") else nncf.IgnoredScope  # its former name
    scope = scope_class(names=[first, last], types=ATTENTION_OPERATIONS, validate=False)
    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE,
        disable_bias_correction=True,  # it doubles the error of these networks' logits near a surface
        activations_range_estimator_params=quietly(
            "nncf.quantization.range_estimator"
        ).RangeEstimatorParametersSet.MINMAX,
    )
    dataset = nncf.Dataset([tile[None, None] for tile in tiles])
    preset = nncf.QuantizationPreset.MIXED
    with redirect_stdout(StringIO()):  # its progress bar would stand among the folders that a command prints
        return nncf.quantize(
            graph, dataset, preset=preset, subset_size=len(tiles), ignored_scope=scope, advanced_parameters=advanced
        )


def self_scaling(graphs: Sequence[Graph]) -> list[Graph]:
    """Each convolution's input is scaled to fill its 8 bits. The InstanceNorm that follows undoes any scale."""
    core = quietly("openvino").Core()
    scaled = []
    for graph in (core.read_model(*each) for each in graphs):
        for convolution in filter(_is_normalised, _convolutions(graph)[1:]):
            values, weights = convolution.inputs()
            values.replace_source_output(_scaled(values.get_source_output()).output(0))
            weights.replace_source_output(_rounded(weights.get_source_output().get_node().data).output(0))
        graph.validate_nodes_and_infer_types()
        scaled.append(serialised(graph))
    return scaled


def _is_normalised(convolution: Any) -> bool:
    """Whether an InstanceNorm alone reads it, after its bias if it has one."""
    readers = [reader.get_node() for reader in convolution.output(0).get_target_inputs()]
    readers = [node for node in readers if node.get_type_name() != "ShapeOf"]
    if [node.get_type_name() for node in readers] == ["Add"]:
        is_bias = readers[0].input_value(1).get_node().get_type_name() == "Constant"
        return is_bias and _is_normalised(readers[0])
    return [node.get_type_name() for node in readers] == ["MVN"]


def _scaled(values: Any) -> Any:
    operations = quietly("openvino.opset13")
    axes = np.arange(5)
    largest = operations.reduce_max(values, axes, keep_dims=True)
    below = LEAKY_STEPS
    if values.get_node().get_type_name() != "PRelu":
        largest = operations.maximum(largest, operations.negative(operations.reduce_min(values, axes, keep_dims=True)))
        below = 128
    factor = operations.divide(np.float32(RANGE), operations.maximum(largest, np.float32(1e-3)))
    limits = np.float32(-RANGE * below / (255 - below)), np.float32(RANGE)
    return operations.fake_quantize(operations.multiply(values, factor), *limits, *limits, 256)


def _rounded(weights: NDArray) -> Any:
    operations = quietly("openvino.opset13")
    step = np.maximum(np.abs(weights).max(axis=(1, 2, 3, 4), keepdims=True), 1e-12) / np.float32(WEIGHT_STEPS)
    whole = operations.constant(np.round(weights / step).astype(np.int8))
    return operations.multiply(operations.convert(whole, np.float32), step)
