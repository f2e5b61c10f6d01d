from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.options import Overwrite


def command(
    protocol: Annotated[str | None, Argument(help="A built-in protocol to print, or a TOML file to check.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save it in this file instead.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """List the built-in protocols, or print one as a starting point for your own."""
    from nnunet_pelvic.errors import InputError
    from nnunet_pelvic.files import output_file
    from nnunet_pelvic.structures.loading import built_in_protocols, load_protocol, protocol_file, protocol_text

    if protocol is None:
        if output:
            raise InputError(f"Name the protocol to save in {output}: one of {', '.join(built_in_protocols())}.")
        for listed in map(load_protocol, built_in_protocols()):
            print(f"{listed.name:<20} {len(listed.structures):>2} structures  {listed.recipe.network:<12}", end="")
            print(listed.description)
        return
    load_protocol(protocol)
    if output is None:
        print(protocol_text(protocol), end="")
        return
    unedited = {protocol_text(name) for name in (protocol, *built_in_protocols())}

    def is_a_copy(file: Path) -> bool:
        return file.read_text("utf-8") in unedited

    with output_file(output, is_a_copy, inputs=[protocol_file(protocol)], overwrite=overwrite) as partial:
        partial.write_text(protocol_text(protocol), encoding="utf-8")
