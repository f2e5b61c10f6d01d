"""Jobs in forks of this process, which start at once and know all that it knows. For `work.each`, on Linux."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

R = TypeVar("R")

_job: Any = None
_records: "SimpleQueue[logging.LogRecord]" = SimpleQueue()


def _begin(job: Callable[[int], Any]) -> None:
    """In a fork. What it logs goes back with each result, and it ends with its parent, however that ends."""
    global _job
    _job = job
    _keep_to_one_thread()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log = logging.getLogger("nnunet_pelvic")
    log.handlers = [QueueHandler(_records)]
    log.propagate = False
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _keep_to_one_thread() -> None:
    """The forks fill the cores already. And OpenMP would wait for ever for the threads that it had in the parent."""
    threadpool_limits(1, "openmp")
    os.environ["OMP_NUM_THREADS"] = "1"  # for the libraries that a job has yet to load


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _run(index: int) -> tuple[Any, list[logging.LogRecord]]:
    result = _job(index)
    return result, [_records.get() for _ in range(_records.qsize())]


def in_forks(job: Callable[[int], R], jobs: int, workers: int) -> Iterator[R]:
    """``job(0)``, ``job(1)`` and so on. The forks are made now, before a progress bar starts its thread."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin, (job,))
    outcomes = pool.map(_run, range(jobs))

    def results() -> Iterator[R]:
        try:
            for result, records in outcomes:
                for record in records:
                    logging.getLogger(record.name).handle(record)
                yield result
        finally:
            pool.shutdown(cancel_futures=True)

    return results()
