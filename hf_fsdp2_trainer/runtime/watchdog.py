"""Ending a run that hangs, with a message."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import activity, ranks
from .errors import Failure
from .launch import report_failure


class Watchdog:
    """Ends a rank that makes no progress, just before NCCL would abort it with no word of where."""

    def __init__(self, timeout: float) -> None:
        # Rank 0 speaks first. The others do if it is the one that hangs beyond help.
        self._limit = timeout * (0.9 if ranks.rank() == 0 else 0.95)
        self._places: list[Callable[[], str]] = []

    @contextlib.contextmanager
    def watching(self, where: Callable[[], str], *models: Any) -> Iterator[None]:
        """Progress is a forward pass of one of `models`, or tensors read or written. May be nested."""
        done = threading.Event()
        activity.note()
        self._places.append(where)
        if len(self._places) == 1 and ranks.world_size() > 1:  # one rank has nobody to wait for
            threading.Thread(target=self._watch, args=(done,), daemon=True).start()
        try:
            with contextlib.ExitStack() as hooks:
                for model in models:
                    hooks.enter_context(model.register_forward_pre_hook(activity.note))
                yield
        finally:
            done.set()
            activity.note()
            self._places.pop()

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(min(self._limit / 50, 1.0)):
            if activity.idle_seconds() > self._limit:
                message = (
                    f"stalled {self._places[-1]()}: rank {ranks.rank()} has waited {self._limit:.0f} s. "
                    "Another rank hangs or has lost its network.\nRun the same command to go on from the "
                    "last checkpoint. If the step is only slow, raise training.ddp_timeout."
                )
                if ranks.rank() == 0:
                    report_failure(Failure(message))  # so the others keep quiet about losing this rank
                else:
                    print(f"error: {message}", file=sys.stderr, flush=True)
                os._exit(1)  # the main thread is inside a collective, and can't be interrupted
