"""One step of the real trainer on a share of a fixed batch. Arguments: folder, rank, processes."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch import distributed

from nnunet_pelvic import internals, paths
from nnunet_pelvic.trainers.jobs import FoldJob
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.resunet import ResUNet3DTrainer
from nnunet_pelvic.trainers.run import Run


def gradients(rank: int, processes: int, *, bfloat16: bool = False) -> dict[str, torch.Tensor]:
    dataset = Dataset(paths.raw_dataset(1))
    trainer = FoldJob(dataset.plan("full"), dataset.preprocessed, "3d_fullres", "all", "cpu", Run(seconds=1)).trainer()
    torch.manual_seed(0)
    with patch.object(internals, "processor_has_bfloat16", return_value=bfloat16):
        trainer.initialize()
    trainer.network.eval()  # SyncBatchNorm needs GPUs
    shape = (2, 4, 16, 24, 24)
    batch = {"data": torch.randn(shape)[:, :1], "target": torch.rand(shape) > 0.8, "mask": torch.rand(shape) > 0.2}
    batch["mask"][0, 1] = False  # the processes have unequal shares of the supervised voxels
    trainer.learner.optimiser.step = lambda: None  # Muon would use up the gradients
    trainer.train_step({key: value.chunk(processes)[rank] for key, value in batch.items()})
    found = {name: parameter.grad.clone() for name, parameter in trainer.network.named_parameters()}
    if processes > 1:
        trainer.run_training()
        found["steps"] = torch.tensor(trainer.schedule.steps)
    return found


def train_without_deep_supervision_on_one_patch(folder: Path) -> None:
    """Its coarse heads are never run, and its batch is smaller than the number of processes."""
    dataset = Dataset(paths.raw_dataset(1))
    plans = dataset.plan("full")
    plans = plans.with_configurations({"3d_fullres": plans.configuration().changed(batch_size=1)})
    trainer = ResUNet3DTrainer.for_run(Run(model=folder), plans, "3d_fullres", "all", dataset.json, torch.device("cpu"))
    trainer.initialize()
    assert trainer.batch_size == 1
    for _ in range(2):  # DDP notices a missing gradient in the second step
        target = torch.rand(1, 4, 16, 24, 24) > 0.5
        trainer.train_step({"data": torch.randn(1, 1, 16, 24, 24), "target": target, "mask": target})


if __name__ == "__main__":
    folder, rank, processes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=processes)
    torch.save(gradients(rank, processes), folder / f"{rank}.pt")
    train_without_deep_supervision_on_one_patch(folder)
    distributed.destroy_process_group()
