"""Ending a run that hangs, with a message."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import psutil
from torch import nn

from . import activity, ranks
from .console import warn
from .errors import Failure
from .failures import abort, naming_lost_peers

_BUSY_SHARE = 0.1
"""Of one core. A progress bar and the threads of a run that waits take far less."""


class Stalled(Failure):
    on_one_rank = True


class Watchdog:
    """Ends a rank that makes no progress, just before NCCL would abort it with no word of where.

    A rank alone has no such deadline, so it is ended only if it has also stopped computing.
    """

    def __init__(self, timeout: float) -> None:
        # Rank 0 speaks first. The others do if it is the one that hangs beyond help.
        self._limit = timeout * (0.9 if ranks.rank() == 0 else 0.95)
        self._places: list[Callable[[], str]] = []

    @contextlib.contextmanager
    def watching(self, where: Callable[[], str], *models: nn.Module) -> Iterator[None]:
        """Progress is a forward pass of one of `models`, or tensors read or written. May be nested."""
        done = threading.Event()
        activity.note()
        self._places.append(where)
        if len(self._places) == 1:
            watch = self._watch if ranks.world_size() > 1 else self._watch_alone
            threading.Thread(target=watch, args=(done,), daemon=True).start()
        try:
            with naming_lost_peers(), contextlib.ExitStack() as hooks:
                for model in models:
                    hooks.enter_context(model.register_forward_pre_hook(activity.note))
                yield
        finally:
            done.set()
            activity.note()
            self._places.pop()

    def _stays_idle(self, done: threading.Event, share: float) -> bool:
        """Wait until nothing has got done for this share of the limit. False if the watch ends first."""
        while not done.wait(min(self._limit / 50, 1.0)):
            if activity.idle_seconds() > share * self._limit:
                return True
        return False

    def _watch(self, done: threading.Event) -> None:
        if self._stays_idle(done, 1):
            self._end(
                f"rank {ranks.rank()} has waited {self._limit:.0f} s. Another rank hangs or has lost its network."
            )

    def _watch_alone(self, done: threading.Event) -> None:
        warned = False
        while self._stays_idle(done, 0.5):
            before = _processor_seconds()
            if done.wait(self._limit / 2) or activity.idle_seconds() < self._limit:
                continue
            if _processor_seconds() - before < _BUSY_SHARE * self._limit / 2:
                self._end(f"nothing has happened for {self._limit:.0f} s, and the process is idle.")
            if not warned:
                warn(f"no progress {self._places[-1]()} for {self._limit:.0f} s. The process is busy, so it goes on.")
            warned = True

    def _end(self, what: str) -> None:
        abort(
            Stalled(
                f"stalled {self._places[-1]()}: {what}\nRun the same command to go on from the last checkpoint. "
                "If the step is only slow, raise training.ddp_timeout."
            )
        )


def _processor_seconds() -> float:
    """What this process and those that it started have used, less the calling thread."""
    total, process = 0.0, psutil.Process()
    for each in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.Error):
            total += sum(each.cpu_times()[:4])  # with its children that have ended
    return total - time.thread_time()
