"""Standard output and error that may close or fill up at any moment, as when Ctrl-C ends `| tee log` first."""

import contextlib
import os
import select
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from .errors import Failure

Faults = type[OSError] | tuple[()]


class LossyStream:
    """A stream that drops what it can't write. A fault that is not `harmless` ends the command with a message."""

    def __init__(self, stream: IO[Any], harmless: Faults = OSError) -> None:
        self._stream, self._harmless = stream, harmless

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stream, name)
        return LossyStream(value, self._harmless) if name == "buffer" else value

    def write(self, text: str | bytes) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            _discard_pending(self._stream, for_good=isinstance(error, BrokenPipeError))
            if not isinstance(error, self._harmless):
                raise Failure(f"standard output can't be written: {error.strerror}.") from None


def _discard_pending(stream: IO[Any], *, for_good: bool) -> None:
    """Python would try again as it exits, and turn the exit code into 120. A full disk may get room later."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as null:
        original = os.dup(stream.fileno())
        try:
            os.dup2(null.fileno(), stream.fileno())
            stream.flush()
        finally:
            if not for_good:
                os.dup2(original, stream.fileno())
            os.close(original)


def detach_closed_pipes() -> None:
    """Point a pipe that nobody reads any more at the null device, for writers that go around `sys.stdout`."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, select.POLLERR)
    for descriptor, events in poll.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), descriptor)


@contextlib.contextmanager
def lossy(stdout: Faults = OSError) -> Iterator[None]:
    """Inside, no fault of standard error raises, and none of standard output that is of the given kind."""
    with contextlib.ExitStack() as stack:
        stack.callback(detach_closed_pipes)
        for redirect, stream, harmless in (
            (contextlib.redirect_stderr, sys.stderr, OSError),
            (contextlib.redirect_stdout, sys.stdout, stdout),
        ):
            if stream is not None and not isinstance(stream, LossyStream):
                stack.callback(stack.enter_context(redirect(LossyStream(stream, harmless))).flush)
        yield
