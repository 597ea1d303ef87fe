"""Streams from end to end."""

import itertools
import json
import signal
import threading

import pytest
from transformers import TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.commands import inspect, plan, prepare
from hf_fsdp2_trainer.data.read import streamed
from hf_fsdp2_trainer.data.stream.tokenising import Tokeniser
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.errors import Failure, UserError
from tests import reference
from tests.checkpoint.runs import assert_close_run, assert_same_run, checkpoints, kill_at, metrics, run, write_recipe
from tests.data.stream.streams import parquet
from tests.hub import local_hub
from tests.ranks import Ranks, run_ranks
from tests.tiny import chats, write_jsonl
from tests.tiny_vision import picture, row, save_vision_model

STREAM = ("data.streaming=true", "training.max_steps=7")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("streams"))


@pytest.fixture(autouse=True)
def _few_first_rows(monkeypatch):
    monkeypatch.setattr(streamed, "FIRST_ROWS", 2)


def losses(folder):
    return [line["loss"] for line in metrics(folder) if "loss" in line]


def test_one_curve_on_1_and_3_ranks_and_across_a_kill(recipe, tmp_path, monkeypatch, capfd):
    for part in range(3):
        write_jsonl(tmp_path / f"chats-{part}.jsonl", chats(9, seed=part))
    write_jsonl(tmp_path / "texts.jsonl", [{"text": f"{number} words " * 70} for number in range(2)])
    sources = [{"path": f"{tmp_path}/chats-*.jsonl", "weight": 2}, f"{tmp_path}/texts.jsonl"]
    settings = [*STREAM, f"data.train={json.dumps(sources)}", "data.shuffle_buffer=6", "training.save_steps=2"]
    settings += ["training.eval_strategy=steps", "training.eval_steps=3"]
    encode, encoded = Tokeniser._encode, []
    monkeypatch.setattr(Tokeniser, "_encode", lambda *args: encoded.append(1) or encode(*args))

    def whole(name):
        run(recipe, tmp_path / name, *settings)
        return len(encoded)

    (alone,) = run_ranks(1, lambda: whole("one"))
    assert "texts.jsonl: 33.3% of the examples; it starts again" in capfd.readouterr().err
    each = run_ranks(3, lambda: whole("three"))
    assert sum(each) == alone and max(each) < 0.5 * alone
    assert len(losses(tmp_path / "one")) == 7
    assert_close_run(tmp_path / "three", tmp_path / "one")

    doomed = Ranks(3, lambda: run(recipe, tmp_path / "killed", *settings, callbacks=[kill_at(6)]))
    assert -signal.SIGKILL in doomed.exit_codes()

    def go_on():
        with pytest.raises(UserError, match=r"data.shuffle_buffer was 6 and is now 5"):
            run(recipe, tmp_path / "killed", *settings, "data.shuffle_buffer=5")
        run(recipe, tmp_path / "killed", *settings, "sharding.context_parallel=2")

    run_ranks(2, go_on)
    assert "Resuming from" in capfd.readouterr().err
    assert_close_run(tmp_path / "killed", tmp_path / "one")


def test_an_endless_generator_gives_the_curve_of_plain_pytorch_and_can_be_trained_further(recipe, tmp_path):
    rows = chats(20)

    def train(steps, resume=None):
        args = {"max_steps": steps, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "logging_steps": 1}
        trainer = FSDP2Trainer(
            model=str(recipe.parent / "base"),
            args=TrainingArguments(str(tmp_path), **args),
            train_dataset=itertools.cycle(rows),
            data=DataConfig(streaming=True, shuffle=False, batch_size=4),
            sharding=ShardingConfig(precision="fp32"),
        )
        trainer.train(resume)
        assert not [each for each in threading.enumerate() if each.name.startswith("stream")]

    run_ranks(2, lambda: (train(3), train(5, str(tmp_path / "checkpoint-3"))))
    expected, *_ = reference.train(recipe.parent / "base", rows, 4, 1e-3)
    assert losses(tmp_path) == pytest.approx(expected, rel=1e-4)


def test_a_stream_that_ends_early_saves_and_both_remedies_work(recipe, tmp_path):
    repeating = f"data.train={json.dumps({'path': str(recipe.parent / 'train.jsonl'), 'weight': 1})}"

    def work():
        for name in ("shorter", "again"):
            with pytest.raises(UserError, match=r"(?s)gave 11 rows, enough for 3 steps.*saved in \S+checkpoint-3\."):
                run(recipe, tmp_path / name, *STREAM, "training.save_strategy=no", "training.save_only_model=true")
        named = ["training.max_steps=3", "training.resume_from_checkpoint=checkpoint-3"]
        assert run(recipe, tmp_path / "shorter", *STREAM, *named)
        assert run(recipe, tmp_path / "again", *STREAM, repeating)

    run_ranks(1, work)
    assert (tmp_path / "shorter" / "model.safetensors").exists()
    assert [line["examples"] for line in metrics(tmp_path / "again") if "loss" in line] == [4, 4, 3, 4, 4, 4, 4]


