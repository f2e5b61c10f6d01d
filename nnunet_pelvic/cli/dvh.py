"""``nnunet-pelvic dvh``"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.options import OptionalProtocol, Overwrite, PlanChoice, StructureSetChoice


def command(
    structures: Annotated[Path, Argument(help="An RTSTRUCT, a folder that holds one, or a mask folder.")],
    dose: Annotated[Path, Argument(help="An RTDOSE, a folder of beam doses with their plan, or NIfTI or NRRD in Gy.")],
    output: Annotated[Path, Option("-o", "--output", help="The CSV file to write.")],
    protocol: OptionalProtocol = None,
    index: Annotated[
        list[str] | None, Option("--index", help="One more index, such as D0.03cc, V45Gy or V45Gy_cc. Repeatable.")
    ] = None,
    compare: Annotated[
        Path | None, Option(help="Eclipse's DVH text export, or an RTDOSE that holds DVHs, to check against.")
    ] = None,
    structure_set: StructureSetChoice = None,
    plan: PlanChoice = None,
    dose_unit: Annotated[str | None, Option(help="Gy or cGy: the unit of a NIfTI or NRRD dose.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Compute one patient's DVH indices. No CT is needed."""
    from nnunet_pelvic.evaluation.dvh_table import dvh_table

    dvh_table(
        structures,
        dose,
        output,
        protocol=protocol,
        indices=index or (),
        compare=compare,
        structure_set=structure_set,
        plan=plan,
        dose_unit=dose_unit,
        overwrite=overwrite,
    )
    print(output)
