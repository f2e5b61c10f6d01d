"""Options that several commands share."""

from typing import Annotated

from typer import Option

PROTOCOL_HELP = "A built-in protocol's name, or a TOML file."

DatasetId = Annotated[int, Option("-d", "--dataset", help="nnU-Net's dataset number.")]
OptionalProtocol = Annotated[str | None, Option("-p", "--protocol", help=PROTOCOL_HELP)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
Verify = Annotated[bool, Option("--verify", help="Read the RTSTRUCT back through rt-utils, and compare.")]
Keyholes = Annotated[bool, Option("--keyholes", help="Join holes to their outer contour instead of nesting them.")]
SeriesChoice = Annotated[
    str | None, Option("--series", help="Of several CTs, the one with this description, number or UID.")
]
StructureSetChoice = Annotated[
    str | None, Option("--structure-set", help="Of several structure sets, the one with this file name, label or UID.")
]
PlanChoice = Annotated[
    str | None, Option("--plan", help="Of several doses, that of the plan with this label, file name or UID.")
]
