"""Real ranks for tests, forked from the test process so that nothing is imported twice.

Build every Trainer and TrainingArguments inside a rank: accelerate keeps its state for the whole process.
"""

import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

import peft.peft_model  # noqa: F401  (imported once here, not once in each rank)
import torch.distributed.fsdp  # noqa: F401
import transformers.trainer  # noqa: F401


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Ranks:
    """`work()` on `count` ranks, with the environment that torchrun would give them. 0 is no launcher."""

    def __init__(self, count, work, *, gpu=False):
        self.folder = tempfile.TemporaryDirectory()
        port = free_port()
        sys.stdout.flush()
        sys.stderr.flush()
        self.pids = []
        for rank in range(max(count, 1)):
            pid = os.fork()
            if pid == 0:
                self._be(rank, count, port, work, gpu)
            self.pids.append(pid)

    def _be(self, rank, count, port, work, gpu):
        code = 1
        try:
            if not gpu:
                os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true")
            if count:
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
                os.environ.update(LOCAL_WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            try:
                outcome = ("returned", work())
                code = 0
            except SystemExit as stop:
                outcome = ("returned", None)
                code = stop.code or 0
            except BaseException:
                outcome = ("raised", traceback.format_exc())
            Path(self.folder.name, str(rank)).write_bytes(pickle.dumps(outcome))
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)

    def kill(self, number=signal.SIGKILL):
        for pid in self.pids:
            os.kill(pid, number)

    def exit_codes(self, timeout=400, grace=None):
        """Wait for every rank, or for `grace` seconds after one has failed. A hang fails the test."""
        codes = {}
        deadline = time.monotonic() + timeout
        while waiting := [pid for pid in self.pids if pid not in codes]:
            late = time.monotonic() > deadline
            for pid in waiting:
                if late:
                    os.kill(pid, signal.SIGKILL)
                done, status = os.waitpid(pid, 0 if late else os.WNOHANG)
                if done:
                    codes[pid] = os.waitstatus_to_exitcode(status)
                    if codes[pid] and grace is not None:
                        deadline = min(deadline, time.monotonic() + grace)
            assert not late, f"ranks had to be killed\n{self._tracebacks()}"
            time.sleep(0.02)
        return [codes[pid] for pid in self.pids]

    def _outcomes(self):
        files = sorted(Path(self.folder.name).iterdir(), key=lambda file: int(file.name))
        return [pickle.loads(file.read_bytes()) for file in files]

    def _tracebacks(self):
        return "\n".join(value for kind, value in self._outcomes() if kind == "raised")

    def results(self, timeout=400):
        codes = self.exit_codes(timeout, grace=30)
        assert not any(codes), f"exit codes {codes}\n{self._tracebacks()}"
        return [value for _, value in self._outcomes()]


def run_ranks(count, work, **options):
    """What `work()` returns on each of `count` ranks."""
    return Ranks(count, work, **options).results()
