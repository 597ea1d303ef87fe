"""Rows that the model can't look up are refused before any weight is read, and answers end with its positions."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer import FSDP2Trainer, cli
from hf_fsdp2_trainer.parallel.sharded_model import ShardedModel
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.commands.test_inspect_and_prepare import recipe
from tests.data.support import TOKENIZER, assistant, user
from tests.ranks import run_ranks
from tests.tiny import byte_tokenizer, save_model, write_jsonl

POSITIONS = 64
SOUND = {"prompt": "Q", "completion": "A"}


def after_a_sound_turn(question):
    """`max_length` cuts the question off the example, and not off the prompt."""
    return {"messages": [user("Q"), assistant("A"), user(question), assistant("B")]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), "gpt2", n_positions=POSITIONS)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(folder)
    return folder


def test_every_command_names_the_row_before_it_loads_weights(model, tmp_path, capfd, monkeypatch):
    path, load = recipe(tmp_path, model, [SOUND] * 4).path, ShardedModel.load
    generating = ["data.max_length=28", "data.eval_generations=2"]
    cases = [
        ("train", {**SOUND, "prompt": "long " * 20}, [], "the model has positions for 64"),
        ("train", {**SOUND, "prompt": "zebra"}, [], "the model's embeddings have"),
        ("eval", {**SOUND, "prompt": "long " * 20}, [], "the model has positions for 64"),
        ("eval", after_a_sound_turn("long " * 20), generating, "no room for an answer"),
        ("eval", after_a_sound_turn("a zebra"), generating, "the prompt has the token"),
    ]

    def refused_by(*commands):
        monkeypatch.setattr(ShardedModel, "load", lambda self: pytest.fail("the weights are read"))
        for side, row, overrides, words in cases:
            write_jsonl(tmp_path / "rows.jsonl", [SOUND, row])
            for command in commands if side == "eval" else set(commands) - {"evaluate"}:
                settings = [f"data.{side}=rows.jsonl", f"training.output_dir={tmp_path / 'out'}", *overrides]
                assert cli.run([command, str(path), *settings]) == 2
                said = capfd.readouterr().err
                assert "rows.jsonl, line 2: the" in said and words in said, (command, said)
        monkeypatch.setattr(ShardedModel, "load", load)

    def work():
        refused_by("train", "evaluate")
        trainer = FSDP2Trainer.from_recipe(path, [f"training.output_dir={tmp_path / 'out'}"])
        with pytest.raises(UserError, match="index 1: the example has 1"):
            trainer.get_eval_dataloader([SOUND, cases[0][1]])

    run_ranks(0, lambda: refused_by("inspect", "prepare"))
    run_ranks(1, work)


def test_an_answer_ends_where_the_positions_do(model, tmp_path):
    rows = [{"prompt": "q" * length, "completion": "ten tokens"} for length in (1, 30, 2, 44, 30, 3)]
    settings = ["data.eval=train.jsonl", f"training.output_dir={tmp_path}"]
    path = recipe(tmp_path, model, rows).path
    assert run_ranks(2, lambda: cli.run(["evaluate", str(path), *settings])) == [0, 0]
    lines = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    stock, ends = AutoModelForCausalLM.from_pretrained(model), []
    for row, line in zip(rows, lines, strict=True):
        ids = TOKENIZER.apply_chat_template([user(row["prompt"])], add_generation_prompt=True)["input_ids"]
        (output,) = stock.generate(torch.tensor([ids]), max_new_tokens=min(28, POSITIONS - len(ids)), do_sample=False)
        assert line["prediction"] == TOKENIZER.decode(output[len(ids) :], skip_special_tokens=True).strip()
        ends.append(len(output))
    assert ends.count(POSITIONS) == 3
