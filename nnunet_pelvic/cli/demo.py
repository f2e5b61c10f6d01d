from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Option


def command(
    output: Annotated[Path, Option("-o", "--output", help="A new folder for everything.")] = Path("nnunet-pelvic-demo"),
    minutes: Annotated[float, Option(min=0.01, help="How long to train.")] = 4.0,
) -> None:
    """Run the whole job on synthetic pelvic phantoms."""
    from nnunet_pelvic.trainers.demo import demo

    evaluation = demo(output, minutes=minutes)
    print(evaluation)
    print(f"Mean DSC as exported {fmean(score.dsc_exported for score in evaluation.scores):.3f}.")
    print("These patients are synthetic. The figures show that the tool works; this model must never contour a person.")
    print(output / "report" / "report.html")
