"""One step of the real trainer on a share of a fixed batch. Arguments: folder, rank, processes."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch import distributed

from nnunet_pelvic import internals, paths
from nnunet_pelvic.trainers.jobs import FoldJob
from nnunet_pelvic.trainers.preparation import Dataset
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


if __name__ == "__main__":
    folder, rank, processes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=processes)
    torch.save(gradients(rank, processes), folder / f"{rank}.pt")
    distributed.destroy_process_group()
