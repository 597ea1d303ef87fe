"""Real ranks for tests. CPU ranks are forked from the test process, so that nothing is imported twice.

CUDA does not survive a fork, and with torchao installed, importing transformers starts it. So GPU ranks are new
processes. They get the environment, the working directory, the captured output and a copy of what `work` refers
to. They do not get a `monkeypatch.setattr`: make such a change inside `work`.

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

import cloudpickle
import peft.peft_model  # noqa: F401  (imported once here, not once in each rank)
import torch.distributed.fsdp
import transformers.trainer  # noqa: F401


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _environment(rank, count, port, gpu):
    values = {} if gpu else {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
    if count:
        values |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        values |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in values.items()}


def _be_rank(work, outcome_file):
    code = 1
    try:
        try:
            outcome = ("returned", work())
            code = 0
        except SystemExit as stop:
            outcome = ("returned", None)
            code = stop.code or 0
        except BaseException:
            outcome = ("raised", traceback.format_exc())
        Path(outcome_file).write_bytes(pickle.dumps(outcome))
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _fork(work, outcome_file, environment):
    if pid := os.fork():
        return pid
    os.environ.update(environment)
    _be_rank(work, outcome_file)


def _spawn(work_file, outcome_file, environment):
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return os.posix_spawn(sys.executable, [sys.executable, "-m", __name__, work_file, outcome_file], environment)


class Ranks:
    """`work()` on `count` ranks, with the environment that torchrun would give them. 0 is no launcher."""

    def __init__(self, count, work, *, gpu=False):
        self.folder = tempfile.TemporaryDirectory()
        port, start = free_port(), _fork
        if gpu or torch.cuda.is_initialized():
            Path(self.folder.name, "work").write_bytes(cloudpickle.dumps(work))
            work, start = f"{self.folder.name}/work", _spawn
        sys.stdout.flush()
        sys.stderr.flush()
        self.pids = [
            start(work, f"{self.folder.name}/{rank}", _environment(rank, count, port, gpu))
            for rank in range(max(count, 1))
        ]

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
        files = sorted(Path(self.folder.name).glob("[0-9]*"), key=lambda file: int(file.name))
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


if __name__ == "__main__":
    _be_rank(lambda: pickle.loads(Path(sys.argv[1]).read_bytes())(), sys.argv[2])
