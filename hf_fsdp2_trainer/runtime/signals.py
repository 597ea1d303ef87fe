"""A signal asks the run to finish its step, save and stop. Before the first step there is nothing to save."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator

from . import failures, output
from .console import console, is_main
from .errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# A launcher passes on a Ctrl-C that the terminal has already sent.
_ECHO_SECONDS = 1.0


def stopped_early(number: int) -> str:
    return f"Stopped by {signal.Signals(number).name}, with nothing new to save. To go on, run the same command again."


def exit_on_signal() -> None:
    """For the `train` command: until a `StopRequest` takes over, a signal exits at once with 75.

    A thread does it. Python runs a handler only between the main thread's calls, and that thread may be waiting
    for a rank that has already gone.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def listen() -> None:
        while signal.getsignal(number := os.read(reader, 1)[0]) is not _await_exit:
            pass
        try:
            console.show_cursor()  # the progress bar may have hidden it
            failures.tell_once(stopped_early(number), Stopped.exit_code, on_every_rank=True)
        finally:
            os._exit(Stopped.exit_code)

    def leave_out_child() -> None:
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is _await_exit:
                signal.signal(number, signal.SIG_DFL)

    signal.set_wakeup_fd(writer)
    for number in STOP_SIGNALS:
        signal.signal(number, _await_exit)
    os.register_at_fork(after_in_child=leave_out_child)
    threading.Thread(target=listen, daemon=True).start()


def _await_exit(number: int, frame: object) -> None:
    time.sleep(5)  # so that the main thread does not go on to report the loss of another rank
    os._exit(Stopped.exit_code)  # the thread can't print, or a library has taken the wake-up file


class StopRequest:
    """Notes a signal. The ranks compare notes after each step, so one rank's signal stops them all."""

    def __init__(self) -> None:
        self.signal = 0
        self._interrupted: float | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Inside, output that can't be written is dropped, since a Ctrl-C also ends the reader of a pipe.

        The `train` command goes on exiting at once until `take_over` is called.
        """
        before = {number: signal.getsignal(number) for number in STOP_SIGNALS if _on_main_thread()}
        try:
            if _await_exit not in before.values():
                self.take_over()
            with output.lossy():
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self.signal, self._interrupted = 0, None

    def take_over(self) -> None:
        """Call it inside `listening`."""
        if _on_main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            self._interrupted = self._interrupted or time.monotonic()
            if time.monotonic() - self._interrupted > _ECHO_SECONDS:
                raise KeyboardInterrupt
        first, self.signal = not self.signal, number
        if first:
            time.sleep(0.1)  # the reader of a pipe gets the same Ctrl-C, and takes a moment to go
            output.detach_closed_pipes()
        if first and is_main():
            again = " Press Ctrl-C again to quit at once." * (number == signal.SIGINT)
            # Not through the console, which may be in the middle of a line.
            with contextlib.suppress(OSError):
                os.write(2, f"\n{signal.Signals(number).name}: finishing the step, then saving.{again}\n".encode())


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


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
