import logging
import signal
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.options import Device

TlsFiles = Annotated[
    tuple[Path, Path, Path] | None,
    Option(metavar="CERTIFICATE KEY AUTHORITY", help="Use TLS in both directions, with these PEM files."),
]
AeTitle = Annotated[str | None, Option(metavar="AET", help="This program's AE title.  [default: NNUNET_PELVIC]")]
PortOption = Annotated[int | None, Option(help="The port to listen on.  [default: 11112]")]


def tls_settings(files: tuple[Path, Path, Path] | None) -> dict[str, Path] | None:
    return files and dict(zip(("certificate", "key", "authority"), map(Path.absolute, files), strict=True))


def command(
    config: Annotated[Path | None, Argument(help="A TOML file of settings; options replace its values.")] = None,
    model: Annotated[
        list[Path] | None, Option("-m", "--model", help="The model for series that no rule fits; repeat for more.")
    ] = None,
    template: Annotated[str | None, Option("-t", "--template", help="The template that goes with it.")] = None,
    state: Annotated[Path | None, Option(help="A local folder for the queue and the images.")] = None,
    ae_title: AeTitle = None,
    port: PortOption = None,
    host: Annotated[str | None, Option(help="The address to listen on.  [default: 127.0.0.1]")] = None,
    allow: Annotated[list[str] | None, Option(metavar="AET[@ADDRESS]", help="A sender; repeat for more.")] = None,
    send_to: Annotated[str | None, Option(metavar="AET@HOST:PORT", help="Where structure sets go.")] = None,
    watch: Annotated[Path | None, Option(help="Take CT from this export folder.")] = None,
    import_folder: Annotated[Path | None, Option(help="Write structure sets to this folder.")] = None,
    quiet_seconds: Annotated[float | None, Option(help="The wait after a series' last slice.  [default: 30]")] = None,
    keep_days: Annotated[float | None, Option(help="Delete images after this time.  [default: 7]")] = None,
    holes: Annotated[str | None, Option(help="keyholes, nested or xor.  [default: keyholes]")] = None,
    send_quality_page: Annotated[
        bool, Option("--send-quality-page", help="Send the quality page too, as a DICOM image.")
    ] = False,
    tls: TlsFiles = None,
    device: Device = None,
) -> None:
    """Run a DICOM node that contours each CT it is sent."""
    from nnunet_pelvic.service.config import load_config
    from nnunet_pelvic.service.node import serve

    settings = load_config(
        config, model=model or None, template=Path(template) if template and Path(template).is_file() else template,
        state=state, ae_title=ae_title, port=port, host=host, allow=allow or None, send_to=send_to, watch=watch,
        import_folder=import_folder, quiet_seconds=quiet_seconds, keep_days=keep_days, holes=holes,
        send_quality_page=send_quality_page or None, tls=tls_settings(tls), device=device,
    )  # fmt: skip
    warnings.filterwarnings("ignore", module="pydicom")  # they quote values from the headers
    for handler in logging.getLogger("nnunet_pelvic").handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        serve(settings)
