"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

PROTOCOL_HELP = "A built-in protocol's name, or a TOML file."

DatasetId = Annotated[int, Option("-d", "--dataset", help="nnU-Net's dataset number.")]
OptionalProtocol = Annotated[str | None, Option("-p", "--protocol", help=PROTOCOL_HELP)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
Verify = Annotated[bool, Option("--verify", help="Read the RTSTRUCT back through rt-utils, and compare.")]
Keyholes = Annotated[bool, Option("--keyholes", help="Join holes to their outer contour instead of nesting them.")]
CohortTable = Annotated[
    Path | None, Option("--cohort", help="A CSV table of patients: case, and any of sex, absent, split and keep.")
]
SeriesChoice = Annotated[
    str | None, Option("--series", help="Of several CTs, the one with this description, number or UID.")
]
StructureSetChoice = Annotated[
    str | None, Option("--structure-set", help="Of several structure sets, the one with this file name, label or UID.")
]
PlanChoice = Annotated[
    str | None, Option("--plan", help="Of several doses, that of the plan with this label, file name or UID.")
]
Device = Annotated[str | None, Option("--device", help="cpu or cuda.  [default: a GPU if there is one]")]
Orientation = Annotated[
    str | None, Option("--orientation", help="How another project's model had its images stored: LPS, RAS, LAS ..")
]
Minutes = Annotated[float | None, Option("--minutes", help="Finish in this time; the learning rate follows it.")]
UseSlurm = Annotated[bool, Option("--slurm", help="Run as a Slurm job array, and wait for it.")]
SlurmMinutes = Annotated[int, Option("--slurm-minutes", min=1, help="Each Slurm job's time limit.")]
SlurmOptions = Annotated[
    list[str] | None, Option("--slurm-option", metavar="KEY=VALUE", help="An sbatch option: partition=gpu. Repeatable.")
]
