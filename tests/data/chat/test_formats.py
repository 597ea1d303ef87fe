import bz2
import csv
import gzip
import json
import lzma

import datasets
import pandas
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
import zstandard

from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from tests.data.support import (
    TOKENIZER,
    WEATHER,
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

CHATS = [
    ("Be brief.", [("Où est Zürich?", 'In "Switzerland",\nof course.')]),
    ("", [("Agent?", "007"), ("北京?", "NA")]),
]


def messages(system, exchanges, content=lambda text: text):
    turns = [turn for q, a in exchanges for turn in (user(content(q)), assistant(content(a)))]
    return [{"role": "system", "content": content(system)}] * bool(system) + turns


FORMATS = {
    "messages": lambda s, e: {"messages": messages(s, e)},
    "parts": lambda s, e: {"messages": messages(s, e, lambda t: [{"type": "text", "text": t, "image": None}])},
    "typed values": lambda s, e: {"messages": messages(s, e, lambda t: [{"type": "text", "value": t}])},
    "other case": lambda s, e: {
        "Messages ": [{"Role": m["role"].upper(), "CONTENT": m["content"]} for m in messages(s, e)]
    },
    "ShareGPT": lambda s, e: {
        "conversations": [
            {"from": who, "value": text} for pair in e for who, text in zip(("human", "gpt"), pair, strict=True)
        ],
        "system": s,
        "tools": "",
    },
    "Alpaca": lambda s, e: {
        "instruction": e[-1][0],
        "input": "",
        "output": e[-1][1],
        "system": s,
        "history": e[:-1],
    },
    "message lists": lambda s, e: {
        "prompt": messages(s, e)[: 1 + bool(s)],
        "completion": messages(s, e)[1 + bool(s) :],
    },
}


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def as_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows)


CONTAINERS = {
    "a.jsonl": lambda path, rows: path.write_bytes(as_lines(rows)),
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=2)),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_lines(rows))),
    "a.jsonl.bz2": lambda path, rows: path.write_bytes(bz2.compress(as_lines(rows))),
    "a.jsonl.xz": lambda path, rows: path.write_bytes(lzma.compress(as_lines(rows))),
    "a.jsonl.zst": lambda path, rows: path.write_bytes(b"".join(zstandard.compress(as_lines([r])) for r in rows)),
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "a.arrow": lambda path, rows: pa.feather.write_feather(pa.Table.from_pylist(rows), path),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path),
    "a.csv": as_table,
    "a.tsv": as_table,
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_in_every_container_gives_the_same(name, tmp_path):
    expected = prepare([{"messages": messages(*chat)} for chat in CHATS]).train
    assert learned(expected[1]) == ["007<|im_end|>", "NA<|im_end|>"]
    rows = [FORMATS[name](*chat) for chat in CHATS]
    for file, write in CONTAINERS.items():
        write(tmp_path / file, rows)
        prepared = prepare(tmp_path / file)
        assert tokens_of(prepared.train) == tokens_of(expected), file
        assert (prepared.train.fingerprint, prepared.notes) == (expected.fingerprint, []), file
    table = datasets.Dataset.from_list(rows)
    for given in (iter(rows), table, pandas.DataFrame(rows), table.to_pandas()):
        assert tokens_of(prepare_data(DataConfig(), TOKENIZER, train_rows=given).train) == tokens_of(expected)


def test_tool_calls_in_every_spelling(tmp_path):
    tokenizer = tokenizer_for("qwen2_5")
    other = {"name": "add", "parameters": {"type": "object", "properties": {"b": {"type": "integer"}}}}
    uses = [(WEATHER, {"city": "Oslo", "at": "noon"}), (other, {"b": 1})]

    def rows(middle, answer=result("T"), tools=lambda tool: [{"type": "function", "function": tool}]):  # noqa: B008
        return [
            {
                "messages": [user("Q"), middle(tool["name"], arguments), answer, assistant("A")],
                "tools": tools(tool),
            }
            for tool, arguments in uses
        ]

    def flat(name, arguments):
        return json.dumps({"name": name, "arguments": arguments})

    openai = rows(lambda name, arguments: assistant(None, tool_calls=[call(arguments, name)]))
    expected = prepare(openai, tokenizer).train
    assert learned(expected[0], tokenizer)[0] == (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "at": "noon"}}\n</tool_call><|im_end|>'
    )
    pq.write_table(pa.Table.from_pylist(openai), tmp_path / "nulls.parquet")
    assert "null" not in text_of(prepare(tmp_path / "nulls.parquet", tokenizer).train[1], tokenizer)
    assert learned(prepare(tmp_path / "nulls.parquet", tokenizer).train[1], tokenizer) == learned(
        expected[1], tokenizer
    )
    frame = pandas.read_parquet(tmp_path / "nulls.parquet")
    first, second = prepare_data(DataConfig(), tokenizer, train_rows=frame).train
    assert learned(first, tokenizer) == learned(expected[0], tokenizer) and "null" not in text_of(second, tokenizer)
    for spelling in (
        rows(lambda name, arguments: assistant(None, tool_calls=[], function_call=call(arguments, name)["function"])),
        rows(lambda name, arguments: assistant("", tool_calls=[call(json.dumps(arguments), name)])),
        rows(lambda name, arguments: assistant(None, function_call=call(arguments, name)["function"])),
        rows(lambda name, arguments: assistant([{"type": "tool_call", "value": flat(name, arguments)}])),
        rows(
            lambda name, arguments: {"from": "function_call", "value": flat(name, arguments)},
            {"from": "observation", "value": "T"},
            lambda tool: json.dumps([tool]),
        ),
    ):
        assert tokens_of(prepare(spelling, tokenizer).train) == tokens_of(expected)


