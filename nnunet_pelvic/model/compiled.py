"""Networks compiled for the CPU with OpenVINO. Running them needs no torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from numpy.typing import NDArray

from nnunet_pelvic.files import saving
from nnunet_pelvic.geometry.grid import Shape
from nnunet_pelvic.geometry.memory import HOST, Memory
from nnunet_pelvic.model.short_cuts import Precision
from nnunet_pelvic.scratch import scratch_folder

Graph = tuple[bytes, bytes]  # OpenVINO's XML, and its weights


def is_available() -> bool:
    return find_spec("openvino") is not None


def quietly(name: str) -> Any:
    """Import OpenVINO or NNCF. Both send usage reports over the network if they can import their telemetry."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_module(name)


def serialised(graph: Any) -> Graph:
    with scratch_folder() as folder:
        file = folder / "network.xml"
        with saving(folder):
            quietly("openvino").save_model(graph, file, compress_to_fp16=False)
        return file.read_bytes(), file.with_suffix(".bin").read_bytes()


def on_this_processor(precision: Precision) -> Precision:
    """One without instructions for bfloat16 computes in float32 instead."""
    if precision != "bfloat16" or "BF16" in quietly("openvino").Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return precision
    return "float32"


class CompiledEnsemble:
    """`graph` reads one fold's.

    One fold is prepared at a time, for one shape of tile. That takes a moment; but one that is prepared for any shape
    needs three times the memory, and five would hold gigabytes.
    """

    def __init__(self, graph: Callable[[int], Graph], size: int, patch: Shape, precision: Precision) -> None:
        self.graph, self.size, self.patch = graph, size, patch
        self.core = quietly("openvino").Core()
        # Left to itself, it would use 16 bits where the model's check has seen 32.
        hint = "bf16" if on_this_processor(precision) == "bfloat16" else "f32"
        self.settings = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        self._requests: dict[tuple[int, tuple[int, ...]], Any] = {}

    def logits(self, tile: NDArray, member: int) -> NDArray:
        shape = tile.shape
        if (member, shape) not in self._requests:
            self.release()
            graph = self.core.read_model(*self.graph(member))
            graph.reshape([1, 1, *shape])
            self._requests[member, shape] = self.core.compile_model(graph, "CPU", self.settings).create_infer_request()
        return self._requests[member, shape].infer([tile[None, None]], share_inputs=True, share_outputs=True)[0][0]

    def memory(self, values: int = 0) -> Memory:
        return HOST

    def release(self) -> None:
        self._requests.clear()
