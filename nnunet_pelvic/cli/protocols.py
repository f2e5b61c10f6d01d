from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.options import Overwrite


def command(
    protocol: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="A built-in protocol or template to print, or a TOML file to check."),
    ] = None,
    template: Annotated[str | None, Option("-t", "--template", help="The same, for what must be a template.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save it in this file instead.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """List the built-in protocols and templates, print one as a starting point, or check your own."""
    from nnunet_pelvic.errors import InputError
    from nnunet_pelvic.files import output_file
    from nnunet_pelvic.schema import toml_text
    from nnunet_pelvic.structures import loading

    built_in = loading.built_in_protocols() | loading.built_in_templates()
    if protocol and template:
        raise InputError("One file is checked at a time. Give a protocol or a template.")
    name = protocol or template
    if name is None:
        if output:
            raise InputError(f"Name the protocol or template to save in {output}: one of {', '.join(built_in)}.")
        for listed in map(loading.load_protocol, loading.built_in_protocols()):
            print(f"{listed.name:<20} {len(listed.structures):>2} structures  {listed.recipe.network:<12}", end="")
            print(listed.description)
        for other in map(loading.load_template, loading.built_in_templates()):
            print(f"{other.name:<20} {len(other.structures):>2} structures  {'template':<12}{other.description}")
        return
    path = loading.named_file(name, built_in, "protocol or template")
    if template or loading.is_template(path):
        loading.load_template(path)
    else:
        loading.load_protocol(path)
    if output is None:
        print(toml_text(path), end="")
        return
    unedited = {toml_text(file) for file in (path, *built_in.values())}

    def is_a_copy(file: Path) -> bool:
        return file.read_text("utf-8") in unedited

    with output_file(output, is_a_copy, inputs=[path], overwrite=overwrite) as partial:
        partial.write_text(toml_text(path), encoding="utf-8")
