"""Preference data in each of its forms gives the same pair, and a pair that can't be used says why."""

import csv
import json
import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.models.families import make_codec
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import tiny, tiny_vision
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

Q, GOOD, BAD = "Add\n1, 2", "It is 3.", "It is 12"
ASKED = f"<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n"
ANSWERS = {"chosen": GOOD, "rejected": BAD}
AS_MESSAGES = {"chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]}
WHOLE = {side: [user(Q), *answer] for side, answer in AS_MESSAGES.items()}
FORMS = {
    "text": {"prompt": Q, **ANSWERS},
    "messages": {"prompt": [user(Q)], **AS_MESSAGES},
    "a text prompt and messages": {"prompt": Q, **AS_MESSAGES},
    "messages and text answers": {"messages": [user(Q)], **ANSWERS},
    "whole chats": WHOLE,
    "UltraFeedback": {"prompt": Q, **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 8.0},
    "a prompt that the chats repeat": {"prompt": [user(Q)], **WHOLE},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": Q}],
        **{side: {"from": "gpt", "value": text} for side, text in ANSWERS.items()},
    },
    "Alpaca": {"instruction": "Add", "input": "1, 2", **ANSWERS},
    "Alpaca with two outputs": {"instruction": "Add", "input": "1, 2", "output": [GOOD, BAD]},
    "Orca": {"system": "", "question": Q, **ANSWERS},
    "input": {"Input": Q, "Chosen": GOOD, "Rejected": BAD},
    "Argilla": {"instruction": Q, "chosen_response": GOOD, "rejected_response": BAD},
    "HH-RLHF": {side: f"\n\nHuman: {Q}\n\nAssistant: {text}" for side, text in ANSWERS.items()},
    "OpenAI": {
        "input": {"messages": [user(Q)], "tools": []},
        "preferred_output": [assistant(GOOD)],
        "non_preferred_output": [assistant(BAD)],
    },
}


def pairs(data, tokenizer=TOKENIZER, codec=None, **more):
    rows, config = (data, DataConfig(**more)) if isinstance(data, list) else (None, DataConfig(data, **more))
    return prepare_data(config, tokenizer, codec=codec, train_rows=rows, pairs=True)


def assert_is_the_pair(example, before=""):
    assert [text_of(side) for side in example.sequences] == [f"{before}{ASKED}{text}<|im_end|>" for text in (GOOD, BAD)]
    assert [learned(side) for side in example.sequences] == [[f"{text}<|im_end|>"] for text in (GOOD, BAD)]


def spreadsheet(path, row):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file, delimiter=";").writerows([list(row), cells])
    return path


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_the_same_pair_and_sft_gives_a_remedy_that_works(name, tmp_path):
    files = [tiny.write_jsonl(tmp_path / "pairs.jsonl", [FORMS[name]])]
    if name not in ("OpenAI", "Alpaca with two outputs"):  # in a cell, those are text
        files.append(spreadsheet(tmp_path / "pairs.csv", FORMS[name]))
    for file in map(str, files):
        assert_is_the_pair(pairs(file).train[0])
        message = refusal(file)
        assert "objective.name=dpo" in message
        remedy = shlex.split(message.rpartition("alone, set ")[2].rstrip("."))
        columns = dict(setting.removeprefix("data.columns.").split("=") for setting in remedy)
        assert tokens_of(prepare(file, columns=columns).train) == tokens_of(
            prepare([{"messages": WHOLE["chosen"]}]).train
        )


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"ask": Q, "a": GOOD, "b": BAD}, {"prompt": "ask", "chosen": "a", "rejected": "b"}),
        ({"chat": [user(Q)], **ANSWERS}, {"messages": "chat"}),
        ({"a": WHOLE["chosen"], "b": WHOLE["rejected"]}, {"chosen": "a", "rejected": "b"}),
        ({"task": "Add", "with": "1, 2", **ANSWERS}, {"instruction": "task", "input": "with"}),
        ({"prompt": Q, "chosen": BAD, "rejected": GOOD}, {"chosen": "rejected", "rejected": "chosen"}),
    ],
)
def test_other_names(row, columns):
    assert_is_the_pair(pairs([row], columns=columns).train[0])


def test_only_the_last_answer_is_scored():
    earlier = [{"role": "system", "content": "S"}, user("Hi"), assistant("Hello")]
    rows = [
        {side: earlier + chat for side, chat in WHOLE.items()},
        {"prompt": [*earlier, user(Q)], **ANSWERS},
        {"system": "S", "instruction": Q, "history": [["Hi", "Hello"]], **ANSWERS, "id": 4},
    ]
    prepared = pairs(rows)
    for example in prepared.train:
        assert_is_the_pair(example, TOKENIZER.apply_chat_template(earlier, tokenize=False))
    assert prepared.notes == ["train_dataset: columns that are not used: id."]


def test_an_answer_may_call_tools():
    tokenizer = tokenizer_for("qwen3")
    looked_up = [assistant("", tool_calls=[call({"city": "Oslo"})]), result("Rain"), assistant("Wet")]
    (example,) = pairs([{"prompt": [user(Q)], "chosen": looked_up, "rejected": "Dry"}], tokenizer).train
    chosen, rejected = (learned(side, tokenizer) for side in example.sequences)
    assert len(chosen) == 2 and "Oslo" in chosen[0] and "Wet" in chosen[1] and "Rain" not in "".join(chosen)
    assert len(rejected) == 1 and "Dry" in rejected[0]


