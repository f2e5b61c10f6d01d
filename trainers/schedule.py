"""How far a run has come, by steps or by the clock."""

import time
from dataclasses import dataclass, field

import torch
from torch import distributed


@dataclass
class Schedule:
    """Attributes:
    seconds: If set, the run lasts this long, however many steps that makes.
    deadline: If set, by `time.monotonic`, the run is lengthened to end then.
    progress: From 0 to 1.
    """

    total_steps: int
    seconds: float | None = None
    deadline: float | None = None
    progress: float = 0.0
    steps: int = 0
    _last: float = field(default_factory=time.monotonic)

    def start(self) -> None:
        self._last = time.monotonic()
        if self.deadline is not None and self.progress < 1:
            self.seconds = max(self.seconds or 0, (self.deadline - self._last) / (1 - self.progress))

    def advance(self, device: torch.device) -> None:
        """Count one step, and all the time since the one before."""
        self.steps += 1
        if self.seconds is None:
            self.progress = min(self.steps / self.total_steps, 1.0)
            return
        before, self._last = self._last, time.monotonic()
        self.progress = min(self.progress + (self._last - before) / self.seconds, 1.0)
        if distributed.is_available() and distributed.is_initialized():
            shared = torch.tensor(self.progress, dtype=torch.float64, device=device)
            distributed.broadcast(shared, 0)  # or the processes would stop at different steps
            self.progress = shared.item()
