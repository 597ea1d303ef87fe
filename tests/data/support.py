"""What the data tests share."""

import importlib.util
import re
from pathlib import Path

import pytest

from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.tiny import byte_tokenizer

TOKENIZER = byte_tokenizer()
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
WEATHER = {
    "name": "weather",
    "description": "Gets the weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where."}},
        "required": ["city"],
    },
}
_CONTROL = re.compile(
    r"<[|｜][^<>\s]*>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response|start_of_turn|end_of_turn|end_of_utterance|assistant|user)>"
)


def control_tokens(template):
    """What a tokenizer for this template would have as added tokens."""
    return sorted({*_CONTROL.findall(template), "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"})


def tokenizer_for(name):
    """A byte tokenizer with one of TRL's real chat templates."""
    template = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer(control_tokens(template))
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template = "<s>", "</s>", template
    return tokenizer


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def result(content):
    return {"role": "tool", "content": content}


def call(arguments, name="weather"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def prepare(data, tokenizer=TOKENIZER, *, codec=None, **settings):
    """`data` is a list of rows, or what `data.train` takes."""
    if isinstance(data, list) and data and isinstance(data[0], dict) and "path" not in data[0]:
        return prepare_data(DataConfig(**settings), tokenizer, codec=codec, train_rows=data)
    return prepare_data(DataConfig(train=data, **settings), tokenizer, codec=codec)


def refusal(*args, **settings):
    with pytest.raises(UserError) as caught:
        prepare(*args, **settings)
    return str(caught.value)


def tokens_of(examples):
    return [(example.input_ids.tolist(), example.labels.tolist()) for example in examples]


def learned(example, tokenizer=TOKENIZER):
    """The text of each run of labels."""
    runs = [[]]
    for label in example.labels.tolist():
        runs.append([]) if label == -100 else runs[-1].append(label)
    return [tokenizer.decode(run) for run in runs if run]


def text_of(example, tokenizer=TOKENIZER):
    return tokenizer.decode(example.input_ids)


def answers(examples):
    return [learned(example)[0].removesuffix("<|im_end|>") for example in examples]
