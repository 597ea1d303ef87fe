"""Time to the first step and peak memory, as a streamed corpus grows tenfold. Prints a Markdown table. Linux only.

    python benchmarks/streaming.py [--smoke]

A two-layer model with SmolLM2's tokenizer trains for 10 steps on one file of chats. Each case runs in a forked
process, after the imports. Time counts from building the trainer, and memory is the rise of the resident peak.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pyarrow.json
import pyarrow.parquet
import torch
from long_rows import kibibytes, words
from prepare_data import MODEL
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer


class FirstStep(TrainerCallback):
    ended = None

    def on_step_end(self, args, state, control, **_):
        self.ended = self.ended or time.perf_counter()


def write_inputs(folder, sizes):
    random.seed(0)
    tiny = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    config = AutoConfig.from_pretrained(MODEL, num_attention_heads=2, num_key_value_heads=2, **tiny)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "model")
    lines = [json.dumps({"prompt": words(80), "completion": words(10)}) + "\n" for _ in range(min(sizes[0], 20_000))]
    for size in sizes:
        with (folder / f"{size}.jsonl").open("w") as file:
            file.writelines(itertools.islice(itertools.cycle(lines), size))
        batches = pyarrow.json.open_json(folder / f"{size}.jsonl")
        with pyarrow.parquet.ParquetWriter(folder / f"{size}.parquet", batches.schema) as writer:
            for batch in batches:
                writer.write(batch)


def measure(path):
    with tempfile.TemporaryDirectory() as scratch:
        before, start, first = kibibytes("VmRSS"), time.perf_counter(), FirstStep()
        FSDP2Trainer(
            model=str(path.with_name("model")),
            args=TrainingArguments(scratch, max_steps=10, save_strategy="no", use_cpu=True, disable_tqdm=True),
            data=DataConfig(train=str(path), streaming=True, batch_size=8, cache_dir=scratch),
            callbacks=[first],
        ).train()
    cells = [
        f"`{path.suffix}`",
        f"{int(path.stem):,}",
        f"{path.stat().st_size / 2**20:,.0f} MiB",
        f"{first.ended - start:.1f} s",
        f"{(kibibytes('VmHWM') - before) / 1024:,.0f} MiB",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def in_a_process(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{work.__name__}{arguments} failed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smoke", action="store_true", help="one case, on a few rows")
    smoke = parser.parse_args().smoke
    sizes = [200] if smoke else [100_000, 1_000_000]
    cases = [f"{size}.{kind}" for kind in ("jsonl", "parquet") for size in sizes]
    print("| File | Rows | Size | First step | Peak memory |\n|---|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        in_a_process(write_inputs, Path(scratch), sizes)
        for name in cases[:1] if smoke else cases:
            in_a_process(measure, Path(scratch, name))


if __name__ == "__main__":
    main()