def test_with_no_chat_template_an_answer_continues_its_prompt():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = None
    (example,) = pairs([{"prompt": "The sky is", "chosen": " blue", "rejected": " loud"}], tokenizer).train
    assert [text_of(side) for side in example.sequences] == ["The sky is blue<|im_end|>", "The sky is loud<|im_end|>"]
    assert [learned(side) for side in example.sequences] == [[" blue<|im_end|>"], [" loud<|im_end|>"]]


def test_each_form_takes_images(tmp_path):
    config, processor = tiny_vision.config_and_processor()
    codec = make_codec(config, processor, DataConfig())
    tiny_vision.picture().save(path := tmp_path / "a.png")
    examples = pairs([row | {"images": [str(path)]} for row in FORMS.values()], processor, codec).train
    assert len({repr(tokens) for tokens in tokens_of(examples)}) == 1
    assert [len(example.media) for example in examples] == [1] * len(FORMS)
    assert examples.patches.tolist() == [24] * len(FORMS)
    drawn = [assistant([{"type": "image", "image": str(path)}, {"type": "text", "text": "There."}])]
    with pytest.raises(UserError, match="the rejected answer has an image"):
        pairs([FORMS["text"] | {"rejected": drawn}], processor, codec)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": Q, "chosen": GOOD, "rejected": GOOD}, "the chosen and the rejected answer are equal"),
        ({"prompt": Q, "chosen": GOOD, "rejected": " "}, '"rejected" is empty'),
        ({"prompt": Q, "chosen": None, "rejected": BAD}, '"chosen" is empty'),
        (WHOLE | {"rejected": [user(Q), assistant("")]}, "answer (turn 2) is empty"),
        (WHOLE | {"rejected": [user(Q)]}, "the rejected chat ends before the other one"),
        (WHOLE | {"rejected": [user("Why?"), assistant(BAD)]}, "no common prompt: they differ in turn 1"),
        (
            {side: [*chat, user("Sure?"), assistant("Yes")] for side, chat in WHOLE.items()},
            "they differ in turn 2, before the last answer",
        ),
        ({"prompt": "long " * 20, **ANSWERS}, "data.max_length=64 cuts the chosen answer away"),
        (
            {"prompt": Q, "chosen": "so " * 20 + "3", "rejected": "so " * 20 + "4"},
            "equal once data.max_length=64 has cut",
        ),
        (WHOLE | {"rejected": [user(Q), assistant(BAD, weight=0)]}, "the rejected answer has no token to score"),
        ({"messages": WHOLE["chosen"], **ANSWERS}, "the prompt ends with the assistant's turn"),
        ({"prompt": Q, "chosen": GOOD, "rejected": ["4", "5"]}, "lists 2 rejected answers"),
        ({"prompt": "", **ANSWERS}, '"prompt" is empty'),
        ({"context": Q, **ANSWERS}, "Name the prompt with data.columns.prompt"),
        ({"prompt": Q, "completion": GOOD}, 'has no "chosen", so it is not a pair'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_pair_is_named_and_can_be_skipped(tmp_path, row, said):
    file = str(tiny.write_jsonl(tmp_path / "pairs.jsonl", [FORMS["text"]] * 2 + [row] + [FORMS["text"]] * 20))
    with pytest.raises(UserError, match=rf"pairs\.jsonl, line 3: .*{re.escape(said)}"):
        pairs(file, max_length=64)
    assert len(pairs(file, max_length=64, on_bad_row="skip").train) == 22


@pytest.mark.parametrize("key", ["completion", "attention_mask"])
def test_a_column_for_one_answer_is_refused(key):
    with pytest.raises(UserError, match=rf"data\.columns\.{key} is for supervised"):
        pairs([FORMS["text"] | {"input_ids": [1, 2]}], columns={key: "chosen"})


def test_max_length_bounds_the_prompt_with_one_answer():
    prepared = pairs([{"prompt": Q, "chosen": "a" * 50, "rejected": "b" * 60}], max_length=64)
    assert [len(side.input_ids) for side in prepared.train[0].sequences] == [64, 64]
    assert "cuts 1 row (first: index 0) short, by 40 tokens" in prepared.notes[0]


@settings(max_examples=25)
@given(st.lists(st.text("ab é\n", min_size=1, max_size=6).filter(str.strip), min_size=3, max_size=3, unique=True))
def test_each_side_is_the_supervised_example(texts):
    prompt, *answers = texts
    examples = pairs([{"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}]).train
    alone = prepare([{"prompt": prompt, "completion": answer} for answer in answers]).train
    assert tokens_of(examples[0].sequences) == [(ids[:-1], labels[:-1]) for ids, labels in tokens_of(alone)]
    assert examples.chosen_labels.tolist() == alone.label_counts[:1].tolist()
    (shared,), (chosen, rejected) = examples.shared_lengths, (side.input_ids for side in examples[0].sequences)
    assert (chosen[:shared] == rejected[:shared]).all() and chosen[shared] != rejected[shared]
