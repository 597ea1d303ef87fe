"""When this process last got something done, so that a long read or write is not taken for a stall."""

import contextlib
import time
from collections.abc import Iterator

_last = time.monotonic()
_pauses = _notes = 0


def note(*_: object) -> None:
    global _notes
    _notes += 1
    note_elsewhere()


def note_elsewhere() -> None:
    """A rank that this one waits for got something done."""
    global _last
    _last = time.monotonic()


def count() -> int:
    """How often this process itself got something done."""
    return _notes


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
