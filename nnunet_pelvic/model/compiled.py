"""Networks compiled for the CPU with OpenVINO. Running them needs no torch."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import shape3

LARGE_TILE_VOXELS = 500_000  # each fold's working memory is then freed after use, or five would hold gigabytes


def is_available() -> bool:
    return find_spec("openvino") is not None


def quietly(name: str) -> Any:
    """Import OpenVINO or NNCF. Both send usage reports over the network if they can import their telemetry."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_module(name)


class CompiledEnsemble:
    """`graphs` holds each fold's OpenVINO model as its XML and its weights."""

    def __init__(self, graphs: Sequence[tuple[bytes, bytes]]) -> None:
        core = quietly("openvino").Core()
        # Some processors would otherwise compute in 16 bits, which the package's check has not seen.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        self.models = [core.compile_model(core.read_model(*graph), "CPU", settings) for graph in graphs]
        self.patch, self.size = shape3(list(self.models[0].input().shape)[2:]), len(graphs)

    def __call__(self, tile: NDArray, members: int) -> tuple[NDArray, NDArray | None]:
        total = self._run(self.models[0], tile)
        if members == 1:
            return total, None
        votes = (total > 0).astype(np.float32)
        for model in self.models[1:members]:
            logits = self._run(model, tile)
            total += logits
            votes += logits > 0
        return total / members, votes / members

    def _run(self, model: Any, tile: NDArray) -> NDArray:
        logits = model.create_infer_request().infer([tile[None, None]], share_inputs=True)[0][0]
        if self.size > 1 and tile.size >= LARGE_TILE_VOXELS:
            model.release_memory()
        return logits
