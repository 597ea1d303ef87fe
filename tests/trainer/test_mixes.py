"""A weighted mix from end to end."""

import json
import signal

import pytest

from hf_fsdp2_trainer.commands import inspect
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import reference
from tests.checkpoint.runs import assert_close_run, kill_at, metrics, run, write_recipe
from tests.ranks import Ranks, run_ranks
from tests.tiny import chats, write_jsonl
from tests.tiny_vision import picture, row, save_vision_model

FEW, MANY = chats(2, seed=2), chats(9, seed=3)


def mixed(folder, weight=3):
    sources = [
        {"path": str(write_jsonl(folder / "few.jsonl", FEW)), "weight": weight},
        {"path": str(write_jsonl(folder / "many.jsonl", MANY)), "max_rows": 8},
    ]
    return f"data.train={json.dumps(sources)}"


def test_one_curve_on_1_and_3_ranks_and_across_a_kill(tmp_path, capfd):
    recipe, settings = write_recipe(tmp_path), [mixed(tmp_path), "training.save_steps=2"]
    in_order = ["data.shuffle=false", "training.warmup_steps=0", "training.lr_scheduler_type=constant"]

    def alone():
        run(recipe, tmp_path / "one", *settings)
        run(recipe, tmp_path / "ordered", *settings, *in_order, "training.max_steps=2")
        with pytest.raises(UserError, match=r"data.train was .* weighted 3/4 \+ 1/4 .* now .* weighted 2/3 \+ 1/3"):
            run(recipe, tmp_path / "one", mixed(tmp_path, 2))

    run_ranks(1, alone)
    assert "few.jsonl: 75.0% of the examples" in (shown := capfd.readouterr().err)
    assert "7.50 passes over its 2 examples" in shown and "0.62 passes over its 8 examples" in shown
    rows = [FEW[0], FEW[1], FEW[0], MANY[0], FEW[1], FEW[0], FEW[1], MANY[1]]
    expected, *_ = reference.train(tmp_path / "base", rows, 4, 1e-3)
    assert [line["loss"] for line in metrics(tmp_path / "ordered")[:2]] == pytest.approx(expected, rel=1e-4)

    def on_three():
        run(recipe, tmp_path / "three", *settings)
        run(recipe, tmp_path / "killed", *settings, callbacks=[kill_at(5)])

    assert -signal.SIGKILL in Ranks(3, on_three).exit_codes()
    run_ranks(1, lambda: run(recipe, tmp_path / "killed", *settings))
    assert "Resuming from" in capfd.readouterr().err
    assert_close_run(tmp_path / "three", tmp_path / "one")
    assert_close_run(tmp_path / "killed", tmp_path / "one")


def test_a_damaged_image_that_is_twice_in_a_step_is_left_out_twice(tmp_path):
    for name in ("bad", "good"):
        picture().save(tmp_path / f"{name}.jpg")
    (tmp_path / "bad.jpg").write_bytes((tmp_path / "bad.jpg").read_bytes()[:-400])
    bad, good = (row(("image", f"{name}.jpg"), "What?") for name in ("bad", "good"))
    sources = [
        {"path": str(write_jsonl(tmp_path / "few.jsonl", [bad, good])), "weight": 100},
        str(write_jsonl(tmp_path / "many.jsonl", [good] * 20)),
    ]
    recipe, model = write_recipe(tmp_path), save_vision_model(tmp_path / "model")
    settings = [f"model.name={model}", "data.eval=null", "data.on_bad_row=skip", "training.max_steps=1"]

    def work():
        run(recipe, tmp_path / "mixed", *settings, f"data.train={json.dumps(sources)}")
        run(recipe, tmp_path / "plain", *settings, f"data.train={sources[1]}", "data.batch_size=2")

    run_ranks(1, work)
    mix, plain = (metrics(tmp_path / name)[0] for name in ("mixed", "plain"))
    for key in ("examples", "label_tokens", "loss", "grad_norm"):
        assert mix[key] == pytest.approx(plain[key], rel=1e-5)


def test_inspect_shows_the_shares(tmp_path, capsys):
    assert inspect.run(load_recipe(write_recipe(tmp_path), [mixed(tmp_path)]), limit=0) == 0
    assert "many.jsonl: 25.0% of the examples" in capsys.readouterr().out
