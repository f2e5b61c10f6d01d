"""The one exception that users are meant to read, in the words of the command line or of Python.

Write a message for the command line: "pass --overwrite". A Python caller reads "pass overwrite=True". Text between
backticks is a whole command, and stays as it is.
"""

import os
import re
from collections.abc import Iterable

COMMAND_LINE = "NNUNET_PELVIC_COMMAND_LINE"  # in the environment, so that a command's Slurm jobs speak as it does

_SWITCHES = "add blind exact exclude-metal force keyholes metrics-only overwrite skip-unpredicted verify xor"
_VALUES = """add-to cohort compare criteria keep
    cut-above device dose-unit exclude folds host import-folder keys manual-minutes minutes
    model orientation output patient patients plan port protocol pseudonyms ratings scans send-to series size slurm
    stage state structure-set template test times tps-dvh unlabelled watch allow width workers"""
ARGUMENTS = {
    **{f"--{option}": f"{option.replace('-', '_')}=True" for option in _SWITCHES.split()},
    **{f"--{option}": f"{option.replace('-', '_')}=" for option in _VALUES.split()},
    "--alias": "aliases=",
    "--case": "cases=",
    "--fold": "folds=",
    "--from": "base=",
    "--index": "indices=",
    "--key": "keys=",
    "--name": "names=",
    "--slurm-minutes": "Slurm(minutes=)",
    "--slurm-option": "Slurm(options=)",
    "--suffix": "suffixes=",
    "--test-case": "test_cases=",
    "--tolerance": "tolerance_mm=",
    "-m": "model=",
    "-o": "output=",
    "-p": "protocol=",
    "-t": "template=",
}
_COMMAND_OR_OPTION = re.compile(r"`[^`]*`|(?<![^\s(])--?[a-z][a-z-]*(?=$|[\s,;:)]|\.(\s|$))")


def spoken(text: str) -> str:
    """`text` for whoever is calling: in Python, with arguments in the place of options. For messages to the log."""
    if os.environ.get(COMMAND_LINE):
        return text
    return _COMMAND_OR_OPTION.sub(lambda match: ARGUMENTS.get(match[0], match[0]), text)


class InputError(Exception):
    """Input that cannot be used. The message names the file, the cause and the remedy, in one paragraph."""

    def __str__(self) -> str:
        return spoken(super().__str__())


def needs_whole_program(lacking: str) -> InputError:
    return InputError(
        f"This is the installation for a CPU server, which runs compiled models alone. It has no {lacking}. "
        "Use the whole program for that; its `package` makes a file that runs here."
    )


def name_some(names: Iterable[object], most: int = 6) -> str:
    """A list for a message, cut short if it is long."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
