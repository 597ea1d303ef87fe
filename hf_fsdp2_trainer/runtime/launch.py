"""Starting the ranks of one machine, and ending them with one message and one exit code."""

import contextlib
import ctypes
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from . import failures
from .errors import Stopped
from .signals import STOP_SIGNALS, stopped_early

_GRACE_SECONDS = 3
_PR_SET_PDEATHSIG = 1


def is_launched() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def launch(arguments: Sequence[str], count: int) -> int:
    """Run `hf-fsdp2 ARGUMENTS` as `count` ranks.

    Unlike torchrun, this keeps their exit code, and gives a save after a signal all the time that it needs.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="hf-fsdp2-") as folder:
        report = Path(folder, "failure")
        shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), failures.REPORT: str(report)}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // count))}
        workers: list[subprocess.Popen[bytes]] = []
        received: list[int] = []

        def forward(number: int, _: object) -> None:
            received.append(number)
            for worker in workers:
                worker.send_signal(number)

        handlers = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
        try:
            for rank in range(count):
                environment = defaults | dict(os.environ) | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                command = [sys.executable, "-m", "hf_fsdp2_trainer.cli", *arguments]
                # In a session of its own, a rank gets Ctrl-C once, from us, and not from the terminal too.
                workers.append(
                    subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=_die_with_parent)
                )
            if received:  # while only some had started
                forward(received[0], None)
            return _wait(workers, report, received)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
            for number, handler in handlers.items():
                signal.signal(number, handler)


def usable_cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:  # A container sees all of the host's cores, and may use only its share.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(min(count, math.ceil(int(quota) / int(period))), 1)
    except (OSError, ValueError):  # no such group, or its quota is "max"
        return count


def _die_with_parent() -> None:
    with contextlib.suppress(AttributeError):  # only Linux has it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait(workers: list[subprocess.Popen[bytes]], report: Path, forwarded: list[int]) -> int:
    """The exit code of the first rank to fail, or else rank 0's. After a failure the rest get a moment to follow."""
    first: int | None = None
    deadline = math.inf
    while True:
        codes = [worker.poll() for worker in workers]
        # After a stop with a save, which leaves no report, the other ranks may take their time.
        ended = [
            (code, rank) for rank, code in enumerate(codes) if code and (code != Stopped.exit_code or report.exists())
        ]
        if ended and first is None:
            code, rank = min(ended)
            if -code in forwarded:  # before it listened, so there was nothing to save
                first = failures.tell_once(stopped_early(-code), Stopped.exit_code, path=report)
            elif code < 0:
                hint = " The system does that when it runs out of memory." * (-code == signal.SIGKILL)
                text = f"error: rank {rank} was ended by {signal.Signals(-code).name}.{hint}"
                first = failures.tell_once(text, 1, path=report)
            else:
                first = failures.tell_once(f"error: rank {rank} exited with code {code}.", code, path=report)
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in codes or time.monotonic() > deadline:
            return first or codes[0] or 0
        time.sleep(0.05)
