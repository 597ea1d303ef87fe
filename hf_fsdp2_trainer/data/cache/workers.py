"""Runs batches on all cores, in order, with a bounded number in flight."""

import collections
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from ...runtime.errors import Failure
from ...runtime.launch import usable_cores

T = TypeVar("T")
R = TypeVar("R")

_work: Callable[[Any], Any]
"""Set in each worker."""


def cores() -> int:
    # Elsewhere `fork` is not safe, and `spawn` would run the user's script again in each worker.
    return 1 if sys.platform != "linux" or multiprocessing.current_process().daemon else usable_cores()


def in_order(work: Callable[[T], R], batches: Iterable[T]) -> Generator[R, None, None]:
    """The first batch is done here, so that small data and early faults start no process."""
    batches = iter(batches)
    yield from map(work, itertools.islice(batches, 1))
    ahead = list(itertools.islice(batches, cores()))
    if len(ahead) < 2:
        yield from map(work, itertools.chain(ahead, batches))
        return
    # Forked like a DataLoader's workers: they inherit `work`, and never touch the process group or a GPU.
    pool = ProcessPoolExecutor(len(ahead), multiprocessing.get_context("fork"), _start, (work, os.getpid()))
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for batch in itertools.chain(ahead, batches):
            pending.append(pool.submit(_run, batch))
            if len(pending) > 2 * len(ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise Failure(
            "A process that was tokenising the data died, perhaps for lack of memory. "
            "To use fewer at once, start under `taskset` with fewer cores."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    # Collecting what was inherited would copy its pages, and could free the parent's device memory.
    gc.freeze()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()


def _die_with(parent: int) -> None:
    """A worker holds copies of its rank's sockets. Others learn of a killed rank only when these close."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _run(batch: Any) -> Any:
    return _work(batch)
