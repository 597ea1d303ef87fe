"""SIGKILL at seeded random moments. Each restart must end as the uninterrupted run did."""

import os
import random
import signal
import sys
import threading
import time

import pytest

from hf_fsdp2_trainer.runtime import ranks
from tests.checkpoint.runs import At, assert_same_run, checkpoints, finish, make, run, write_recipe
from tests.ranks import Ranks, run_ranks

KILLS, IN_CI = 50, 4
SETTINGS = ("training.save_steps=2", "training.max_steps=7")  # it ends in mid-epoch
CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def watch_changes(out, react):
    """Call `react(phase)` just before each change that this rank makes under `out`."""
    exporting = False

    def hook(event, arguments):
        nonlocal exporting
        if event not in CHANGES or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        path = str(arguments[0])
        inside_rmtree = event in ("os.remove", "os.rmdir") and not os.path.isabs(path)
        if (path.startswith(str(out)) or inside_rmtree) and not os.path.basename(path).startswith("_lock"):
            exporting = exporting or "_exporting" in path
            saving = inside_rmtree or "_saving" in path or "checkpoint-" in path
            react("export" if exporting else "save" if saving else "other")

    sys.addaudithook(hook)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    root = tmp_path_factory.mktemp("crashes")
    recipe = write_recipe(root, attention_dropout=0.2)

    def work():
        phases = []
        watch_changes(root / "out", phases.append)
        run(recipe, root / "out", *SETTINGS)
        return phases

    return recipe, root / "out", run_ranks(2, work)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= IN_CI)) for seed in range(KILLS)]
)
def test_a_killed_run_ends_as_if_nothing_had_happened(straight, tmp_path, seed):
    recipe, expected, phases = straight
    draw = random.Random(seed)
    phase = ("save", "export", "step", "save", "other")[seed % 5]
    victim = int(phase == "save" and draw.random() < 0.25)
    countdown = draw.randrange(phases[victim].count(phase)) if phase != "step" else None
    step, delay = draw.randint(1, 5), draw.random() * (0.1 if phase == "step" else 0.002)
    # Half of the kills land on the change itself, and half a little later, inside whatever follows.
    at_once = phase != "step" and draw.random() < 0.5

    def doomed():
        trainer = make(recipe, tmp_path, *SETTINGS)
        pids = sorted(ranks.gather(os.getpid()), key=lambda pid: pid == os.getpid())

        def kill():
            for pid in pids:
                os.kill(pid, signal.SIGKILL)

        def react(now):
            nonlocal countdown
            if now == phase and (countdown := countdown - 1) == -1:
                kill() if at_once else threading.Timer(delay, kill).start()

        if ranks.rank() == victim:
            watch_changes(tmp_path, react)
            if phase == "step":
                trainer.add_callback(At(step, threading.Timer(delay, kill).start))
        finish(trainer)
        time.sleep(60)

    assert Ranks(2, doomed).exit_codes()[victim] == -signal.SIGKILL
    print(f"killed in {phase}, leaving {sorted(path.name for path in tmp_path.glob('*/'))}")
    run_ranks(2, lambda: run(recipe, tmp_path, *SETTINGS))
    assert_same_run(tmp_path, expected)
    assert checkpoints(tmp_path) == checkpoints(expected)
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(expected))
