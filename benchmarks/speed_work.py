"""What `speed.py` trains on. The first step of a workload is not timed."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import image_work
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("gsm8k", "chats", "long-prompts", "images")
WORDS = "the a of river light stone early market seven quiet under green window paper runs holds".split()  # noqa: SIM905


@dataclass(frozen=True)
class Work:
    name: str
    model: str
    rows: list
    batch_size: int


def random_model(architecture, folder):
    """A model of a real size with random weights, and the small model's tokenizer."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(architecture)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)
    return str(folder)


def _chat(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]}


def make(name, model, folder, batch_size, steps, gsm8k):
    count, draw = batch_size * (steps + 1), random.Random(0)

    def words(length):  # one token each
        return " ".join(draw.choices(WORDS, k=length))

    if name == "images":
        model, file = image_work.write(Path(folder, name), rows=count)
        return Work(name, str(model), [json.loads(line) for line in file.open()], batch_size)
    if name == "gsm8k":
        problems = [json.loads(line) for line in Path(gsm8k).read_text().splitlines()[:count]]
        rows = [_chat(problem["question"], problem["answer"]) for problem in problems]
    elif name == "chats":  # 90 to 1,000 tokens, evenly on a log scale, in two exchanges
        lengths = [round(90 * (1000 / 90) ** draw.random()) - 41 for _ in range(count)]
        rows = [_chat(*(words(length * share // 6) for share in (1, 2, 1, 2))) for length in lengths]
    else:
        rows = [_chat(words(draw.randint(300, 700)), words(draw.randint(2, 12))) for _ in range(count)]
    return Work(name, model, rows[-batch_size:] + rows[:-batch_size], batch_size)


def with_short_warm_up(work):
    """The same timed steps after one of very short rows: quicker, but they then pay for the heap's growth."""
    if work.name == "images":
        return work
    return replace(work, rows=[_chat("hi", "hello")] * work.batch_size + work.rows[work.batch_size :])


def tokenised(work):
    """For the peers: ids, and labels on each answer and its end token, made with none of our code."""
    tokenizer = AutoTokenizer.from_pretrained(work.model)

    def ids(messages, **options):
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    rows = []
    for row in work.rows:
        messages = row["messages"]
        whole = ids(messages)
        labels = [-100] * len(whole)
        for turn in range(1, len(messages), 2):
            start, end = (
                len(ids(messages[:turn], add_generation_prompt=True)),
                len(ids(messages[: turn + 1])) - 1,
            )
            labels[start:end] = whole[start:end]
        rows.append({"input_ids": whole, "labels": labels})
    return rows