def test_a_connection_that_stays_down_saves_and_the_same_command_goes_on(recipe, tmp_path, monkeypatch):
    settings = [*STREAM, "data.train=me/chats", "data.shuffle=false"]

    def cut_off():
        with pytest.raises(Failure, match=r"(?s)me/chats \(train\) can't be read after 14 rows.*checkpoint-3\."):
            run(recipe, tmp_path / "cut", *settings)

    with local_hub(tmp_path, monkeypatch) as hub:
        hub.commit("me/chats", {f"train-{part}.parquet": parquet(chats(14, seed=part)) for part in range(2)})
        hub.drops["train-1.parquet"] = 10**6
        monkeypatch.setattr("datasets.config.STREAMING_READ_MAX_RETRIES", 2)
        run_ranks(2, cut_off)
        assert checkpoints(tmp_path / "cut") == ["checkpoint-3"]
        hub.drops.clear()
        run_ranks(1, lambda: [run(recipe, tmp_path / name, *settings) for name in ("cut", "whole")])
    assert_close_run(tmp_path / "cut", tmp_path / "whole")


def test_a_late_row_that_the_run_cannot_take_saves_first(recipe, tmp_path):
    rows = [*chats(9), {"prompt": "Q", "completion": "A" * 200}, *chats(30)]
    settings = [*STREAM, f"data.train={write_jsonl(tmp_path / 'a.jsonl', rows)}", "data.shuffle=false"]

    def work():
        with pytest.raises(UserError, match=r"(?s)line 10: the example has 2\d\d tokens.*checkpoint-2\."):
            run(recipe, tmp_path / "out", *settings, "data.micro_batch_tokens=150")
        assert run(recipe, tmp_path / "out", *settings, "training.ignore_data_skip=true")

    run_ranks(1, work)
    tokens = [line["tokens"] for line in metrics(tmp_path / "out") if "loss" in line]
    assert tokens[2:4] == tokens[:2] != tokens[4:6]


@pytest.mark.slow
def test_pairs_stream_as_they_load(recipe, tmp_path):
    pairs = [{"prompt": f"Q{number}", "chosen": "yes " * number, "rejected": "no"} for number in range(1, 13)]
    settings = [f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', pairs)}", "data.eval=null", "data.shuffle=false"]
    settings += ["objective.name=orpo", "training.max_steps=3"]
    run_ranks(2, lambda: [run(recipe, tmp_path / on, *settings, f"data.streaming={on}") for on in ("true", "false")])
    assert_same_run(tmp_path / "true", tmp_path / "false")


def test_dpo_is_refused(recipe):
    with pytest.raises(UserError, match=r"data.streaming can't be used with dpo"):
        load_recipe(recipe, [*STREAM, "objective.name=dpo"])


def test_images_stream_as_they_load_and_a_damaged_one_saves_first(recipe, tmp_path):
    for number in range(24):
        picture(seed=number).save(tmp_path / f"{number}.jpg")
    (tmp_path / "5.jpg").write_bytes((tmp_path / "5.jpg").read_bytes()[:-400])
    data = write_jsonl(tmp_path / "a.jsonl", [row(("image", f"{at}.jpg"), "What?") for at in range(24)])
    settings = [f"model.name={save_vision_model(tmp_path / 'model')}", f"data.train={data}", "data.eval=null"]
    settings += ["data.shuffle=false", "training.max_steps=3"]

    def work():
        run(recipe, tmp_path / "loaded", *settings, "data.on_bad_row=skip")
        streaming = [*settings, "data.streaming=true", "training.dataloader_num_workers=2"]
        with pytest.raises(UserError, match=r"(?s)a.jsonl, line 6: .*checkpoint-1\."):
            run(recipe, tmp_path / "streamed", *streaming)
        run(recipe, tmp_path / "streamed", *streaming, "data.on_bad_row=skip")

    run_ranks(2, work)
    assert losses(tmp_path / "streamed") == losses(tmp_path / "loaded")
    assert [line["examples"] for line in metrics(tmp_path / "streamed")[:3]] == [4, 3, 4]


def test_inspect_prepare_and_plan_read_only_the_first_rows(recipe, tmp_path, capsys):
    with (path := write_jsonl(tmp_path / "a.jsonl", chats(2))).open("a") as file:
        file.write("not JSON\n")
    streaming = load_recipe(recipe, [*STREAM, f"data.train={path}", "hardware.gpus=1"])
    assert inspect.run(streaming) == prepare.run(streaming) == plan.run(streaming) == 0
    shown = capsys.readouterr()
    assert "Steps: 7 of 4 examples each\nRows are read while training, shuffled 10,000 rows at a time." in shown.out
    assert "still needs the network" in shown.err
    with pytest.raises(UserError, match=r"data.streaming needs training.max_steps"):
        inspect.run(load_recipe(recipe, ["data.streaming=true"]))
