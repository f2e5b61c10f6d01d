"""The ``nnunet-pelvic`` program. Each command is the function ``command`` of the module that bears its name."""

import atexit
import gc
import logging
import os
import sys
from importlib import import_module

COMMANDS = (
    "demo", "inspect", "convert", "train", "contour", "masks", "rtstruct", "evaluate", "dvh", "review",
    "protocols", "package", "distill", "serve", "status", "pull", "doctor",
)  # fmt: skip


def main(arguments: list[str] | None = None) -> None:
    """Run one command, and exit."""
    import typer

    from nnunet_pelvic.errors import InputError

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or torch spends a quarter of a large tile on page faults
    atexit.register(gc.freeze)  # the last collection would take a tenth of a short command
    arguments = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(
        help="Radiotherapy auto-contouring on nnU-Net. Research software: a clinician must review every contour."
    )(lambda: None)
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        app.command(name)(import_module(f"{__name__}.{name}").command)

    log, handler = logging.getLogger("nnunet_pelvic"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        app(arguments, prog_name="nnunet-pelvic")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    finally:
        log.removeHandler(handler)
