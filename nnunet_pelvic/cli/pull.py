from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.serve import AeTitle, PortOption, TlsFiles, tls_settings


def command(
    patients: Annotated[Path, Argument(help="Patient IDs: one a line, or a table with a 'Patient ID' column.")],
    archive: Annotated[str, Option("--from", metavar="AET@HOST:PORT", help="The query/retrieve service.")],
    output: Annotated[Path, Option("-o", "--output", help="Gets a folder for each patient.")],
    ae_title: AeTitle = None,
    port: PortOption = None,
    host: Annotated[str | None, Option(help="The address to listen on.  [default: the one facing the archive]")] = None,
    tls: TlsFiles = None,
) -> None:
    """Fetch patients' CT, structure sets, plans and doses from ARIA or a PACS. Run it again to resume."""
    from nnunet_pelvic.errors import InputError
    from nnunet_pelvic.schema import validated
    from nnunet_pelvic.service.patient_list import read_patient_ids
    from nnunet_pelvic.service.pull import PullConfig, pull

    options = {"archive": archive, "ae_title": ae_title, "port": port, "host": host, "tls": tls_settings(tls)}
    config = validated(PullConfig, {name: value for name, value in options.items() if value is not None})
    results = pull(read_patient_ids(patients), output, config)
    for result in results:
        print(f"{result.patient_id}: {result.problem or ', '.join(f'{n} {k}' for k, n in result.objects.items())}")
    if failed := sum(bool(result.problem) for result in results):
        raise InputError(f"{failed} of {len(results)} patients were not fetched whole; what came is in {output}.")
