"""What commit 1b3cc0c left behind when it was killed in step 3 of six, on two ranks. Never write these again.

Each folder still has that run's lock. `NAME.jsonl` is the metrics of the same run with no kill.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from hf_fsdp2_trainer.checkpoint import lock
from hf_fsdp2_trainer.checkpoint.format import Checkpoint
from tests.checkpoint.released_runs import NAMES, trainer_of
from tests.checkpoint.runs import At, metrics
from tests.ranks import run_ranks
from tests.tiny import read_jsonl

FIXTURE = Path(__file__).parent / "1b3cc0c"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)


@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_they_resume_on_another_rank_count_with_the_recorded_losses(here, count):
    def work():
        for name in NAMES:
            trainer = trainer_of(name, name)
            trainer.add_callback(At(2, pytest.fail))
            trainer.train(resume_from_checkpoint=True)

    run_ranks(count, work)
    for name in NAMES:
        for ours, theirs in zip(metrics(Path(name)), read_jsonl(FIXTURE / f"{name}.jsonl"), strict=True):
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4), name
        assert not os.path.exists(f"{name}/_lock")


def contains(new, old):
    """Later releases may add keys, and change none."""
    return all(key in new and contains(new[key], old[key]) for key in old) if isinstance(old, dict) else new == old


def test_the_same_runs_still_store_and_compare_the_same(here):
    run_ranks(2, lambda: [trainer_of(name, f"new/{name}").train().global_step for name in NAMES if name != "8bit"])
    for name in set(NAMES) - {"8bit"}:
        new, old = Checkpoint(f"new/{name}/checkpoint-4"), Checkpoint(f"{name}/checkpoint-2")
        old.run["model"]["name"] = os.path.abspath("base")
        assert contains(new.run, old.run), json.dumps([new.run, old.run])
        assert new.files.keys() == {*old.files, "shards.json"}
        assert new.state.keys() >= old.state.keys()
        assert new.state["optimizer"] == old.state["optimizer"]
        shapes = [{key: (each.shape, each.dtype) for key, each in one.tensors("").items()} for one in (new, old)]
        assert shapes[0] == shapes[1]
