from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli import options as shared
from nnunet_pelvic.errors import InputError

TEMPLATE_HELP = "The structures to deliver: a built-in template's name, or a TOML file."
OptionalTemplate = Annotated[str | None, Option("-t", "--template", help=TEMPLATE_HELP)]
Xor = Annotated[bool, Option("--xor", help="Write ROIs with holes as CLOSEDPLANAR_XOR.")]
Force = Annotated[bool, Option("--force", help="Take scans that seem to be of another site.")]


def command(
    source: Annotated[Path, Argument(metavar="INPUT", help="One patient or many: DICOM, a zip, or CT images.")],
    model: Annotated[
        list[Path], Option("-m", "--model", help="A model folder, a package or totalsegmentator. Repeatable.")
    ],
    output: Annotated[Path, Option("-o", "--output", help="Gets a folder for each patient.")],
    template: OptionalTemplate = None,
    cut_above: Annotated[str | None, Option(metavar="ROI", help="Cut open tops 2 cm above it, not the PTVs.")] = None,
    add: Annotated[bool, Option("--add", help="Fill and extend a copy of the patient's structure set.")] = False,
    keyholes: shared.Keyholes = False,
    xor: Xor = False,
    verify: shared.Verify = False,
    fold: Annotated[list[str] | None, Option(help="Use this fold. Repeatable.  [default: all finished]")] = None,
    exact: Annotated[bool, Option("--exact", help="Predict just as nnUNetv2_predict --disable_tta does.")] = False,
    force: Force = False,
    orientation: shared.Orientation = None,
    series: shared.SeriesChoice = None,
    structure_set: shared.StructureSetChoice = None,
    device: shared.Device = None,
    slurm: shared.UseSlurm = False,
    slurm_minutes: shared.SlurmMinutes = 1440,
    slurm_option: shared.SlurmOptions = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Contour CTs: an RTSTRUCT for each, or a mask folder for NIfTI."""
    from nnunet_pelvic.cluster import Slurm
    from nnunet_pelvic.inference.contour import Options, contour, describe_failures
    from nnunet_pelvic.inference.on_slurm import contour_on_slurm

    options = Options(
        device=device,
        exact=exact,
        orientation=orientation and orientation.upper(),
        folds=fold or (),
        series=series,
        structure_set=structure_set,
        cut_above=cut_above,
        template=template,
        add=add,
        keyholes=keyholes,
        xor=xor,
        verify=verify,
        force=force,
    )
    if slurm:
        queue = Slurm.from_text(slurm_minutes, slurm_option or ())
        results = contour_on_slurm(source, model, output, options, queue, overwrite=overwrite)
    else:
        results = contour(source, model, output, options, overwrite=overwrite)
    for result in results:
        if result.folder:
            print(result.folder)
    if any(result.error for result in results):
        raise InputError(describe_failures(results))
