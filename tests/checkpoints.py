"""Ways to change a trained fold."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import torch


def edit(fold: Path, change: Callable[[dict], object]) -> None:
    """Save the checkpoint again, with sound CRCs."""
    checkpoint = torch.load(fold / "checkpoint_final.pth", weights_only=False)
    change(checkpoint)
    torch.save(checkpoint, fold / "checkpoint_final.pth")


def as_timed(fold: Path, seconds: float, steps: int) -> None:
    edit(fold, lambda checkpoint: checkpoint["init_args"]["schedule"].update(seconds=seconds, steps=steps))


def zero_member(file: Path, ending: str) -> None:
    """Fill one file of a zip with zeros where it lies, as a bad disk would."""
    with zipfile.ZipFile(file) as archive:
        content = archive.read(next(name for name in archive.namelist() if name.endswith(ending)))
    file.write_bytes(file.read_bytes().replace(content, bytes(len(content)), 1))


def zeroed(fold: Path) -> None:
    zero_member(fold / "checkpoint_final.pth", "/data/0")


def truncated(fold: Path) -> None:
    file = fold / "checkpoint_final.pth"
    file.write_bytes(file.read_bytes()[:-5000])


def not_finite(fold: Path) -> None:
    edit(fold, lambda checkpoint: next(iter(checkpoint["network_weights"].values()))[0].fill_(torch.inf))


DAMAGE = [zeroed, truncated, not_finite]
