from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.options import Device, Minutes, Overwrite


def command(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model folder or a package.")],
    unlabelled: Annotated[Path | None, Option(metavar="EXPORT", help="More CTs; they need no contours.")] = None,
    test: Annotated[
        Path | None, Option(metavar="EXPORT", help="Patients to compare on.  [default: the dataset's held-out ones]")
    ] = None,
    width: Annotated[
        int | None, Option(help="The student's features at the first level.  [default: 16 at most]")
    ] = None,
    minutes: Minutes = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Train one narrow network from a fold ensemble. The last line is its model folder."""
    from nnunet_pelvic.trainers.distill import distill

    result = distill(
        model, unlabelled=unlabelled, test=test, width=width, minutes=minutes, device=device, overwrite=overwrite
    )
    print("On held-out patients:" if result.held_out else "On TRAINING patients, which flatters both (see --test):")
    print(result.evaluation)
    print(result.verdict)
    print(result.student)
