"""Starting the ranks of one machine, and ending them with one message and one exit code."""

import contextlib
import ctypes
import fcntl
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .console import console, printable
from .errors import Failure, Stopped

_REPORT = "HF_FSDP2_FAILURE_FILE"
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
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
        shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), _REPORT: str(report)}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // count))}
        workers: list[subprocess.Popen[bytes]] = []
        received: list[int] = []

        def forward(number: int, _: Any) -> None:
            received.append(number)
            for worker in workers:
                worker.send_signal(number)

        handlers = {number: signal.signal(number, forward) for number in _SIGNALS}
        try:
            for rank in range(count):
                environment = defaults | dict(os.environ) | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                command = [sys.executable, "-m", "hf_fsdp2_trainer.cli", *arguments]
                # In a session of its own, a rank gets Ctrl-C once, from us, and not from the terminal too.
                workers.append(
                    subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=_die_with_parent)
                )
            rank, code = _wait(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if code < 0 and -code in received:  # before training began, so there was nothing to save
            return Stopped.exit_code
        if code < 0:
            hint = " The system does that when it runs out of memory." if -code == signal.SIGKILL else ""
            console.print(f"error: rank {rank} was ended by {signal.Signals(-code).name}.{hint}")
            return 1
        return int(report.read_text() or code) if code and report.exists() else code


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


def _wait(workers: list[subprocess.Popen[bytes]]) -> tuple[int, int]:
    """The first rank to fail and its code, or rank 0's. After a failure the rest get a moment to follow."""
    first: tuple[int, int] | None = None
    deadline = float("inf")
    while True:
        codes = [worker.poll() for worker in workers]
        failed = [(rank, code) for rank, code in enumerate(codes) if code and code != Stopped.exit_code]
        if failed and first is None:
            first, deadline = min(failed, key=lambda pair: pair[1]), time.monotonic() + _GRACE_SECONDS
        if None not in codes or time.monotonic() > deadline:
            return first or (0, codes[0] or 0)
        time.sleep(0.05)


def report_failure(error: BaseException) -> int:
    """Show the error, unless another rank of this machine has shown its own. Returns the exit code.

    When one rank fails, the others' collectives fail next. Only the first has anything to say.
    """
    code = error.exit_code if isinstance(error, Failure) else 1
    path = _report_file()
    if path is None:
        all_ranks_have_it = isinstance(error, Failure) and not error.on_one_rank
        if not all_ranks_have_it or os.environ.get("LOCAL_RANK", "0") == "0":
            _show(error)
        return code
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # the others wait, since a launcher kills all when one exits
        if not file.seek(0, os.SEEK_END):
            _show(error)
            file.write(str(code))
    return code


def _report_file() -> Path | None:
    if _REPORT in os.environ:
        return Path(os.environ[_REPORT])
    own = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # torchrun's ATTEMPT/RANK/error.json
    return own.parents[1] / "hf-fsdp2-failure" if own.name == "error.json" and own.parent.is_dir() else None


def _show(error: BaseException) -> None:
    if isinstance(error, Failure):
        console.print(printable(f"error: {error}"))
    else:
        traceback.print_exception(error)
    sys.stderr.flush()
