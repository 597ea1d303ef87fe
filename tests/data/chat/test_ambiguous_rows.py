"""Rows that could be misread with no sign of it: each is read right, or refused."""

import json

import datasets
import pytest

from hf_fsdp2_trainer.data.chat.formats import read_row
from hf_fsdp2_trainer.data.read.columns import Row
from tests.data.support import (
    answers,
    assistant,
    call,
    learned,
    prepare,
    refusal,
    result,
    text_of,
    tokenizer_for,
    tokens_of,
    user,
)

SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": ["Q1?", "Q2?"], "completion": ["A1", "A2"]}, "a list of 2 texts"),
        ({"prompt": "R", "completion": [user("Q"), assistant("A")]}, "is a whole chat"),
        *(({"prompt": "Q", "completion": "A", "label": no}, "KTO") for no in (0, "0", "False", "FALSE")),
        ({"messages": [user("Q"), assistant("A")], "kto_tag": "false"}, "KTO"),
        ({"messages": [user("Q"), assistant("A")], "label": False}, "KTO"),
        ({"messages": [user("Q"), assistant("A", mask=True)]}, 'has "mask"'),
        ({"messages": [user("Q"), assistant("A", train_detail=[{"train": False}])]}, 'has "train_detail"'),
        ({"messages": [user("Q") | {"videos": ["a.mp4"]}, assistant("A")]}, "reads only text"),
    ],
)
def test_refusals(row, words):
    assert words in refusal([row])


def test_unknown_keys_of_a_message_are_named():
    prepared = prepare([{"messages": [user("Q") | {"audio": "a.wav"}, assistant("A", refusal=None)]}])
    assert prepared.notes == ["train_dataset: columns that are not used: audio (in a message)."]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, user("Q")], "completion": [assistant("A")]},
        {"prompt": "Q", "completion": [assistant("A")]},
        {"messages": [user("Q"), assistant("A")]},
    ],
)
def test_messages_as_python_prints_them_are_refused(row, tmp_path):
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    assert "`to_parquet`, or `to_json(orient=" in refusal(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("prompt", "chosen", "before"),
    [
        ("Q", [SYSTEM, user("Q")], [SYSTEM]),
        ([SYSTEM, user("Q")], [user("Q")], [SYSTEM]),
        ("Q\n", [user("P"), assistant("B"), user("Q")], [user("P"), assistant("B")]),
    ],
)
def test_a_prompt_that_the_completion_repeats_is_shown_once(prompt, chosen, before):
    row = {"prompt": prompt, "chosen": [*chosen, assistant("A")], "rejected": "B"}
    expected = prepare([{"prompt": [*before, user("Q")], "completion": "A"}]).train
    assert tokens_of(prepare([row], columns={"completion": "chosen"}).train) == tokens_of(expected)


@pytest.mark.parametrize("switch", ["off", "High", False])
def test_a_reasoning_switch_is_not_a_thought(switch):
    tokenizer = tokenizer_for("qwen3")
    prepared = prepare([{"prompt": "Q", "completion": "A", "reasoning": switch}], tokenizer)
    assert learned(prepared.train[0], tokenizer) == ["<think>\n\n</think>\n\nA<|im_end|>"]
    assert prepared.notes == ["train_dataset: columns that are not used: reasoning."]


@pytest.mark.parametrize(
    "text", ['[{"role": "user", "content": "Hi"}]', '[{"from": "Oslo", "value": 3}]', '[{"role": "cook"}]']
)
def test_an_answer_may_be_json(text):
    assert answers(prepare([{"prompt": "Write JSON", "completion": text}]).train) == [text]


def test_an_infinite_answer_is_learned_as_the_file_spells_it(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Q", "completion": -Infinity, "system": NaN}')
    assert tokens_of(prepare(tmp_path / "a.jsonl").train) == tokens_of(
        prepare([{"prompt": "Q", "completion": "-Infinity"}]).train
    )


def test_an_empty_key_does_not_hide_its_synonym():
    chat = [{"role": "user", "content": "", "value": "Q"}, assistant("A")]
    assert tokens_of(prepare([{"messages": chat}]).train) == tokens_of(
        prepare([{"prompt": "Q", "completion": "A"}]).train
    )


def test_an_empty_key_of_a_part_or_a_call_does_not_hide_its_synonym():
    part = {"type": "text", "text": "", "value": "Q"}
    called = {"name": "weather", "arguments": "", "parameters": {"city": "Oslo"}}
    row = {"messages": [user([part]), assistant("", tool_calls=[called])]}
    asked, answered = read_row(Row(row, {}), system=None, sees=False).turns
    assert (asked.text, answered.calls[0].arguments) == ("Q", {"city": "Oslo"})


def test_named_results_answer_the_call_of_that_name():
    calls = assistant("", tool_calls=[call({}, "a"), call({}, "b")])
    row = {"messages": [user("Q"), calls, result("B") | {"name": "b"}, result("A") | {"name": "a"}]}
    _, asked, *results = read_row(Row(row, {}), system=None, sees=False).turns
    assert {turn.name: turn.call_id for turn in results} == {one.name: one.id for one in asked.calls}


@pytest.mark.parametrize(
    "prompt",
    [
        [{"role": "customer", "content": "Q"}],
        [{"from": "Customer", "value": "Q"}, {"from": "clerk", "value": "R"}],
        [{"name": "Ann", "role": "user", "content": "Q"}],
    ],
)
def test_a_cell_of_messages_is_read_as_the_list_is_whatever_its_roles(prompt):
    assert tokens_of(prepare([{"prompt": json.dumps(prompt), "completion": "A"}]).train) == tokens_of(
        prepare([{"prompt": prompt, "completion": "A"}]).train
    )
    assert "not as JSON" in refusal([{"prompt": str(prompt), "completion": "A"}])


@pytest.mark.parametrize("text", ['[{"from": "Oslo", "value": 3}]', '[{"role": "cook"}]', '[{"role": cook}]'])
def test_a_prompt_may_be_json(text):
    assert f"user\n{text}<|im_end|>" in text_of(prepare([{"prompt": text, "completion": "A"}]).train[0])


@pytest.mark.parametrize("role", ["user", "customer"])
def test_a_damaged_cell_of_messages_is_not_learned_as_text(role):
    assert "not valid JSON" in refusal([{"prompt": f'[{{"role":\xa0"{role}", "content": "Q"}}]', "completion": "A"}])
