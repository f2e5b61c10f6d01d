"""What a trainer is asked to do, beyond what nnU-Net's constructor can say."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.trainers.data.cases import TrainingCase

MINUTES_VARIABLE = "NNUNET_PELVIC_MINUTES"


@dataclass(frozen=True)
class Run:
    """One fold's training. The trainer gets it when it is built, and nothing changes it afterwards.

    Attributes:
        model: The model folder to write in; by default the one that nnU-Net would choose.
        seconds: How long the fold trains, over all its restarts; by default, as long as the recipe's epochs take.
        deadline: When a timed fold must be trained and scored, by `time.monotonic`.
        base: A model to fine-tune.
        beliefs: For a student, the folder among each stage's data that holds what its teacher believes of each case.
        unlabelled: More cases, which only the teacher labels.
    """

    model: Path | None = None
    seconds: float | None = None
    deadline: float | None = None
    base: Path | None = None
    beliefs: str | None = None
    unlabelled: tuple[TrainingCase, ...] = ()

    @classmethod
    def from_environment(cls) -> Self:
        """The run of ``nnUNetv2_train``."""
        text = os.environ.get(MINUTES_VARIABLE)
        if not text:
            return cls()
        try:
            minutes = float(text)
        except ValueError:
            minutes = math.nan
        if not 0 < minutes < math.inf:
            raise InputError(f"{MINUTES_VARIABLE} is {text!r}. Set it to a number above zero, or unset it.")
        return cls(seconds=60 * minutes)
