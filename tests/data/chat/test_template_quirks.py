"""What a chat template could change or drop with no sign of it."""

import datetime

import pytest
from transformers.utils import chat_template_utils

from tests.data.support import (
    assistant,
    learned,
    prepare,
    text_of,
    tokenizer_for,
    user,
)


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26")])
def test_the_date_in_a_template_never_changes(name, date, tmp_path, monkeypatch):
    tokenizer, rows = tokenizer_for(name), [{"prompt": "Q", "completion": "A"}]
    first = prepare(rows, tokenizer, cache_dir=tmp_path / "a").train
    assert date in text_of(first[0], tokenizer)

    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 1)

    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert prepare(rows, tokenizer, cache_dir=tmp_path / "b").train.fingerprint == first.fingerprint


@pytest.mark.parametrize("name", ["gptoss", "lfm2_2_5"])
def test_reasoning_reaches_a_template_that_calls_it_thinking(name):
    tokenizer = tokenizer_for(name)
    prepared = prepare([{"messages": [user("Q"), assistant("A1", reasoning_content="R1")]}], tokenizer)
    theirs = tokenizer.apply_chat_template([user("Q"), assistant("A1", thinking="R1")], tokenize=False)
    (written,) = learned(prepared.train[0], tokenizer)
    assert "R1" in written and theirs.rstrip().endswith(written) and not prepared.notes


def test_names_that_the_template_ignores_are_counted():
    (note,) = prepare([{"messages": [user("Q") | {"name": "Ann"}, assistant("A")]}]).notes
    assert "leaves out the names of speakers in 1 row" in note
