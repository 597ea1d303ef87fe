"""A signal asks the run to finish its step, save and stop."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from . import ranks

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# A launcher passes on a Ctrl-C that the terminal has already sent.
_ECHO_SECONDS = 1.0


class StopRequest:
    """Notes a signal. The ranks compare notes after each step, so one rank's signal stops them all."""

    def __init__(self) -> None:
        self.signal = 0
        self._interrupted: float | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in _SIGNALS if on_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self.signal, self._interrupted = 0, None

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT:
            self._interrupted = self._interrupted or time.monotonic()
            if time.monotonic() - self._interrupted > _ECHO_SECONDS:
                raise KeyboardInterrupt
        if not self.signal and ranks.rank() == 0:
            again = " Press Ctrl-C again to quit at once." * (number == signal.SIGINT)
            # Not through the console, which may be in the middle of a line.
            with contextlib.suppress(OSError):
                os.write(2, f"\n{signal.Signals(number).name}: finishing the step, then saving.{again}\n".encode())
        self.signal = number


def shield_worker(worker_id: int = 0) -> None:
    """A loader's `worker_init_fn`: a signal to the whole job must not kill the workers before the save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    parent, forked_by = multiprocessing.parent_process(), os.getppid()
    if parent is None or not hasattr(signal, "sigtimedwait"):
        return

    def obey_parent() -> None:
        while os.getppid() == forked_by:  # an orphan would otherwise be left with nobody to obey
            sent = signal.sigtimedwait({signal.SIGTERM}, 1)
            if sent is not None and sent.si_pid == parent.pid:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_parent, daemon=True).start()