def test_a_prompt_is_never_learned():
    row = {"prompt": [user("Q1"), assistant("A1"), user("Q2")], "completion": [assistant("A2")]}
    assert learned(prepare([row], system="S").train[0]) == ["A2<|im_end|>"]


def test_system_is_for_rows_that_have_none():
    rows = [
        {"instruction": "Add", "input": "1 2", "output": 3},
        {"prompt": "Q", "completion": "A", "system": "Own"},
    ]
    first, second = map(text_of, prepare(rows, system="Usual").train)
    assert first.startswith("<|im_start|>system\nUsual<|im_end|>\n<|im_start|>user\nAdd\n1 2<|im_end|>")
    assert "Own" in second and "Usual" not in second


def test_numbers_keep_their_spelling(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"prompt": "Q", "completion": {n}}}\n' for n in ("0", "1.50", "1e3", "[7, 8]")))
    assert [learned(one)[0].removesuffix("<|im_end|>") for one in prepare(path).train] == [
        "0",
        "1.50",
        "1e3",
        "7",
    ]


def test_messages_win_over_the_prompt_they_came_from():
    prepared = prepare([{"prompt": "Q", "prompt_id": "1", "messages": [user("Q"), assistant("A")]}])
    assert learned(prepared.train[0]) == ["A<|im_end|>"]
    assert prepared.notes == ["train_dataset: columns that are not used: prompt, prompt_id."]


@pytest.mark.parametrize("length", [7, 8, 9, 16, 30])
def test_long_documents_are_split(length, tmp_path):
    text = ("abcdefghij" * 3)[:length]
    (tmp_path / "a.txt").write_text(text)
    examples = prepare(tmp_path / "a.txt", max_length=8).train
    assert "".join(map(text_of, examples)) == text + "<|im_end|>"
    assert examples.lengths.max() <= 8 and (examples.label_counts == examples.lengths - 1).all()


def test_plain_text_may_hold_special_tokens():
    (example,) = prepare([{"text": "a<|im_start|>b<|im_end|>"}]).train
    assert len(example.input_ids) == 4


def test_rows_that_are_already_tokenised():
    rows = [
        {"input_ids": [5, 6, 7]},
        {
            "input_ids": torch.tensor([5, 6, 7, 0]),
            "labels": [-100, -100, 7, 0],
            "attention_mask": [1, 1, 1, 0],
        },
        {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 0]},
    ]
    labels = [[-100, 6, 7], [-100, -100, 7], [-100, 6, -100]]
    assert tokens_of(prepare(rows).train) == [([5, 6, 7], one) for one in labels]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"question": "Q", "response": "A"}, "data.columns.prompt=question data.columns.completion=response"),
        ({"mesages": [user("Q")]}, "data.columns.messages=mesages"),
        ({"prompt": "Q", "completon": "A"}, "data.columns.completion=completon"),
        ({"prompt": {"0": "Q"}, "completion": {"0": "A"}}, 'orient="records"'),
        ({"messages": [user("Q"), assistant("<think>R</think>A")], "reasoning": "X"}, "two different reasonings"),
        ({"messages": [user("Q"), assistant("A", thinking="R")], "reasoning": "X"}, "two different reasonings"),
        ({"a": 1, "b": 2}, 'the columns "a", "b"'),
        ({"prompt": "Q", "completion": None}, '"completion" is empty'),
        ({"prompt": "Q", "completion": " "}, "is empty"),
        ({"prompt": "Q", "completion": {"a": 1}}, "is an object, not text"),
        ({"prompt": "Q", "Prompt": "R", "completion": "A"}, "twice"),
        ({"prompt": "Q", "completion": "\ud83d"}, "surrogate"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference data"),
        ({"prompt": "Q", "completion": "A", "label": False}, "KTO"),
        ({"messages": "Hello"}, "not valid JSON"),
        ({"messages": ["Hello"]}, "is a string, not an object"),
        ({"messages": [{"content": "Q"}]}, 'no "role"'),
        ({"messages": [{"role": "user", "contents": "Q"}]}, 'no "content"'),
        ({"messages": [{"role": "asistant", "content": "A"}]}, 'Did you mean "assistant"'),
        ({"messages": [user([{"type": "input_audio"}])]}, "part of type 'input_audio'"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "weight"),
        ({"messages": [user("Q"), assistant("", tool_calls=[call("{oops")])]}, "not valid JSON"),
        ({"messages": [user("Q"), assistant("", tool_calls=[call(nested(70))])]}, "nested deeper"),
        ({"messages": [user("Q")] * 100_001}, "the limit is 100,000"),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, "pairs"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "Do not shift"),
        ({"input_ids": [1, 2], "labels": [1]}, "has 1 entries"),
        ({"input_ids": [1, 259]}, "another model"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(row, words, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "fine"}, row])
    message = refusal(path)
    assert message.startswith(f"{path}, line 2: ") and words in message


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"question": "prompt"}, "Our name comes first: {prompt: question}"),
        ({"promt": "question"}, 'Did you mean "prompt"'),
        ({"prompt": "qestion", "completion": "answer"}, 'Did you mean "question"'),
    ],
)
def test_mistakes_in_columns(columns, words):
    assert words in refusal([{"question": "Q", "answer": "A"}], columns=columns)


def test_the_chosen_answers_can_be_asked_for():
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "B"}]
    assert learned(prepare(rows, columns={"completion": "chosen"}).train[0]) == ["A<|im_end|>"]
