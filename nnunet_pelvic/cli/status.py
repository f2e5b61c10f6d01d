from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Option

RECENT = 20


def command(
    state: Annotated[Path, Option(help="The node's state folder.")],
    everything: Annotated[bool, Option("--all", help=f"List finished series beyond the latest {RECENT}.")] = False,
    retry: Annotated[str | None, Option(metavar="SERIES", help="Queue this series again.")] = None,
    accept: Annotated[str | None, Option(metavar="SERIES", help="Declare this series whole, having checked.")] = None,
) -> None:
    """Show the queue of a DICOM node."""
    from nnunet_pelvic.service import status

    if retry:
        status.retry(state, retry)
    if accept:
        status.retry(state, accept, accept=True)
    jobs = status.status(state)
    finished = [job for job in jobs if job.state in ("sent", "skipped") or job.purged]
    hidden = set() if everything else set(finished[:-RECENT])
    print(f"{'series':20}  {'received':16}  {'sender':16}  slices  {'state':10}  reason")
    for job in jobs:
        if job not in hidden:
            when = f"{datetime.fromtimestamp(job.received):%Y-%m-%d %H:%M}"
            print(f"{job.id}  {when}  {job.sender:16}  {job.slices:6}  {job.state:10}  {job.reason}".rstrip())
    print(", ".join(f"{count} {name}" for name, count in Counter(job.state for job in jobs).items()) or "No series.")
