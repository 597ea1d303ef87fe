"""A run that failed does not end as if it had not, and leaves its good checkpoints."""

import json

import pytest
import torch

from hf_fsdp2_trainer.runtime import ranks
from hf_fsdp2_trainer.runtime.errors import Failure
from tests.checkpoint.runs import At, checkpoints, finish, make, metrics, write_recipe
from tests.checkpoint.test_stopping import poisoned
from tests.ranks import Ranks, run_ranks

ROTATING = ("training.save_steps=1", "training.save_total_limit=1")


def is_finished(out):
    return json.loads((out / "_run.json").read_text())["finished"] or any(out.glob("*.safetensors"))


def test_weights_that_are_not_finite_and_skipped_last_steps(tmp_path):
    recipe = write_recipe(tmp_path)

    def spoil(trainer):
        if ranks.rank() == 1:  # a row that no example uses, so the loss stays finite
            trainer.model.model.embed_tokens.weight.to_local().data[-20] = torch.inf

    def work():
        trainer = make(recipe, tmp_path / "inf", *ROTATING)
        trainer.add_callback(At(3, lambda: spoil(trainer)))
        with pytest.raises(Failure, match=r"(?s)step 3, model.embed_tokens.weight is not finite.*checkpoint-2"):
            finish(trainer)
        with pytest.raises(Failure, match="is not finite"):
            make(recipe, tmp_path / "eps", "training.adam_epsilon=0", "training.save_strategy=no").train()
        for name in ("late", "epoch", "no"):
            more = ROTATING if name == "late" else [f"training.save_strategy={name}"]
            for _ in range(2):  # the same command again is no success either
                with pytest.raises(Failure, match=r"(?s)2 skipped.*of step 4.*export .*checkpoint-6") as caught:
                    finish(poisoned(recipe, tmp_path / name, {5, 6}, *more))
                assert caught.value.exit_code == 1
        finish(poisoned(recipe, tmp_path / "passing", {2, 3}, *ROTATING))

    run_ranks(2, work)
    assert checkpoints(tmp_path / "inf") == ["checkpoint-2"]
    assert checkpoints(tmp_path / "late") == ["checkpoint-4", "checkpoint-5", "checkpoint-6"]
    assert checkpoints(tmp_path / "no") == checkpoints(tmp_path / "passing") == ["checkpoint-6"]
    assert [name for name in ("inf", "late", "epoch", "no", "passing") if is_finished(tmp_path / name)] == ["passing"]


def test_a_job_whose_lock_was_taken_writes_nothing_more(tmp_path):
    recipe, out = write_recipe(tmp_path), tmp_path / "out"

    def take():
        ranks.on_main(lambda: ((out / "_lock").unlink(), (out / "_lock").write_text("another job's")))

    def work():
        with pytest.raises(Failure, match="another job has taken over"):
            finish(make(recipe, out, "training.save_steps=2", callbacks=[At(2, take)]))

    assert Ranks(2, work).exit_codes() == [0, 0]
    assert [line["step"] for line in metrics(out)] == [1]
    assert not checkpoints(out)
    assert (out / "_lock").read_text() == "another job's"
