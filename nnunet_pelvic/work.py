"""Long work: progress on standard error, and one job for each patient in parallel."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import active_count
from typing import TypeVar

from nnunet_pelvic.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

MAX_WORKERS = 8  # each holds a whole CT
LEAST_FORKED = 12  # jobs


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, with a progress bar if standard error is a terminal."""
    if total < 2 or not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    label = TextColumn("{task.description}", markup=False)  # it may hold a case's name
    columns = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        yield from progress.track(items, total, description=description)


def _may_fork() -> bool:
    """A lock that another thread holds would stay locked in the fork. A daemon may have no children."""
    from multiprocessing import current_process

    return sys.platform == "linux" and active_count() == 1 and not current_process().daemon


def each(
    job: Callable[[T], R], items: Sequence[T], description: str, *, workers: int | None = None, in_python: bool = False
) -> Iterator[tuple[T, R | InputError]]:
    """Yield ``(item, job(item))`` in order; a job's `InputError` takes its result's place, so the rest go on.

    Jobs run in threads, and only `workers` of them ahead of the consumer, so memory does not grow with `items`.

    Args:
        in_python: Whether the job spends its time in Python, where threads only take turns. Where that is safe, many
            such jobs run in forks of this process. They must then change nothing in it, and their results be pickled.
    """
    count = workers or min(cores(), MAX_WORKERS)

    def attempt(item: T) -> tuple[T, R | InputError]:
        try:
            return item, job(item)
        except InputError as error:
            return item, InputError(str(error))  # without the traceback, whose frames hold the images

    if in_python and count > 1 and len(items) >= LEAST_FORKED and _may_fork():
        from nnunet_pelvic.forks import in_forks

        outcomes = in_forks(lambda index: attempt(items[index])[1], len(items), count)
        return track(zip(items, outcomes, strict=True), description, len(items))

    def results() -> Iterator[tuple[T, R | InputError]]:
        pool = ThreadPoolExecutor(count)
        running: deque[Future[tuple[T, R | InputError]]] = deque()
        try:
            for item in items:
                running.append(pool.submit(attempt, item))
                if len(running) > count:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    return track(results(), description, len(items))


def every(
    job: Callable[[T], R], items: Sequence[T], description: str, *, workers: int | None = None, in_python: bool = False
) -> list[R]:
    """Like `each`, for work that cannot go on without one of its items."""
    results = []
    for _, result in each(job, items, description, workers=workers, in_python=in_python):
        if isinstance(result, InputError):
            raise result
        results.append(result)
    return results
