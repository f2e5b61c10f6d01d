"""A person's view of the queue, and the things that they can do to it."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.service import ledger
from nnunet_pelvic.service.completeness import missing
from nnunet_pelvic.service.queue import Job, Queue

SHORTEST_NAME = 4


def status(state: Path | str, patient: str | None = None) -> list[Job]:
    """Every series that the node with this state folder has seen, oldest first. The node need not be running.

    Args:
        patient: A patient ID, to list only that patient's series. Case does not count, and leading zeros do.
    """
    state = Path(state)
    with closing(Queue(state)) as queue:
        jobs = queue.jobs()
    if patient is None and not (state / ledger.FILE_NAME).is_file():
        return jobs
    with ledger.opened(state) as book:
        if patient is not None:
            own = book.series_of(patient)
            jobs = [job for job in jobs if job.id in own]
        records = {entry.series: entry.record for entry in book.entries()}
    return [replace(job, record=records.get(job.id)) for job in jobs]


def named(jobs: list[Job], series: str) -> Job:
    """The series with this name, or the only one whose name begins so."""
    name = series.strip().lower()
    found = [job for job in jobs if job.id.startswith(name) and len(name) >= SHORTEST_NAME]
    if not found:
        raise InputError(f"There is no series {series!r}. Copy its name from the status, or find it with --patient.")
    if len(found) > 1:
        raise InputError(f"Several series begin with {name}: {name_some(job.id for job in found)}. Give one in full.")
    return found[0]


def retry(state: Path | str, series: str, *, accept: bool = False) -> None:
    """Queue a series again. Its structure set is sent as it is if there is one, and is otherwise made.

    With `accept`, the series counts as whole despite a doubt about its ends; never despite a gap.
    """
    with closing(Queue(Path(state))) as queue:
        job = named(queue.jobs(), series)
        if job.state in ("contouring", "sending"):
            raise InputError(f"Series {job.id} is in the queue for {job.state} already. Wait for the node.")
        if job.purged:
            raise InputError(
                f"The images and results of series {job.id} were deleted after keep_days. Send the CT to the node "
                "again, and then repeat this command."
            )
        cause = missing(queue.slices(job.id))
        if cause:
            raise InputError(f"Series {job.id} cannot be contoured: {cause}. Send it again.")
        accepted = job.revision if accept else job.accepted
        if not queue.update(job, state="receiving", reason="", attempts=0, due=0, accepted=accepted):
            raise InputError(f"Series {job.id} has just changed. Look at the status again.")
