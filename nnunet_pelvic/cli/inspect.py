from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.convert import Keep
from nnunet_pelvic.cli.options import CohortTable, OptionalProtocol, Overwrite, SeriesChoice, StructureSetChoice


def command(
    export: Annotated[Path, Argument(help="A DICOM tree, a zip file or mask folders.")],
    protocol: OptionalProtocol = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save the tables and the draft in a folder.")] = None,
    cohort: CohortTable = None,
    keep: Keep = None,
    series: SeriesChoice = None,
    structure_set: StructureSetChoice = None,
    overwrite: Overwrite = False,
) -> None:
    """Audit a cohort before training, and draft a protocol from its names."""
    from nnunet_pelvic.dataset_conversion.inspect import SAVED, inspect
    from nnunet_pelvic.files import check_folder

    if output:
        check_folder(output, SAVED, inputs=[protocol, cohort], overwrite=overwrite)
    result = inspect(export, protocol, cohort=cohort, keep=keep or (), series=series, structure_set=structure_set)
    if output:
        result.save(output, overwrite=overwrite)
    names = result.protocol.names
    rows = [["case", *names]]
    for case, volumes in result.volumes.items():
        known = dict.fromkeys(result.absent[case], "absent") | {name: f"{cc:.1f}" for name, cc in volumes.items()}
        rows.append([case, *(known.get(name, "-") for name in names)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"Volumes in cc under the protocol {result.protocol.name}; - is not contoured.\n")
    for case, *cells in rows:
        print(case.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
    print("\nNeeds attention:" if result.findings else "\nNothing needs attention.")
    for finding in result.findings:
        print(f"  {finding.kind:<10} {finding.case + ': ' if finding.case else ''}{finding.message}")
    if output:
        print(f"\nThe tables and a draft protocol are in {output}")
    elif protocol is None:
        print(f"\nDraft protocol (-o DIR saves it):\n\n{result.draft}", end="")
