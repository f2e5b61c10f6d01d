from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from nnunet_pelvic.cli.options import DatasetId, Device, Minutes, Orientation, SlurmMinutes, SlurmOptions, UseSlurm


class SizeOption(StrEnum):
    full = "full"
    paper = "paper"
    small = "small"


def command(
    dataset: DatasetId,
    more_folds: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    size: Annotated[
        SizeOption | None,
        Option(help="Our best recipe, the paper's own, or a narrow network that learns on a CPU.  [default: full]"),
    ] = None,
    folds: Annotated[
        list[str] | None, Option(metavar="0 1 ..|all", help="all is one model on every case.  [default: five folds]")
    ] = None,
    minutes: Minutes = None,
    base: Annotated[Path | None, Option("--from", metavar="MODEL", help="Fine-tune this nnU-Net model.")] = None,
    orientation: Orientation = None,
    device: Device = None,
    slurm: UseSlurm = False,
    slurm_minutes: SlurmMinutes = 1440,
    slurm_option: SlurmOptions = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Train these folds again. They stay until the new ones are finished.")
    ] = False,
) -> None:
    """Plan, preprocess and train. The last line is the model folder."""
    if more_folds and not folds:
        raise BadParameter(f"unexpected argument {more_folds[0]!r}")
    from nnunet_pelvic.cluster import Slurm
    from nnunet_pelvic.trainers.train import train

    model = train(
        dataset,
        size=size.value if size else None,
        folds=[*(folds or ()), *(more_folds or ())],
        minutes=minutes,
        base=base,
        orientation=orientation and orientation.upper(),
        device=device,
        slurm=Slurm.from_text(slurm_minutes, slurm_option or ()) if slurm else None,
        overwrite=overwrite,
    )
    print(model)
