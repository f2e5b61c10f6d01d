"""A person's view of the queue, and the two things that they can do to it."""

from contextlib import closing
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.service.completeness import missing
from nnunet_pelvic.service.queue import Job, Queue


def status(state: Path | str) -> list[Job]:
    """Every series that the node with this state folder has seen, oldest first. The node need not be running."""
    with closing(Queue(Path(state))) as queue:
        return queue.jobs()


def retry(state: Path, series: str, *, accept: bool = False) -> None:
    """Queue a series again. With `accept`, it counts as whole despite a doubt about its ends; never despite a gap."""
    with closing(Queue(state)) as queue:
        jobs = [job for job in queue.jobs("receiving", "set aside", "skipped") if job.id == series.strip().lower()]
        if not jobs:
            raise InputError(f"No series {series!r} is waiting, skipped or set aside in {state}. Copy its whole name.")
        job = jobs[0]
        cause = missing(queue.slices(job.id))
        if cause:
            raise InputError(f"Series {job.id} cannot be contoured: {cause}. Send it again.")
        accepted = job.revision if accept else job.accepted
        if not queue.update(job, state="receiving", reason="", attempts=0, due=0, accepted=accepted):
            raise InputError(f"Series {job.id} has just changed. Look at the status again.")
