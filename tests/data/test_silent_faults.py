"""Data that could be misread with no sign of it: each is read right, or refused."""

import datetime

import datasets
import pytest
from transformers.utils import chat_template_utils

from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.data.chat.formats import read_row
from hf_fsdp2_trainer.data.read.columns import Row
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from tests.data.support import (
    TOKENIZER,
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
from tests.tiny import write_jsonl

SYSTEM = {"role": "system", "content": "S"}


def answers(examples):
    return [learned(example)[0].removesuffix("<|im_end|>") for example in examples]


def write_splits(folder, *names):
    for name in names:
        write_jsonl(folder / f"{name}.jsonl", [{"prompt": "Q", "completion": f"{name} {n}"} for n in (0, 1)])


def test_a_glob_takes_the_named_split(tmp_path):
    write_splits(tmp_path, "test-0", "train-0", "train-1")
    pattern = str(tmp_path / "*.jsonl")
    for source in ({"path": pattern}, {"path": "json", "data_files": pattern}):
        assert answers(prepare(source | {"split": "train[:50%]"}).train) == ["train-0 0", "train-0 1"]
        assert answers(prepare(source | {"split": "test"}).train) == ["test-0 0", "test-0 1"]
        assert "It has: test, train" in refusal(source | {"split": "dev"})
    write_splits(tmp_path, "part-0", "part-1")
    assert answers(prepare({"path": tmp_path / "part-*", "split": "train[:1]"}).train) == ["part-0 0"]
    assert 'named for the split "dev"' in refusal({"path": tmp_path / "part-*", "split": "dev"})


def test_splits_that_start_alike_are_not_merged(tmp_path):
    write_splits(tmp_path, "train_sft-0", "train_gen-0", "test_sft-0")
    for source in (tmp_path, {"path": tmp_path / "*.jsonl", "split": "train"}):
        assert "train_gen, train_sft" in refusal(source)
    assert answers(prepare({"path": tmp_path, "split": "train_sft[:1]"}).train) == ["train_sft-0 0"]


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


def test_a_class_label_is_learned_as_its_name(tmp_path):
    label = datasets.ClassLabel(names=["neg", "pos"])
    features = datasets.Features(q=datasets.Value("string"), label=label, all=datasets.List(label))
    rows = datasets.Dataset.from_dict({"q": ["x", "y"], "label": [1, 0], "all": [[1], [0, 1]]}, features)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for column in ("label", "all"):
        columns = {"prompt": "q", "completion": column}
        for source in (tmp_path / "a.parquet", tmp_path / "saved"):
            assert answers(prepare(source, columns=columns).train) == ["pos", "neg"]
        given = prepare_data(DataConfig(columns=columns), TOKENIZER, train_rows=rows)
        assert answers(given.train) == ["pos", "neg"]


def test_a_stray_quote_in_a_tsv_swallows_no_rows(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('prompt\tcompletion\nq0\ta0\nq1\t"a1\nq2\ta2 5"\nq3\ta3\n')
    assert "line 3: a quote opens here and closes on line 4" in refusal(path, on_bad_row="skip")
    path.write_text('prompt\tcompletion\nq1\t"def f():\n\treturn 1"\nq2\ta 5" nail\n')
    assert answers(prepare(path).train) == ["def f():\n\treturn 1", 'a 5" nail']


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["Привет мир", "مرحبا", "यह एक छोटा वाक्य है", "a\nb\nc\n"])
def test_unicode_with_no_byte_order_mark(text, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert text_of(prepare(tmp_path / "a.txt").train[0]) == text + "<|im_end|>"


@pytest.mark.parametrize("switch", ["off", "High", False])
def test_a_reasoning_switch_is_not_a_thought(switch):
    tokenizer = tokenizer_for("qwen3")
    prepared = prepare([{"prompt": "Q", "completion": "A", "reasoning": switch}], tokenizer)
    assert learned(prepared.train[0], tokenizer) == ["<think>\n\n</think>\n\nA<|im_end|>"]
    assert prepared.notes == ["train_dataset: columns that are not used: reasoning."]


@pytest.mark.parametrize("name", ["gptoss", "lfm2_2_5"])
def test_reasoning_reaches_a_template_that_calls_it_thinking(name):
    tokenizer = tokenizer_for(name)
    prepared = prepare([{"messages": [user("Q"), assistant("A1", reasoning_content="R1")]}], tokenizer)
    theirs = tokenizer.apply_chat_template([user("Q"), assistant("A1", thinking="R1")], tokenize=False)
    (written,) = learned(prepared.train[0], tokenizer)
    assert "R1" in written and theirs.rstrip().endswith(written) and not prepared.notes


@pytest.mark.parametrize(
    "text", ['[{"role": "user", "content": "Hi"}]', '[{"from": "Oslo", "value": 3}]', '[{"role": "cook"}]']
)
def test_an_answer_may_be_json(text):
    assert answers(prepare([{"prompt": "Write JSON", "completion": text}]).train) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("text", "suffix"),
    [("Prompt\tCompletion\nQ\tA\n", ".csv"), ('{"id": 1, "prompt": "Q", "completion": "A"}', ".jsonl")],
)
def test_rows_in_a_txt_file_are_not_a_document(text, suffix, encoding, tmp_path):
    (path := tmp_path / "a.txt").write_text(text, encoding)
    assert f"ends in {suffix}" in refusal(path)
    assert text_of(prepare({"path": "text", "data_files": str(path)}).train[0]).startswith(text)
    assert answers(prepare(path.rename(path.with_suffix(suffix))).train) == ["A"]


def test_an_empty_key_does_not_hide_its_synonym():
    chat = [{"role": "user", "content": "", "value": "Q"}, assistant("A")]
    assert tokens_of(prepare([{"messages": chat}]).train) == tokens_of(
        prepare([{"prompt": "Q", "completion": "A"}]).train
    )


def test_named_results_answer_the_call_of_that_name():
    calls = assistant("", tool_calls=[call({}, "a"), call({}, "b")])
    row = {"messages": [user("Q"), calls, result("B") | {"name": "b"}, result("A") | {"name": "a"}]}
    _, asked, *results = read_row(Row(row, {}), system=None, sees=False).turns
    assert {turn.name: turn.call_id for turn in results} == {one.name: one.id for one in asked.calls}


def test_names_that_the_template_ignores_are_counted():
    (note,) = prepare([{"messages": [user("Q") | {"name": "Ann"}, assistant("A")]}]).notes
    assert "leaves out the names of speakers in 1 row" in note
