from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.options import Overwrite


def command(
    model: Annotated[Path, Argument(metavar="MODEL", help="The folder that `train` or `distill` printed.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE.zip", help="The package to write.")],
    fold: Annotated[
        list[str] | None, Option(help="Package only this fold. Repeatable.  [default: those that belong together]")
    ] = None,
    int8: Annotated[bool, Option(help="Try INT8, and keep it if it agrees with float.")] = True,
    overwrite: Overwrite = False,
) -> None:
    """Put a model into one file, compiled for the CPU."""
    from nnunet_pelvic.inference.package import package
    from nnunet_pelvic.model.card import describe_compilation

    manifest = package(model, output, folds=fold or (), int8=int8, overwrite=overwrite)
    print(*describe_compilation(manifest), output, sep="\n")
