"""Long work: progress on standard error, and one job for each patient in parallel."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from nnunet_pelvic.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

MAX_WORKERS = 8  # each holds a whole CT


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


def each(
    job: Callable[[T], R], items: Sequence[T], description: str, *, workers: int | None = None
) -> Iterator[tuple[T, R | InputError]]:
    """Yield ``(item, job(item))`` in order; a job's `InputError` takes its result's place, so the rest go on.

    Jobs run in threads, and only `workers` of them ahead of the consumer, so memory does not grow with `items`.
    """
    count = workers or min(cores(), MAX_WORKERS)

    def attempt(item: T) -> tuple[T, R | InputError]:
        try:
            return item, job(item)
        except InputError as error:
            return item, InputError(str(error))  # without the traceback, whose frames hold the images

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


def every(job: Callable[[T], R], items: Sequence[T], description: str, *, workers: int | None = None) -> list[R]:
    """Like `each`, for work that cannot go on without one of its items."""
    results = []
    for _, result in each(job, items, description, workers=workers):
        if isinstance(result, InputError):
            raise result
        results.append(result)
    return results
