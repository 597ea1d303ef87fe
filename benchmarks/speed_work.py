"""What `speed.py` trains on. The first step of a workload is not timed."""

import json
from dataclasses import dataclass
from pathlib import Path

import image_work
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_CHAT = 1024
WORDS = "the a of river light stone early market seven quiet under green window paper runs holds".split()  # noqa: SIM905


@dataclass(frozen=True)
class Work:
    name: str
    model: str
    rows: list
    batch_size: int


def random_model(architecture, tokenizer, folder):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(architecture)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return str(folder)


def chat(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]}


def make(name, model, folder, batch_size, steps, file):
    count = batch_size * (steps + 1)
    if name == "images":
        model, file = image_work.write(Path(folder, name), rows=count)
        return Work(name, str(model), [json.loads(line) for line in file.open()], batch_size)
    if name == "gsm8k":
        problems = map(json.loads, Path(file).read_text().splitlines())
        rows = [chat(problem["question"], problem["answer"]) for problem in problems]
    else:
        tokenizer = AutoTokenizer.from_pretrained(model)
        rows = [
            {"messages": row["messages"]}
            for row in json.loads(Path(file).read_text())
            if len(tokenizer.apply_chat_template(row["messages"])["input_ids"]) <= LONGEST_CHAT
        ]
    if len(rows) < count:
        raise ValueError(f"{file} has {len(rows)} usable rows, and these steps take {count}.")
    return Work(name, model, rows[:count], batch_size)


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
