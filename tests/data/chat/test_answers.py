"""Where a generated answer starts and stops, and what it is compared with."""

import json

import pytest
import transformers

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.data.chat.answer_metrics import AnswerMetrics
from hf_fsdp2_trainer.data.chat.answers import visible_text
from hf_fsdp2_trainer.models.generation import room_for, stop_at
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from tests import tiny
from tests.data.support import TOKENIZER, WEATHER, assistant, call, prepare, tokenizer_for, user
from tests.ranks import run_ranks

PLAIN = {"prompt": "6*7?", "completion": "42"}
REASONED = {"messages": [user("6*7?"), assistant("42", reasoning="Six sevens.")]}
INLINE = {"prompt": "6*7?", "completion": "<think>\nSix sevens.\n</think>\n\n42"}
CALLING = {
    "messages": [user("Rome?"), assistant("", tool_calls=[call({"city": "Rome"})])],
    "tools": [WEATHER],
}


def held(row, tokenizer=TOKENIZER):
    return prepare_data(DataConfig(), tokenizer, eval_rows=[row], need_train=False).eval


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "inkling"])
@pytest.mark.parametrize("row", [PLAIN, REASONED, INLINE, CALLING])
def test_a_model_that_writes_its_labels_is_right(name, row):
    tokenizer = tokenizer_for(name)
    examples = held(row, tokenizer)
    prompt, written = examples.prompt(0), [label for label in examples[0].labels.tolist() if label != -100]
    text = visible_text(tokenizer, written[:-1], prompt.openers)
    assert '"city":"Rome"' in prompt.references[0].replace(" ", "") if row is CALLING else prompt.references == ("42",)
    score = AnswerMetrics(["exact_match"]).score
    assert score(prompt, text)["exact_match"] and len(written) <= room_for([prompt], tokenizer)
    for wrong in ("", text.replace("42", "41").replace("Rome", "Oslo"), "<think>42"):
        assert not score(prompt, wrong)["exact_match"]


def test_room_for_reasoning():
    def room(row, tokenizer):
        return room_for([held(row, tokenizer).prompt(0)], tokenizer)

    qwen = tokenizer_for("qwen3")
    assert room(PLAIN, TOKENIZER) == 12
    assert room(PLAIN | {"chat_template_kwargs": {"enable_thinking": False}}, qwen) == 12
    assert room(PLAIN, qwen) == 12 + 1024
    assert room(PLAIN | {"reasoning": "x" * 700}, qwen) == 12 + 1400


def test_stop_ids_are_those_that_generation_ends_with():
    tokenizer = tokenizer_for("gptoss")
    chat = {"messages": [user("Q"), assistant("A"), user("R"), assistant("B")]}
    for rows, stops in [([chat], {"<|return|>"}), ([chat, CALLING], {"<|return|>", "<|call|>"})]:
        assert set(tokenizer.convert_ids_to_tokens(prepare(rows, tokenizer).stop_ids)) == stops
    assert prepare([{"text": "plain"}]).stop_ids == []


def test_a_model_that_already_stops_is_left_alone(tmp_path, capsys):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path))
    before = model.generation_config.to_json_string()
    stop_at(model, TOKENIZER, prepare([PLAIN]).stop_ids)
    assert model.generation_config.to_json_string() == before
    assert "stop tokens" not in "".join(capsys.readouterr())


def test_a_base_model_stops_where_the_template_ends_a_turn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = tiny.save_model(tmp_path / "base", eos_token_id=256)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = "<|endoftext|>", None
    (base / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(base)
    (tmp_path / "chat.jinja").write_text(tiny.CHAT_TEMPLATE)
    tiny.write_jsonl(tmp_path / "rows.jsonl", [PLAIN] * 2)
    recipe = {
        "model": {"name": "base", "chat_template": "chat.jinja"},
        "data": {"train": "rows.jsonl", "eval": "rows.jsonl", "batch_size": 2},
        "training": {"output_dir": "out", "max_steps": 30, "learning_rate": 1e-2, "use_cpu": True},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert run_ranks(1, lambda: cli.run(["train", "recipe.yaml"])) == [0]
    saved = tmp_path / "out/generation_config.json"
    assert json.loads(saved.read_text())["eos_token_id"] == [256, 258]
    saved.write_bytes((base / "generation_config.json").read_bytes())  # Evaluation finds the token itself.
    assert run_ranks(1, lambda: cli.run(["evaluate", "recipe.yaml", "model.name=out"])) == [0]
    lines = (tmp_path / "out/predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == ["42", "42"]
