from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnunet_pelvic.cli.options import PROTOCOL_HELP, CohortTable, DatasetId, Overwrite, SeriesChoice, StructureSetChoice

Keep = Annotated[
    list[str] | None,
    Option("--keep", metavar="[CASE:]WHAT", help="Overrule a kind of doubt, a structure's or a case's. Repeatable."),
]


def command(
    exports: Annotated[list[Path], Argument(metavar="EXPORT..", help="DICOM trees, zip files or mask folders.")],
    dataset: DatasetId,
    protocol: Annotated[str, Option("-p", "--protocol", help=PROTOCOL_HELP)],
    test: Annotated[float | None, Option(help="Patients to hold out: a number (15) or a share (0.1).")] = None,
    test_case: Annotated[list[str] | None, Option(metavar="CASE", help="Hold out this patient. Repeatable.")] = None,
    cohort: CohortTable = None,
    keep: Keep = None,
    exclude: Annotated[list[str] | None, Option(metavar="CASE", help="Leave out this case. Repeatable.")] = None,
    exclude_metal: Annotated[bool, Option("--exclude-metal", help="Leave out patients with a prosthesis.")] = False,
    series: SeriesChoice = None,
    structure_set: StructureSetChoice = None,
    keys: Annotated[Path | None, Option(help="Folder for the pseudonym key.  [default: <nnUNet_raw>_keys]")] = None,
    workers: Annotated[int | None, Option(min=1, help="Patients at once.  [default: the cores, up to 8]")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Make an nnU-Net raw dataset of one or more exports."""
    from nnunet_pelvic.dataset_conversion.convert import convert

    result = convert(
        exports,
        dataset,
        protocol,
        test=test,
        test_cases=test_case or (),
        cohort=cohort,
        keep=keep or (),
        exclude=exclude or (),
        exclude_metal=exclude_metal,
        series=series,
        structure_set=structure_set,
        keys=keys,
        workers=workers,
        overwrite=overwrite,
    )
    counts = f"{len(result.training)} for training, {len(result.test)} held out, {len(result.left_out)} left out"
    print(f"{'Converted' if result.changed else 'Already up to date'}: {counts}.")
    if result.doubted:
        print(f"Doubted contours, which are left out and listed in the key: {len(result.doubted)}.")
    print(f"Pseudonym key, to be kept private: {result.key}")
    if result.test:
        print(f"Test patients, for `contour` and `evaluate`: {result.held_out}")
    print(result.folder)
