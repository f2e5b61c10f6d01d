"""Seconds a training step, loading and augmentation included, beside nnUNetTrainer with the same network and patch."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks import datasets
from benchmarks.timing import Cost, Row

TRAINERS = ("PelvicSATrainer", "nnUNetTrainer")


def time_steps(dataset_id: str, plans_name: str, trainer_name: str, device: str) -> None:
    """Set up as ``nnUNetv2_train`` does, and warm up, which covers compiling. Then wait for a line, and time."""
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    def seconds_a_step(steps: int) -> float:
        start = time.perf_counter()
        losses = [trainer.train_step(next(trainer.dataloader_train))["loss"] for _ in range(steps)]
        float(losses[-1])  # waits for the GPU
        return (time.perf_counter() - start) / steps

    torch.backends.cudnn.benchmark = True
    arguments = dataset_id, "3d_fullres", "all", trainer_name, plans_name
    trainer = get_trainer_from_args(*arguments, device=torch.device(device))
    trainer.on_train_start()
    trainer.network.train()
    seconds_a_step(3)
    print("timing: ready", flush=True)
    input()
    seconds_a_step(25 if device == "cuda" else 10)  # empties the loader's queue
    seconds = seconds_a_step(60 if device == "cuda" else 30)
    print("timing:", seconds, torch.cuda.max_memory_allocated() / 2**30, flush=True)
    trainer.disable_checkpointing = True
    trainer.on_train_end()


def compare(number: int, size: str, device: str) -> Row:
    """The two warm up side by side, and are timed in turn. The memory is the GPU's."""
    from nnunet_pelvic import paths
    from nnunet_pelvic.trainers.preparation import Dataset

    dataset = Dataset(paths.raw_dataset(number))
    plans = dataset.plan(size)
    dataset.preprocess(plans)
    commands = [[sys.executable, "-m", __name__, str(number), plans.plans_name, name, device] for name in TRAINERS]
    children = [subprocess.Popen(c, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for c in commands]

    def answer(child: subprocess.Popen) -> list[str]:
        return next(line for line in child.stdout if line.startswith("timing:")).split()[1:]

    def cost(child: subprocess.Popen) -> Cost:
        print(file=child.stdin, flush=True)
        figures = answer(child)
        child.communicate()
        return Cost(*map(float, figures))

    try:
        for child in children:
            answer(child)
        theirs, ours = map(cost, reversed(children))  # nnU-Net's loader is busy until its process has ended
    finally:
        for child in children:
            child.kill()
    return Row(f"a training step, size {size}, {device}", ours, TRAINERS[1], theirs)


def run(data: Path, scratch: Path) -> list[Row]:
    return [compare(datasets.head_neck(data), "small", "cpu")]


if __name__ == "__main__":
    time_steps(*sys.argv[1:])
