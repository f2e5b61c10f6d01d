from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.options import Overwrite, PlanChoice, SeriesChoice, StructureSetChoice


def command(
    export: Annotated[Path, Argument(metavar="DICOM_DIR", help="A folder or zip with a CT and its RTSTRUCT.")],
    output: Annotated[Path, Option("-o", "--output", help="The mask folder; for several patients, a folder of them.")],
    series: SeriesChoice = None,
    structure_set: StructureSetChoice = None,
    plan: PlanChoice = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a CT and its RTSTRUCT into a mask folder."""
    from nnunet_pelvic.cohort.masks import export_masks

    for folder in export_masks(
        export, output, series=series, structure_set=structure_set, plan=plan, overwrite=overwrite
    ):
        print(folder)
