"""One real training step and one tile of each paper's network, at its full size and without compiling."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.timing import Row, time_call
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.model.torch_backend import TorchEnsemble, for_prediction
from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.trainers.jobs import FoldJob
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.run import Run


def one_step(site: str, number: int, scratch: Path) -> Iterator[Row]:
    dataset = Dataset(convert(write_export(phantom(site, 0), scratch / site), number, site).folder)
    plans = dataset.plan("paper")
    dataset.preprocess(plans)
    brief = Run(seconds=1)  # too short to be worth compiling
    trainer = FoldJob(plans, dataset.preprocessed, "3d_fullres", "all", run=brief).trainer()
    trainer.on_train_start()
    batch, losses = next(trainer.dataloader_train), []
    cost = time_call(
        lambda: losses.append(trainer.train_step(batch)["loss"].item()), repeats=3 if torch.cuda.is_available() else 1
    )
    parameters = sum(parameter.numel() for parameter in trainer.network.parameters())
    step = f"a step on {list(batch['data'].shape)}, loss {losses[0]:.3f}"
    yield Row(f"`{site}`, {parameters:,} parameters: {step}", cost)
    trainer.set_deep_supervision_enabled(False)
    tile = batch["data"][0, 0].cpu().numpy().copy()
    ensemble = TorchEnsemble([for_prediction(trainer.network)], tile.shape, (0, 1, 2), trainer.device)
    yield Row(
        f"`{site}`: one tile, {trainer.device}", time_call(lambda: ensemble.logits(tile, 0).max().item(), repeats=1)
    )


def run(data: Path, scratch: Path) -> Iterator[Row]:
    yield from one_step("pelvis", 4, scratch)
    yield from one_step("male-pelvis", 5, scratch)
