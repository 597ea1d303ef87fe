"""One set of conversations, in each format and container that can hold it, through `inspect --json`."""

import json

import pytest

from hf_fsdp2_trainer.commands import inspect
from hf_fsdp2_trainer.recipe.loading import load_recipe
from tests.data.chat.test_formats import CONTAINERS
from tests.data.support import WEATHER, assistant, call, result, tokenizer_for, user
from tests.tiny import save_model

TOKENIZER = tokenizer_for("qwen3")
Q, A, R, CITY = 'Où est "Zürich"?', "007", "Think,\nthen say.", {"city": "北京"}
TOOLS = [{"type": "function", "function": WEATHER}]


def shared(*turns):
    return [{"from": who, "value": text} for who, text in turns]


def tokenised(messages):
    ids = TOKENIZER.apply_chat_template(messages)["input_ids"]
    start = len(TOKENIZER.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
    return {"input_ids": ids, "labels": [-100] * start + ids[start:-1] + [-100]}


SPELLINGS = {
    "one answer": [
        {"messages": [user(Q), assistant(A)]},
        {"conversations": shared(("human", Q), ("gpt", A))},
        {"instruction": Q, "output": A},
        {"prompt": Q, "completion": A},
        {"prompt": [user(Q)], "completion": A},
        {"prompt": Q, "completion": [assistant(A)]},
        {"prompt": Q, "completion": [user(Q), assistant(A)]},
        {"prompt": shared(("human", Q)), "completion": shared(("gpt", A))},
        {"prompt": [{"Role": "User", "Content": Q}], "completion": [{"Role": "Assistant", "Content": A}]},
        tokenised([user(Q), assistant(A)]),
    ],
    "reasoning": [
        {"messages": [user(Q), assistant(A, reasoning_content=R)]},
        {"messages": [user(Q), assistant(A, reasoning_content="", reasoning=R)]},
        {"conversations": shared(("human", Q), ("gpt", f"<think>\n{R}\n</think>\n\n{A}")), "reasoning": "on"},
        {"instruction": Q, "output": f"<think>\n{R}\n</think>\n\n{A}", "reasoning": R},
        {"prompt": Q, "completion": A, "reasoning": R},
    ],
    "a turn that is not learned": [
        {"messages": [user("Hi"), assistant("Ho", weight=0), user(Q), assistant(A)], "system": "S"},
        {"prompt": [user("Hi"), assistant("Ho"), user(Q)], "completion": A, "system": "S"},
    ],
    "tools": [
        {"messages": [user(Q), assistant(None, tool_calls=[call(CITY)]), result("T"), assistant(A)], "tools": TOOLS},
        {
            "conversations": shared(
                ("human", Q), ("function_call", json.dumps(call(CITY)["function"])), ("observation", "T"), ("gpt", A)
            ),
            "tools": json.dumps([WEATHER]),
        },
    ],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_inspect_prints_the_same(name, tmp_path, capsys):
    TOKENIZER.save_pretrained(save_model(tmp_path / "model", vocab_size=len(TOKENIZER)))
    sources = []
    for number, row in enumerate(SPELLINGS[name]):
        (folder := tmp_path / str(number)).mkdir()
        for file, write in CONTAINERS.items():
            write(folder / file, [row])
            sources.append(str(folder / file))

    def printed(train):
        recipe = {"model": {"name": "model"}, "data": {"train": train}, "training": {"output_dir": "out"}}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        inspect.run(load_recipe(tmp_path / "recipe.yaml", []), json=True)
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    (first,) = printed(sources[0])
    assert TOKENIZER.decode([label for label in first["labels"] if label >= 0]).endswith(f"{A}<|im_end|>")
    for number, (source, line) in enumerate(zip(sources, printed(sources), strict=True)):
        assert line == first | {"row": number}, source
