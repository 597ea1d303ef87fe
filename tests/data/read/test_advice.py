"""Following the advice on columns keeps all of a row."""

import re
import shlex

import pytest

from hf_fsdp2_trainer.recipe import yaml_file
from tests.data.support import assistant, learned, prepare, refusal, text_of, user

HISTORY = {"history": [["<1>", "<2>"]]}
PREFERENCE = {"chosen": "<A>", "rejected": "no"}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"query": "<Q>", "response": "<A>", "system": "<S>", **HISTORY}, {}),
        ({"prompt": "<Q>", "response": "<A>", **HISTORY}, {}),
        ({"instruction": "<Q>", "response": "<A>", **HISTORY}, {}),
        ({"instruction": "<Q>", "outptu": "<A>", **HISTORY}, {}),
        ({"prompt": "<Q>", "completon": "<A>", **HISTORY}, {}),
        ({"question": "<Q>", "input": "<I>", "answer": "<A>"}, {}),
        ({"question": "<Q>", "context": "<I>", "answer": "<A>", **HISTORY}, {}),
        ({"instruction": "<I>", "question": "<Q>", "answer": "<A>"}, {}),
        ({"frage": "<Q>", "answer": "<A>", "rolle": "<S>", **HISTORY}, {"prompt": "frage", "system": "rolle"}),
        ({"frage": "<Q>", "answer": "<A>"}, {"instruction": "frage"}),
        ({"prompt": "<Q>", **PREFERENCE}, {}),
        ({"question": "<Q>", **PREFERENCE, **HISTORY}, {}),
        ({"instruction": "<Q>", "input": "<I>", **PREFERENCE}, {}),
        ({"conversations": [user("<1>"), assistant("<2>"), user("<Q>")], **PREFERENCE, "chosen": assistant("<A>")}, {}),
        ({**PREFERENCE, "chosen": [user("<Q>"), assistant("<A>")]}, {}),
        ({**PREFERENCE, "chosen": "<Q> <A>"}, {}),
    ],
)
def test_the_advice_drops_nothing(row, columns):
    advice = re.search(r"[Ss]et (data.columns.*)\.(\n|$)", refusal([row], columns=columns))[1]
    values = {"data": {"columns": columns}}
    yaml_file.override(values, shlex.split(advice))
    (example,) = prepare([row], **values["data"]).train
    assert sorted(re.findall("<.>", text_of(example))) == sorted(re.findall("<.>", str(row)))
    assert "<A>" in learned(example)[-1]


def test_a_history_that_is_not_used_says_how_to_keep_it():
    assert "instruction and output" in prepare([{"prompt": "Q", "completion": "A", **HISTORY}]).notes[-1]
