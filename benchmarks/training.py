"""Seconds a training step, loading and augmentation included, beside nnUNetTrainer with the same network and patch.

On a CPU, the small network on the head-and-neck cohort; on a GPU, the paper's on the pelvis patients.
"""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks import datasets
from benchmarks.timing import Cost, Row


def seconds_a_step(dataset_id: str, plans_name: str, trainer_name: str, device: str) -> float:
    """Set up as ``nnUNetv2_train`` does. The warm-up covers compiling, and empties the loader's queue."""
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    torch.backends.cudnn.benchmark = True
    trainer = get_trainer_from_args(
        dataset_id, "3d_fullres", "all", trainer_name, plans_name, device=torch.device(device)
    )
    trainer.on_train_start()
    trainer.network.train()
    for steps in (40, 100) if device == "cuda" else (10, 30):
        start = time.perf_counter()
        losses = [trainer.train_step(next(trainer.dataloader_train))["loss"] for _ in range(steps)]
        float(losses[-1])  # waits for the GPU
    return (time.perf_counter() - start) / steps


def run(data: Path, scratch: Path, device: str = "cpu") -> list[Row]:
    from nnunet_pelvic import paths
    from nnunet_pelvic.trainers.preparation import Dataset

    number = datasets.pelvis(data) if device == "cuda" else datasets.head_neck(data)
    dataset = Dataset(paths.raw_dataset(number))
    plans = dataset.plan("paper" if device == "cuda" else "small")
    dataset.preprocess(plans)

    def cost(trainer: str) -> Cost:
        command = [sys.executable, "-m", __name__, str(number), plans["plans_name"], trainer, device]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
        return Cost(float(next(line for line in lines if line.startswith("step ")).split()[1]))

    return [Row(f"a training step, {device}", cost("PelvicSATrainer"), "nnUNetTrainer", cost("nnUNetTrainer"))]


if __name__ == "__main__":
    print("step", seconds_a_step(*sys.argv[1:]))
