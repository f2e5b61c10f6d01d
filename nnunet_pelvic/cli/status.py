import shutil
import textwrap
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nnunet_pelvic.errors import InputError

if TYPE_CHECKING:
    from nnunet_pelvic.service.queue import Job

RECENT = 20
WIDTHS = (80, 120)
INDENT = "    "


def command(
    state: Annotated[Path, Option(help="The node's state folder.")],
    patient: Annotated[str | None, Option(metavar="ID", help="Show this patient's series, in full.")] = None,
    series: Annotated[str | None, Option("--series", metavar="SERIES", help="Show this series, in full.")] = None,
    everything: Annotated[bool, Option("--all", help=f"List finished series beyond the latest {RECENT}.")] = False,
    retry: Annotated[
        str | None,
        Option("--retry", "--resend", metavar="SERIES", help="Queue a series, or send its result, again."),
    ] = None,
    accept: Annotated[str | None, Option(metavar="SERIES", help="Declare this series whole, having checked.")] = None,
) -> None:
    """Show whether a DICOM node is alive, and its queue."""
    from nnunet_pelvic.service import status
    from nnunet_pelvic.service.health import health

    if retry:
        status.retry(state, retry)
    if accept:
        status.retry(state, accept, accept=True)
    jobs = status.status(state, patient)
    if series:
        jobs = [status.named(jobs, series)]
    in_full = patient is not None or series is not None
    finished = [job.id for job in jobs if job.state in ("sent", "skipped") or job.purged]
    hidden = set() if everything or in_full else set(finished[:-RECENT])
    width = min(max(shutil.get_terminal_size().columns, WIDTHS[0]), WIDTHS[1])

    if jobs:
        print(f"{'series':20}  {'received':16}  {'sender':16}  slices  state")
    for job in (job for job in jobs if job.id not in hidden):
        when = f"{datetime.fromtimestamp(job.received):%Y-%m-%d %H:%M}"
        print(f"{job.id}  {when}  {job.sender:16}  {job.slices:6}  {job.state}")
        if in_full:
            _print([job.reason, *_details(job, state)], width, INDENT)
        else:
            _print([job.reason], width, INDENT, most=1 if job.id in finished else 3)
    print(", ".join(f"{count} {name}" for name, count in Counter(job.state for job in jobs).items()) or "No series.")
    _print(str(health(state)).splitlines(), width, "")
    if patient is not None and not jobs:
        raise InputError("The node has no series of this patient. Check the ID, with its leading zeros.")


def _details(job: "Job", state: Path) -> list[str]:
    lines = []
    if job.record:
        lines += [f"Drawn by {model}" for model in job.record.models]
        edits = f", with {job.record.apl_mm:.0f} mm of added path" if job.record.edits else ""
        lines.append(f"Structure set: {job.record.review}{edits}")
    folder = state / "results" / job.id
    return [*lines, f"Files: {folder}"] if folder.exists() else lines


def _print(texts: list[str], width: int, indent: str, most: int | None = None) -> None:
    wrapper = textwrap.TextWrapper(width, indent, INDENT, max_lines=most, placeholder=" [more: --series]")
    wrapper.break_long_words = most is not None
    wrapper.break_on_hyphens = False
    for text in filter(None, texts):
        print(wrapper.fill(text))
