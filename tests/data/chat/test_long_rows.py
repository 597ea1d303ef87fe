"""Twice the turns take twice the work. Work is counted, not timed."""

import pytest
from transformers import ByT5Tokenizer

from hf_fsdp2_trainer.data.chat import labels
from hf_fsdp2_trainer.data.chat.template import Template
from hf_fsdp2_trainer.data.chat.tokens import SpanTokenizer
from hf_fsdp2_trainer.data.read import text
from tests.data.support import WEATHER, assistant, call, learned, prepare, result, tokenizer_for, tokens_of, user
from tests.tiny import CHAT_TEMPLATE, byte_tokenizer

IDS = CHAT_TEMPLATE.replace("message.content", "message.content + message.get('name', '')")


def chat(rounds):
    return [turn for n in range(rounds) for turn in (user(f"Q{n}") | {"name": f"u{n}"}, assistant(f"A{n}"))]


def agent(rounds):
    steps = [turn for n in range(rounds) for turn in (assistant("", tool_calls=[call({"city": n})]), result(f"T{n}"))]
    return [user("Q"), *steps, assistant("A"), *chat(rounds)]


def counted(monkeypatch, owner, name):
    """The sizes of the first argument in each call."""
    sizes, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **more: sizes.append(len(args[1])) or method(*args, **more))
    return sizes


def test_a_template_that_writes_something_new_before_each_answer(monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = IDS
    rendered = counted(monkeypatch, Template, "render")
    (example,) = prepare([{"messages": chat(400)}], tokenizer, max_length=10**6).train
    assert learned(example) == [f"A{n}<|im_end|>" for n in range(400)]
    assert "Q399u399" in tokenizer.decode(example.input_ids) and sum(rendered) < 5 * 800


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "gemma4", "phi4", "mistral_large_4"]
)
def test_an_abridged_history_gives_the_labels_of_the_whole(name, tmp_path, monkeypatch):
    rows, results = [{"messages": agent(4), "tools": [WEATHER], "system": "S"}], []
    for turns in (0, 10**6):
        monkeypatch.setattr(labels, "_LONG_CHAT", turns)
        prepared = prepare(rows, tokenizer_for(name), max_length=10**6, cache_dir=tmp_path / str(turns))
        results.append(tokens_of(prepared.train))
    assert results[0] == results[1]


def test_a_tokenizer_written_in_python(monkeypatch):
    tokenizer = ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = CHAT_TEMPLATE.replace("<|im_end|>\n", "</s>").replace("<|im_start|>", "#")
    tokenised = counted(monkeypatch, SpanTokenizer, "_slow_ids")
    (example,) = prepare([{"messages": chat(200)}], tokenizer, max_length=10**6).train
    assert learned(example, tokenizer) == [f"A{n}</s>" for n in range(200)]
    assert sum(tokenised) < 5 * len(example.input_ids)


def test_a_chat_of_many_short_turns_is_taken():
    (example,) = prepare([{"messages": [user("Q"), assistant("A")] * 6000}], max_length=10**6).train
    assert (example.labels >= 0).sum() == 2 * 6000


def test_a_text_file_is_not_parted_where_max_length_holds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "DOCUMENT_CHARACTERS", 100)
    (tmp_path / "book.txt").write_text("A line.\n" * 200)
    assert prepare(tmp_path / "book.txt", max_length=2000).train.lengths.tolist() == [1601]
