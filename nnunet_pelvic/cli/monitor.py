from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.comparing import Aliases, ComparedProtocol, parse_aliases
from nnunet_pelvic.cli.options import Overwrite
from nnunet_pelvic.errors import InputError, name_some


def command(
    delivered: Annotated[
        Path | None,
        Argument(help="The delivered contours, or one folder of those and the approved sets."),
    ] = None,
    approved: Annotated[Path | None, Argument(help="The contours as the clinicians approved them.")] = None,
    state: Annotated[Path | None, Option(help="A node's state folder.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="The folder for the charts and tables.")] = None,
    protocol: ComparedProtocol = None,
    alias: Aliases = None,
    tolerance: Annotated[float, Option(help="For surface DSC and added path length, in mm.")] = 2.0,
    patients: Annotated[
        Path | None, Option(help="A list of patient IDs, by which to name a node's most-edited patients.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Chart how much clinicians edit the delivered contours, and find drift."""
    from nnunet_pelvic.evaluation.monitoring.output import PAGE_FILE
    from nnunet_pelvic.service.monitor import monitor

    source = delivered or state
    if source is None or (delivered and state):
        raise InputError("Give either a node's --state, or the delivered contours and the approved ones.")
    found = monitor(
        source,
        approved,
        output,
        protocol=protocol,
        aliases=parse_aliases(alias),
        tolerance_mm=tolerance,
        patients=patients,
        overwrite=overwrite,
    )
    print(found)
    if output:
        print(output / PAGE_FILE)
    if found.failed:
        raise InputError(f"Contours of {name_some(found.failed)} could not be used. See above for why.")
