from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.comparing import (
    Aliases,
    ComparedProtocol,
    ComparedTemplate,
    ModelNames,
    Pseudonyms,
    Suffixes,
    parse_aliases,
)
from nnunet_pelvic.cli.options import CohortTable, Overwrite, PlanChoice, StructureSetChoice
from nnunet_pelvic.errors import InputError, name_some


def command(
    reference: Annotated[Path, Argument(help="The clinic's contours: DICOM, mask folders or label files.")],
    predictions: Annotated[list[Path], Argument(metavar="PREDICTION...", help="Each model's contours, likewise.")],
    output: Annotated[Path, Option("-o", "--output", help="The folder for the tables and the report.")],
    protocol: ComparedProtocol = None,
    template: ComparedTemplate = None,
    name: ModelNames = None,
    suffix: Suffixes = None,
    alias: Aliases = None,
    pseudonyms: Pseudonyms = None,
    cohort: CohortTable = None,
    structure_set: StructureSetChoice = None,
    plan: PlanChoice = None,
    skip_unpredicted: Annotated[
        bool, Option("--skip-unpredicted", help="Leave out cases that have no prediction; by default they are misses.")
    ] = False,
    tolerance: Annotated[float, Option(help="For surface DSC and added path length, in mm.")] = 2.0,
    criteria: Annotated[Path | None, Option(help="The clinic's tolerances and planning constraints, as TOML.")] = None,
    index: Annotated[list[str] | None, Option(help="A further DVH index, such as D0.1cc or V45Gy. Repeatable.")] = None,
    tps_dvh: Annotated[
        Path | None, Option(help="The planning system's DVHs, as a cross-check; for a cohort, a folder of CASE.txt.")
    ] = None,
    ratings: Annotated[list[Path] | None, Option(help="A CSV saved by the review page. Repeatable.")] = None,
    key: Annotated[list[Path] | None, Option(help="A review page's key, if it is not beside the ratings.")] = None,
    times: Annotated[Path | None, Option(help="A CSV with case, structure and correction_min.")] = None,
    manual_minutes: Annotated[float | None, Option(help="The time to contour one case from scratch.")] = None,
    metrics_only: Annotated[bool, Option("--metrics-only", help="No dose and no report; much faster.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Score predictions against reference contours, and write the report."""
    from nnunet_pelvic.evaluation.evaluate import evaluate

    evaluation = evaluate(
        reference,
        predictions,
        output,
        protocol=protocol,
        template=template,
        names=name or (),
        suffixes=suffix or (),
        aliases=parse_aliases(alias),
        pseudonyms=pseudonyms,
        cohort=cohort,
        structure_set=structure_set,
        plan=plan,
        skip_unpredicted=skip_unpredicted,
        tolerance_mm=tolerance,
        criteria=criteria,
        indices=index or (),
        tps_dvh=tps_dvh,
        ratings=ratings or (),
        keys=key or (),
        times=times,
        manual_minutes=manual_minutes,
        metrics_only=metrics_only,
        overwrite=overwrite,
    )
    print(evaluation)
    print(output / ("metrics.csv" if metrics_only else "report.html"))
    if evaluation.failed:
        raise InputError(
            f"The results are in {output}, but the contours of {name_some(evaluation.failed)} could not be used. "
            "See above or notes.csv for why."
        )
