from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.options import Device, Orientation, Overwrite


def command(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model folder, or totalsegmentator.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE.zip", help="The package to write.")],
    fold: Annotated[
        list[str] | None, Option(help="Package only this fold. Repeatable.  [default: those that belong together]")
    ] = None,
    int8: Annotated[bool | None, Option(help="Try INT8, and keep it if it passes.  [default: where it gains]")] = None,
    scans: Annotated[
        Path | None, Option(metavar="EXPORT", help="CTs to calibrate and check on.  [default: the model's dataset]")
    ] = None,
    template: Annotated[str | None, Option("-t", "--template", help="What totalsegmentator is to draw.")] = None,
    orientation: Orientation = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Put a model into one file, compiled for the CPU."""
    from nnunet_pelvic.inference.package import package
    from nnunet_pelvic.model.card import describe_compilation

    manifest = package(
        model,
        output,
        folds=fold or (),
        int8=int8,
        scans=scans,
        template=template,
        orientation=orientation and orientation.upper(),
        device=device,
        overwrite=overwrite,
    )
    print(*describe_compilation(manifest), output, sep="\n")
