"""Options that `evaluate` and `review` share."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

ComparedProtocol = Annotated[
    str | None,
    Option("-p", "--protocol", help="A protocol's name or file, or a model.  [default: that of the predictions]"),
]
ComparedTemplate = Annotated[
    str | None, Option("-t", "--template", help="Compare what this template makes of both sides: a name or a file.")
]
ModelNames = Annotated[list[str] | None, Option("--name", help="What to call a model; one for each prediction.")]
Suffixes = Annotated[
    list[str] | None, Option("--suffix", help="The predicted ROIs are those that end in this, such as _DL. Repeatable.")
]
Aliases = Annotated[
    list[str] | None, Option("--alias", metavar="NAME=ROI", help="Treat the ROI as if it had this name. Repeatable.")
]
Pseudonyms = Annotated[
    Path | None, Option("--pseudonyms", help="The key from `convert`, to pair label files with the original cases.")
]


def parse_aliases(texts: list[str] | None) -> dict[str, str]:
    aliases = {}
    for text in texts or ():
        name, _, roi = map(str.strip, text.partition("="))
        if not name or not roi:
            raise BadParameter(f"{text!r} is not NAME=ROI. Write it like Rectum=Anorectum.", param_hint="--alias")
        aliases[roi] = name
    return aliases
