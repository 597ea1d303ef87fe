"""When this process last got something done, so that a long read or write is not taken for a stall."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

_last = time.monotonic()
_pauses = 0


def note(*_: Any) -> None:
    global _last
    _last = time.monotonic()


def idle_seconds() -> float:
    return 0.0 if _pauses else time.monotonic() - _last


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For a wait that takes as long as it takes, such as a download."""
    global _pauses
    _pauses += 1
    try:
        yield
    finally:
        note()
        _pauses -= 1
