from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.contour import TEMPLATE_HELP, Xor
from nnunet_pelvic.cli.options import Keyholes, Overwrite, SeriesChoice, StructureSetChoice, Verify


def command(
    patient: Annotated[Path, Argument(help="One patient's CT and structure set.")],
    template: Annotated[str, Option("-t", "--template", help=TEMPLATE_HELP)],
    output: Annotated[Path, Option("-o", "--output", help="The RTSTRUCT to write: a copy, with the new structures.")],
    series: SeriesChoice = None,
    structure_set: StructureSetChoice = None,
    verify: Verify = False,
    keyholes: Keyholes = False,
    xor: Xor = False,
    overwrite: Overwrite = False,
) -> None:
    """Apply a template to an existing structure set: margins, walls and crops, without a model."""
    from nnunet_pelvic.dataset_conversion.derive import derive

    names = derive(
        patient,
        template,
        output,
        series=series,
        structure_set=structure_set,
        verify=verify,
        keyholes=keyholes,
        xor=xor,
        overwrite=overwrite,
    )
    print(f"{'Wrote and verified' if verify else 'Wrote'} {output}: {', '.join(names)}.")
