"""Where arrays are worked on: NumPy's on the host, or torch's on a device. It imports no torch itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Memory:
    library: Any = np
    device: Any = "cpu"

    def zeros(self, shape: Sequence[int], kind: str = "float32") -> Any:
        return self.library.zeros(tuple(map(int, shape)), dtype=getattr(self.library, kind), device=self.device)

    def take(self, values: Any) -> Any:
        return self.library.asarray(values, device=self.device)

    def to_host(self, values: Any) -> NDArray:
        return np.asarray(self.library.asarray(values, device="cpu"))


HOST = Memory()
