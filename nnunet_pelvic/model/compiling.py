"""Turns a stage's torch networks into OpenVINO's graphs."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from nnunet_pelvic.model.compiled import CompiledEnsemble, Graph, quietly, serialised
from nnunet_pelvic.model.torch_backend import for_prediction
from nnunet_pelvic.model.trained import Stage
from nnunet_pelvic.work import track

SAME_LOGITS = 1e-3  # of the largest


class _OnCanonicalAxes(nn.Module):
    def __init__(self, network: nn.Module, forward: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        self.there, self.back = ((0, 1, *(int(axis) + 2 for axis in order)) for order in (forward, np.argsort(forward)))

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x.permute(self.there)).permute(self.back)


def float_graphs(stage: Stage) -> list[Graph]:
    """One for each fold. They take tiles of any shape that the poolings allow, and give torch's logits."""
    info = stage.info
    # Tracing runs the network, so it gets a tiny tile. The comparison gets one of another shape.
    traced, compared = (
        torch.randn(1, 1, *np.multiply(info.tile_step, size).tolist()) for size in ((2, 2, 2), (2, 2, 3))
    )
    graphs = []
    for network in track(stage.networks(), "Compiling", len(info.folds)):
        module = _OnCanonicalAxes(for_prediction(network), info.plans.transpose_forward).eval()
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = quietly("openvino").convert_model(module, example_input=traced, input=[1, 1, -1, -1, -1])
            expected = module(compared)[0].numpy()
        graphs.append(serialised(graph))
        compiled = CompiledEnsemble(graphs.__getitem__, 1, info.patch, "float32")
        error = np.abs(compiled.logits(compared[0, 0].numpy(), len(graphs) - 1) - expected).max()
        if not error <= SAME_LOGITS * np.abs(expected).max():
            raise RuntimeError(f"OpenVINO's logits differ from torch's by {error:.3g}")
    return graphs
