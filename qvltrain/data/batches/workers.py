"""Runs a function over many rows, on all cores once that is worth a fork."""

import gc
import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from qvltrain.config.data import DataConfig
from qvltrain.data.collector import collector_paused
from qvltrain.errors import RunFault

log = logging.getLogger(__name__)

Result = TypeVar("Result")

SECONDS_BEFORE_FORKING = 0.25  # if by then less than a quarter is done
SECONDS_BETWEEN_REPORTS = 30.0
MAX_WORKERS = 32

# Set in each forked worker, which therefore need not unpickle a tokenizer.
_function: Callable[[int], Any]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def forking() -> AbstractContextManager[None]:
    """Start workers in here; each must call `keep_inherited_objects`.

    A forked process must never collect its parent's garbage: freeing a CUDA tensor there aborts it.
    """
    return collector_paused()


def keep_inherited_objects() -> None:
    gc.freeze()
    gc.enable()


def for_each_row(
    function: Callable[[int], Result], rows: np.ndarray, config: DataConfig, activity: str
) -> Generator[tuple[int, Result], None, None]:
    """Each row with its result, in order. Close the generator to stop early."""
    workers = min(MAX_WORKERS, usable_cores()) if config.workers == "auto" else config.workers
    may_fork = workers > 1 and not multiprocessing.current_process().daemon
    results = _results(function, rows, workers if may_fork else 0)
    reported = time.monotonic()
    try:
        for done, result in enumerate(results):
            yield int(rows[done]), result
            if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                log.info("%s: %d of %d rows", activity, done + 1, len(rows))
                reported = time.monotonic()
    except BrokenProcessPool:
        raise RunFault(f"{activity}: a worker was killed, perhaps for its memory; lower data.workers") from None
    finally:
        results.close()


def _results(function: Callable[[int], Result], rows: np.ndarray, workers: int) -> Generator[Result, None, None]:
    start, done = time.monotonic(), 0
    while done < len(rows) and not (workers and done and _is_worth_a_fork(time.monotonic() - start, done / len(rows))):
        yield function(int(rows[done]))
        done += 1
    if done == len(rows):
        return
    # A chunk takes about as long as the rows so far did, which keeps workers even with clips as with text.
    size = max(1, min(done // 2, -(-(len(rows) - done) // workers)))
    chunks = [rows[first : first + size] for first in range(done, len(rows), size)]
    pool = ProcessPoolExecutor(min(workers, len(chunks)), multiprocessing.get_context("fork"), _adopt, (function,))
    try:
        with forking():
            started = pool.map(_run_chunk, chunks)
        for results in started:
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def _is_worth_a_fork(seconds: float, share_done: float) -> bool:
    return seconds > SECONDS_BEFORE_FORKING * max(1, 4 * share_done)


def _adopt(function: Callable[[int], Any]) -> None:
    global _function
    _function = function
    keep_inherited_objects()
    if torch := sys.modules.get("torch"):
        # The parent's thread pool does not survive the fork.
        torch.set_num_threads(1)


def _run_chunk(rows: np.ndarray) -> list[Any]:
    return [_function(row) for row in rows.tolist()]
