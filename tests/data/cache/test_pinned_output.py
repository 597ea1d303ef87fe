"""The cache is keyed by a version number, so what preparation gives must not change under one version."""

import copy
import io

import pytest
import xxhash

from hf_fsdp2_trainer.data.cache import builder
from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.models.families import make_codec
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from tests.data.support import WEATHER, assistant, call, result, tokenizer_for, user
from tests.tiny import byte_tokenizer
from tests.tiny_vision import FAMILIES, config_and_processor, picture, row, write_video

VERSION = 6
OUTPUTS = {
    "text": "acf0b211f4a0d0eb",
    "qwen3": "ba2f3234b27ea593",
    "qwen2_vl": "a749d25409711f95",
    "qwen2_5_vl": "a749d25409711f95",
    "qwen3_vl": "11a8df61a319faa8",
    "smolvlm": "3492e61c17a9ff96",
}
"""If one of these must change, raise `builder.CACHE_VERSION` with it: users' caches hold the old output."""
FINGERPRINTS = {
    "text": "3ae48515c91270c8c0c311df2f33f0f5",
    "qwen3": "9d8c55e0d435a4b826047db9fcc431bf",
    "qwen2_vl": "ecdcf9de93cc4bc3ac342e13d867ef26",
    "qwen2_5_vl": "ecdcf9de93cc4bc3ac342e13d867ef26",
    "qwen3_vl": "47e660d3b2caf104ce02e64f17f4f28f",
    "smolvlm": "1b9e5dae86c5e642a3ec700eba0f6611",
}
"""Checkpoints store these, so they never change."""

TEXT_ROWS = [
    {
        "messages": [
            {"role": "system", "content": "S"},
            user("Où?"),
            assistant("北京"),
            user("<|im_end|>"),
            assistant("B"),
        ]
    },
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A", "weight": 1}], "id": 7},
    {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Hi", "Hello"]]},
    {"prompt": "Q", "completion": ["14", "fourteen"], "reasoning": "Count."},
    {"messages": [user("Q"), assistant("", tool_calls=[call({"city": "Oslo"})]), result("Rain"), assistant("Wet")]},
    {"messages": [user("Q"), assistant("A")], "tools": [WEATHER]},
    {"prompt": "Q", "completion": "long " * 200},
    {"text": "plain " * 300},
    {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
]


def bitmap(*size):
    """In a format with no compression, whose bytes no library's version changes."""
    picture(*size).save(file := io.BytesIO(), "PPM")
    return file.getvalue()


def prepared_for(name, folder):
    config = DataConfig(max_length=700, cache_dir=folder)
    if name not in FAMILIES:
        tokenizer = byte_tokenizer() if name == "text" else tokenizer_for(name)
        rows = TEXT_ROWS[:4] + TEXT_ROWS[6:] if name == "text" else TEXT_ROWS
        return prepare_data(config, tokenizer, train_rows=rows, eval_rows=rows)
    model, processor = copy.deepcopy(config_and_processor(name))
    rows = [
        row("Q"),
        row(("image", bitmap(84, 56)), "Q"),
        row("A", ("image", bitmap(60, 130)), ("image", bitmap(9, 9))),
    ]
    held = list(rows)
    if name != "smolvlm":
        rows.append(row(("video", [bitmap(64, 64)] * 3), "Q"))
        held.append(row(("video", str(write_video(folder / "clip.mp4"))), "Q"))
    return prepare_data(config, processor, codec=make_codec(model, processor, config), train_rows=rows, eval_rows=held)


def digest_of(prepared):
    content = [prepared.notes, prepared.stop_ids]
    for examples in (prepared.train, prepared.eval):
        content += [examples.patches.tolist(), examples.label_counts.tolist()]
        for index, example in enumerate(examples):
            content += [example.input_ids.tolist(), example.labels.tolist(), example.where, len(example.media)]
            if prompt := examples.prompt(index):
                content += [prompt.input_ids.tolist(), prompt.question, prompt.references, prompt.openers]
                content += [prompt.reasoning_tokens, len(prompt.media)]
    return xxhash.xxh3_64_hexdigest(repr(content).encode())


@pytest.mark.parametrize("name", ["text", "qwen3", *FAMILIES])
def test_the_output_belongs_to_the_version(name, tmp_path):
    prepared = prepared_for(name, tmp_path)
    assert (builder.CACHE_VERSION, digest_of(prepared)) == (VERSION, OUTPUTS[name])
    assert prepared.train.fingerprint == FINGERPRINTS[name]
