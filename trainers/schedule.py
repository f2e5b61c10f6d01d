"""How far a run has come, by steps or by the clock."""

import time

import torch
from torch import distributed

from nnunet_pelvic.trainers.run import Run

VALIDATION_SHARE = 0.08  # of its time, which a timed fold leaves for scoring its held-out patients
VALIDATION_SECONDS = 300.0  # at most
LEAST_SHARE = 0.5  # of its time, which a fold trains for however near its deadline is


class Schedule:
    """`progress` runs from 0 to 1. A timed run lasts its time, however many steps that makes."""

    def __init__(self, total_steps: int, run: Run, *, is_validated: bool) -> None:
        self.total_steps, self.run, self.is_validated = total_steps, run, is_validated
        self.progress = 0.0
        self.steps = 0
        self.start()

    def start(self) -> None:
        self._began = time.monotonic()
        self._progress_before = self.progress
        self._seconds = self.run.seconds
        if self.run.seconds is None or self.run.deadline is None or self.progress >= 1:
            return
        reserve = min(VALIDATION_SHARE * self.run.seconds, VALIDATION_SECONDS) if self.is_validated else 0
        available = self.run.deadline - reserve - self._began
        self._seconds = max(LEAST_SHARE * self.run.seconds, available / (1 - self.progress))

    def advance(self, device: torch.device) -> None:
        """Count one step, and all the time until now."""
        self.steps += 1
        if self._seconds is None:
            self.progress = min(self.steps / self.total_steps, 1.0)
            return
        self.progress = min(self._progress_before + (time.monotonic() - self._began) / self._seconds, 1.0)
        if distributed.is_available() and distributed.is_initialized():
            shared = torch.tensor(self.progress, dtype=torch.float64, device=device)
            distributed.broadcast(shared, 0)  # or the processes would stop at different steps
            self.progress = shared.item()

    def record(self) -> dict[str, float | None]:
        """What a checkpoint keeps: enough to resume, and to tell a short trial from a full run."""
        return {
            "progress": self.progress,
            "steps": self.steps,
            "total_steps": self.total_steps,
            "seconds": self.run.seconds,
        }

    def __str__(self) -> str:
        done = f"{self.progress:.0%}, step {self.steps}"
        gained = self.progress - self._progress_before
        if gained <= 0 or self.progress >= 1:
            return done
        minutes = (time.monotonic() - self._began) / gained * (1 - self.progress) / 60
        left = f"{minutes / 60:.1f} h" if minutes > 90 else f"{max(minutes, 1):.0f} min"
        return f"{done}, about {left} left"
