"""A DPO run keeps its reference across stops and kills, on any number of ranks."""

import json
import os
import shutil
import signal

import pytest
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer import FSDP2Trainer
from hf_fsdp2_trainer.runtime import ranks
from hf_fsdp2_trainer.runtime.errors import Stopped, UserError
from hf_fsdp2_trainer.trainer import pair_feed
from tests import pair_reference, tiny
from tests.checkpoint.runs import At, assert_same_run, finish, make, metrics, run, write_recipe
from tests.parts import part
from tests.ranks import Ranks, run_ranks

SCORE_STEP = pair_feed.DpoFeed._score_step


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Two epochs of three steps on 11 pairs, with 3 held out. `whole` beside it is the run with no stop."""
    path = write_recipe(folder := tmp_path_factory.mktemp("dpo"))
    tiny.write_jsonl(folder / "train.jsonl", pair_reference.pairs(11))
    tiny.write_jsonl(folder / "eval.jsonl", pair_reference.pairs(3, seed=1))
    values = json.loads(path.read_text()) | {"objective": "dpo"}
    values["training"] |= {"save_steps": 2, "save_total_limit": 3, "adam_epsilon": 1e-4}
    path.write_text(json.dumps(values))
    run_ranks(2, lambda: run(path, folder / "whole"))
    return path


def scored(then=None):
    """The sizes of the reference pass's steps from now on. `then()` runs on the last rank in the second."""
    sizes = []

    def counting(feed, runner, step, examples):
        sizes.append(step.examples)
        if then and len(sizes) == 2 and ranks.rank() == ranks.world_size() - 1:
            then()
        SCORE_STEP(feed, runner, step, examples)

    pair_feed.DpoFeed._score_step = counting
    return sizes


def resume(recipe, out, *overrides):
    sizes = scored()
    run(recipe, out, *overrides)
    return sizes


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_same_curve(ours, theirs):
    for mine, wanted in zip(ours, theirs, strict=True):
        assert mine == pytest.approx(wanted, rel=1e-4, abs=1e-5)


def test_a_kill_in_the_pass_and_one_after_it(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(pair_feed, "SECONDS_BETWEEN_SAVES", 0)

    def in_the_pass():
        scored(then=kill)
        run(recipe, tmp_path)

    def after_it():
        sizes, trainer = scored(), make(recipe, tmp_path)

        def check_and_kill():
            assert sizes == [4, 3, 3]  # the first step's pairs are not scored again
            part(trainer, "checkpointer").wait()
            kill()

        trainer.add_callback(At(3, check_and_kill))
        finish(trainer)

    assert Ranks(2, in_the_pass).exit_codes()[1] == -signal.SIGKILL
    assert Ranks(1, after_it).exit_codes() == [-signal.SIGKILL]
    (tmp_path / "_reference.npz").unlink()  # the checkpoint has its own
    assert run_ranks(3, lambda: resume(recipe, tmp_path)) == [[]] * 3
    assert_same_curve(metrics(tmp_path), metrics(recipe.parent / "whole"))
    assert metrics(tmp_path)[-1]["eval_rewards/margins"] != 0


def test_a_signal_in_the_pass_saves_it(recipe, tmp_path):
    def work():
        scored(then=lambda: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(Stopped):
            run(recipe, tmp_path)
        return resume(recipe, tmp_path)

    assert run_ranks(2, work) == [[3, 3]] * 2
    assert_same_run(tmp_path, recipe.parent / "whole")


def test_a_short_run_scores_only_its_pairs_and_can_be_extended(recipe, tmp_path):
    """The other pairs are scored by the model that the run started with, not by the checkpoint's."""

    def work():
        assert resume(recipe, tmp_path / "short", "training.max_steps=2") == [4, 4, 3]
        copy = tmp_path / "copied"
        ranks.on_main(lambda: shutil.copytree(tmp_path / "short" / "checkpoint-2", copy))
        named = f"training.resume_from_checkpoint={copy}"
        with pytest.raises(UserError, match="its weights are not those that scored"):
            run(recipe, tmp_path / "other", named, "sharding.precision=bf16")
        assert resume(recipe, tmp_path / "longer", named) == [3]

    run_ranks(2, work)
    assert_same_curve(metrics(tmp_path / "longer")[-5:], metrics(recipe.parent / "whole")[-5:])


def test_scores_of_other_weights_or_a_damaged_file_are_not_used(recipe, tmp_path, capfd):
    def work():
        loaded = make(recipe, tmp_path, "training.max_steps=1", "training.save_strategy=no")
        model = AutoModelForCausalLM.from_pretrained(recipe.parent / "base")
        sizes = scored()
        for change in ("none", "none", "weights", "file"):
            if change == "weights":
                model.lm_head.weight.data[5, 5] += 1
            if change == "file":
                (tmp_path / "_reference.npz").write_bytes((tmp_path / "_reference.npz").read_bytes()[:200])
            own = type(model).from_pretrained(recipe.parent / "base")
            own.load_state_dict(model.state_dict())
            trainer = FSDP2Trainer(own, loaded.args, data=part(loaded, "configs")["data"], objective="dpo")
            trainer.train()
            assert trainer.state.log_history[0]["rewards/margins"] == 0
        return sizes

    assert run_ranks(0, work) == [[4, 3] * 3]
    assert capfd.readouterr().err.count("can't be read, so the reference scores its pairs again") == 1


def test_a_resume_refuses_another_objective(recipe):
    def work():
        for override, said in [
            ("objective.beta=0.2", "objective.beta was 0.1 and is now 0.2"),
            ("objective.loss=ipo", "objective.loss was sigmoid and is now ipo"),
            ("objective=orpo", "objective.name was dpo and is now orpo"),
            (f"objective.reference={recipe.parent / 'whole'}", "objective.reference was null and is now"),
        ]:
            with pytest.raises(UserError, match=said):
                run(recipe, recipe.parent / "whole", override)
        assert not run(recipe.parent / "whole" / "recipe.yaml", recipe.parent / "whole")

    run_ranks(0, work)
