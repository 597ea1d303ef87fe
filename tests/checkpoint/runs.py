"""Small runs of the real trainer. Call the functions that train inside a rank."""

import gc
import json
import os
import signal

import pytest
from safetensors.torch import load_file
from transformers import TrainerCallback

from hf_fsdp2_trainer.runtime import ranks
from hf_fsdp2_trainer.runtime.errors import Stopped
from hf_fsdp2_trainer.trainer.core import FSDP2Trainer
from tests.tiny import chats, read_jsonl, save_model, write_jsonl
from tests.weights.sharded import assert_same

ROWS = 11
"""In batches of 4 that is three steps an epoch, the last one short."""


def numbered_chats(count=ROWS):
    rows = chats(count)
    for number, row in enumerate(rows):
        row["messages"][0]["content"] += f" #{number}#"
    return rows


def write_recipe(folder, **model):
    """Two epochs of three steps. JSON is YAML."""
    folder.mkdir(parents=True, exist_ok=True)
    save_model(folder / "base", **model)
    write_jsonl(folder / "train.jsonl", numbered_chats())
    write_jsonl(folder / "eval.jsonl", chats(3, seed=1))
    recipe = {
        "model": {"name": str(folder / "base")},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl", "batch_size": 4, "max_length": 256},
        "sharding": {"precision": "fp32"},
        "training": {
            "output_dir": str(folder / "out"),
            "num_train_epochs": 2,
            "learning_rate": 1e-3,
            "warmup_steps": 2,
            "disable_tqdm": True,
            "dataloader_num_workers": 0,
        },
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


class At(TrainerCallback):
    """Does something at the end of one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


def signal_at(step, number=signal.SIGTERM):
    """Only the last rank gets it."""
    return At(step, lambda: ranks.rank() == ranks.world_size() - 1 and os.kill(os.getpid(), number))


def kill_at(step):
    """Every rank dies at the end of this step, with no chance to save."""
    return At(step, lambda: (ranks.barrier(), os.kill(os.getpid(), signal.SIGKILL)))


def make(recipe, out, *overrides, callbacks=()):
    gc.freeze()  # each train() collects garbage, which takes longer than these runs do
    trainer = FSDP2Trainer.from_recipe(recipe, [f"training.output_dir={out}", *overrides])
    for callback in callbacks:
        trainer.add_callback(callback)
    return trainer


def finish(trainer, stop_at=None, number=signal.SIGTERM):
    if stop_at is None:
        return trainer.run_to_end()
    trainer.add_callback(signal_at(stop_at, number))
    with pytest.raises(Stopped):
        trainer.run_to_end()
    assert trainer.state.global_step == stop_at


def run(recipe, out, *overrides, stop_at=None, callbacks=()):
    return finish(make(recipe, out, *overrides, callbacks=callbacks), stop_at)


def result(folder):
    state = {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}
    assert state
    return state


def metrics(folder):
    """Speed and memory aside."""
    timed = ("second", "memory", "runtime", "mfu", "time", "wait", "bytes")
    lines = read_jsonl(folder / "metrics.jsonl")
    return [{key: line[key] for key in line if not any(word in key for word in timed)} for line in lines]


def assert_same_run(ours, theirs):
    assert metrics(ours) == metrics(theirs), ours
    assert_same(result(ours), result(theirs))


def assert_close_run(ours, theirs, tolerance=1e-4):
    for mine, expected in zip(metrics(ours), metrics(theirs), strict=True):
        assert mine == pytest.approx(expected, rel=tolerance), ours


def checkpoints(folder):
    return sorted(each.name for each in folder.glob("*checkpoint-*"))
