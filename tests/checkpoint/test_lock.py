"""One job for each output folder, and the record of what ran there."""

import contextlib
import json
import os
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import pytest

from hf_fsdp2_trainer.checkpoint import lock
from hf_fsdp2_trainer.checkpoint.folder import RunFolder
from hf_fsdp2_trainer.runtime.errors import Failure, UserError
from tests.ranks import Ranks

RELEASED = Path(__file__).parent / "1b3cc0c" / "full"


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 1.0)


@contextlib.contextmanager
def beating(path):
    done = threading.Event()

    def beat():
        while not done.wait(0.02):
            os.utime(path)

    (heart := threading.Thread(target=beat)).start()
    try:
        yield
    finally:
        done.set()
        heart.join()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_on_one_host_nothing_is_waited_for(tmp_path, capfd):
    out = tmp_path / "out"

    def hold():
        with RunFolder(out).claimed():
            os.kill(os.getpid(), signal.SIGSTOP)

    job = Ranks(0, hold)
    try:
        os.waitpid(job.pids[0], os.WUNTRACED)
        with pytest.raises(UserError, match=rf"process {job.pids[0]} on {socket.gethostname()}\)"):
            lock.acquire(out / "_lock")
        lock.acquire(shutil.copytree(out, tmp_path / "copy") / "_lock").release()
    finally:
        job.kill()
        job.exit_codes()
    lock.acquire(out / "_lock").release()
    assert not os.listdir(out)
    assert "seeing if" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "filelock/2\npid=4178\nhost=node0\nmode=lease\ntoken=abc\nduration=1.0\n",
        (RELEASED / "_lock").read_text(),
    ],
    ids=["lease", "1b3cc0c"],
)
def test_a_lock_from_another_node_counts_only_while_it_beats(tmp_path, text):
    path = tmp_path / "_lock"
    path.write_text(text)
    with beating(path), pytest.raises(UserError, match="process 4178 on node0"):
        lock.acquire(path)
    assert path.read_text() == text
    began = time.monotonic()
    lock.acquire(path).release()
    assert time.monotonic() - began >= lock.SILENCE_SECONDS
    assert not os.listdir(tmp_path)


def test_a_lock_that_a_kill_left_empty_is_taken_over(tmp_path):
    (tmp_path / "_lock").touch()
    lock.acquire(tmp_path / "_lock").release()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("finished", [False, True], ids=["running", "finished"])
def test_a_job_that_was_taken_over_changes_nothing(tmp_path, finished):
    folder = RunFolder(tmp_path)
    with folder.claimed():
        for each in (folder.checkpoint(1), folder.checkpoint(2), folder.unfinished(3)):
            each.mkdir()
        assert not folder.lost
        (tmp_path / "_lock").unlink()
        theirs = lock.acquire(tmp_path / "_lock")
        if finished:
            theirs.release()
        before = contents(tmp_path)
        assert folder.lost
        for change in (
            lambda: folder.commit(3, None, None),
            lambda: folder.prune(2, 1, None),
            lambda: folder.set_aside(None),
            lambda: folder.write_record({}),
        ):
            with pytest.raises(Failure, match="taken over"):
                change()
    assert contents(tmp_path) == before
    theirs.release()


def test_a_record_of_the_wrong_shape_counts_as_missing(tmp_path):
    good = json.loads((RELEASED / "_run.json").read_text())
    wrong = [[], None, 3, "finished", {"finished": True}, good | {"run": []}, good | {"named": 1}]
    wrong += [good | {"run": good["run"] | {key: []}} for key in good["run"]]
    for text in [*map(json.dumps, wrong), "[" * 100_000, "{", ""]:
        (tmp_path / "_run.json").write_text(text)
        assert RunFolder(tmp_path).record() == {}, text
    assert RunFolder(RELEASED).record() == good
