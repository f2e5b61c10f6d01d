from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.contour import Force, OptionalTemplate, Xor
from nnunet_pelvic.cli.options import Keyholes, OptionalProtocol, Overwrite, SeriesChoice, Verify


def command(
    ct_dir: Annotated[Path, Argument(help="The DICOM CT that was segmented.")],
    segmentation: Annotated[Path, Argument(help="A mask folder, or a file from nnUNetv2_predict.")],
    output: Annotated[Path, Option("-o", "--output", help="The RTSTRUCT to write.")],
    protocol: OptionalProtocol = None,
    template: OptionalTemplate = None,
    series: SeriesChoice = None,
    verify: Verify = False,
    keyholes: Keyholes = False,
    xor: Xor = False,
    add_to: Annotated[Path | None, Option(help="Write a copy of this RTSTRUCT with the structures added.")] = None,
    force: Force = False,
    overwrite: Overwrite = False,
) -> None:
    """Write masks or an nnU-Net prediction as an RTSTRUCT."""
    from nnunet_pelvic.dataset_conversion.to_rtstruct import to_rtstruct

    names = to_rtstruct(
        ct_dir,
        segmentation,
        output,
        protocol=protocol,
        template=template,
        series=series,
        verify=verify,
        keyholes=keyholes,
        xor=xor,
        add_to=add_to,
        force=force,
        overwrite=overwrite,
    )
    print(f"{'Wrote and verified' if verify else 'Wrote'} {output}: {', '.join(names)}.")
