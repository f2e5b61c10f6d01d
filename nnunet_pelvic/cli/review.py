from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.comparing import (
    Aliases,
    ComparedProtocol,
    ComparedTemplate,
    ModelNames,
    Pseudonyms,
    Suffixes,
    parse_aliases,
)
from nnunet_pelvic.cli.options import CohortTable, Overwrite, StructureSetChoice
from nnunet_pelvic.errors import InputError, name_some


def command(
    reference: Annotated[Path, Argument(help="The CTs, with or without reference contours.")],
    output: Annotated[Path, Option("-o", "--output", help="The HTML file, or a folder for review.html.")],
    predictions: Annotated[
        list[Path] | None, Argument(metavar="[PREDICTION]...", help="The contours to rate; by default the CTs' own.")
    ] = None,
    protocol: ComparedProtocol = None,
    template: ComparedTemplate = None,
    stage: Annotated[int, Option(help="1 for uncorrected contours, 2 for corrected ones.")] = 1,
    blind: Annotated[bool, Option("--blind", help="Rate the reference too, and hide which set is whose.")] = False,
    case: Annotated[list[str] | None, Option(help="Show only this case. Repeatable.")] = None,
    name: ModelNames = None,
    suffix: Suffixes = None,
    alias: Aliases = None,
    pseudonyms: Pseudonyms = None,
    cohort: CohortTable = None,
    structure_set: StructureSetChoice = None,
    overwrite: Overwrite = False,
) -> None:
    """Write an offline page on which an oncologist rates contours."""
    from nnunet_pelvic.evaluation.review import review

    written = review(
        reference,
        predictions or (),
        output,
        protocol=protocol,
        template=template,
        names=name or (),
        suffixes=suffix or (),
        aliases=parse_aliases(alias),
        pseudonyms=pseudonyms,
        cohort=cohort,
        structure_set=structure_set,
        cases=case or (),
        stage=stage,
        blind=blind,
        overwrite=overwrite,
    )
    print(f"Keep {written.key} for `evaluate`, and give the observers only this page:\n{written.page}")
    if written.failed:
        raise InputError(f"The page lacks {name_some(written.failed)}. See above for why.")
