"""The ``nnunet-pelvic`` program. Each command is the function ``command`` of the module that bears its name."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from nnunet_pelvic import __version__
from nnunet_pelvic.errors import COMMAND_LINE, InputError, needs_whole_program
from nnunet_pelvic.scratch import clear_dead_scratch

COMMANDS = (
    "demo", "inspect", "convert", "train", "contour", "derive", "masks", "rtstruct", "evaluate", "dvh", "review",
    "protocols", "package", "distill", "serve", "status", "monitor", "pull", "doctor",
)  # fmt: skip
NOT_ON_A_SERVER = ("torch", "nnunetv2", "dynamic_network_architectures", "nncf", "submitit")
REPEAT_SECONDS = 2  # `timeout`, systemd and a closing terminal each send two signals at once


@contextmanager
def _exit_when_terminated() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that unfinished output and scratch folders are removed."""
    owner, last = os.getpid(), -float("inf")

    def leave(number: int, _: object) -> None:
        nonlocal last
        if os.getpid() != owner:  # a forked worker, which has nothing to clean up
            os._exit(128 + number)
        if time.monotonic() - last > REPEAT_SECONDS:
            last = time.monotonic()
            sys.exit(128 + number)

    with ExitStack() as restore:
        for name in ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ():
            number = getattr(signal, name, None)  # Windows has no SIGHUP
            if number and signal.getsignal(number) == signal.SIG_DFL:  # `nohup` ignores it
                restore.callback(signal.signal, number, signal.signal(number, leave))
        yield


@contextmanager
def _speaking_to_a_terminal() -> Iterator[None]:
    """Log to standard error, word errors as options, and escape what the terminal's encoding lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
            keeps_bytes = stream.errors == "surrogateescape" and stream.encoding.lower() == "utf-8"
            stream.reconfigure(errors="surrogateescape" if keeps_bytes else "backslashreplace")
    log, handler = logging.getLogger("nnunet_pelvic"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    os.environ[COMMAND_LINE] = "1"
    try:
        yield
    finally:
        os.environ.pop(COMMAND_LINE, None)
        log.removeHandler(handler)


def _explain(error: InputError | OSError) -> str:
    if isinstance(error, InputError) or not error.strerror or error.filename is None:
        return str(error)
    return f"{error.filename}: {error.strerror}. Check the path, its permissions and the room on the disk."


def main(arguments: list[str] | None = None) -> None:
    """Run one command, and exit."""
    import typer

    def show_version(wanted: bool) -> None:
        if wanted:
            print(f"nnunet-pelvic {__version__}")
            raise typer.Exit

    def program(
        _: bool = typer.Option(False, "--version", callback=show_version, is_eager=True, help="Show the version."),
    ) -> None:
        """Radiotherapy auto-contouring on nnU-Net. Research software: a clinician must review every contour."""

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or torch spends a quarter of a large tile on page faults
    gc.set_threshold(50_000)  # collections amid the imports would take a fifteenth of a short command
    atexit.register(gc.freeze)  # the last collection would take a tenth of a short command
    arguments = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(program)
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        app.command(name)(import_module(f"{__name__}.{name}").command)

    with _speaking_to_a_terminal(), _exit_when_terminated():
        try:
            clear_dead_scratch()
            app(arguments, prog_name="nnunet-pelvic")
        except (InputError, OSError) as error:
            print(f"Error: {_explain(error)}", file=sys.stderr)
            sys.exit(1)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in NOT_ON_A_SERVER:
                raise
            print(f"Error: {needs_whole_program(f'{error.name} for this command')}", file=sys.stderr)
            sys.exit(1)
