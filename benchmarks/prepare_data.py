"""How preparing data scales, and how it compares with TRL. Prints a Markdown table. Linux only.

    python benchmarks/prepare_data.py [--smoke] [--trl-large]

Each case runs in a new process. Times leave out imports and loading the tokenizer. Memory is the peak of the
anonymous memory of the process and its workers, with shared pages counted once.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = [
    "the",
    "a",
    "river",
    "city",
    "is",
    "near",
    "old",
    "north",
    "of",
    "bridge",
    "market",
    "small",
    "and",
    "hill",
]


def write_chats(path, rows):
    draw = random.Random(0)

    def sentence():
        return " ".join(draw.choices(WORDS, k=draw.randint(4, 20)))

    with path.open("w") as file:
        for number in range(rows):
            turns = [("user", f"{sentence()} {number}?"), ("assistant", f"{sentence()}.")]
            file.write(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}) + "\n")
    return path


def ours(tokenizer, path, cache):
    from hf_fsdp2_trainer.data.cache.preparation import prepare_data
    from hf_fsdp2_trainer.recipe.data_config import DataConfig

    def work():
        examples = prepare_data(DataConfig(train=path, cache_dir=cache), tokenizer).train
        assert examples.fingerprint  # Training reads this and the lengths before its first step.
        return int(examples.lengths.sum()), int(examples.label_counts.sum())

    return work


def trl(tokenizer, path, cache):
    """With labels on the assistant's turns and all cores, as ours has."""
    import datasets
    from transformers import AutoModelForCausalLM, LlamaConfig
    from trl import SFTConfig, SFTTrainer

    from hf_fsdp2_trainer.data.cache.workers import cores

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    args = SFTConfig(cache, assistant_only_loss=True, dataset_num_proc=cores(), use_cpu=True, bf16=False)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

    def work():
        rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=cache)
        prepared = SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer).train_dataset
        chunks = [chunk.flatten().to_numpy() for chunk in prepared.data["labels"].chunks]
        return sum(map(len, chunks)), sum(int((chunk != -100).sum()) for chunk in chunks)

    return work


def run_case(tool, path, cache):
    from transformers import AutoTokenizer

    work = {"ours": ours, "trl": trl}[tool](AutoTokenizer.from_pretrained(MODEL), path, cache)
    start = time.perf_counter()
    counts = work()
    print(json.dumps([time.perf_counter() - start, *counts]))


def private_bytes(process):
    total = 0
    with suppress(psutil.Error):
        for one in (process, *process.children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{one.pid}/smaps_rollup").read_text().splitlines()
                total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:"))
    return total


def measure(label, tool, path, cache):
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, __file__, "--case", tool, str(path), str(cache)]
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        peak = 0
        while process.poll() is None:
            peak = max(peak, private_bytes(process))
            time.sleep(0.25)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    seconds, tokens, labels = json.loads(process.stdout.read().splitlines()[-1])
    print(f"| {label} | {seconds:.1f} s | {peak / 2**20:,.0f} MiB | {tokens:,} | {labels:,} |", flush=True)
    return seconds, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smoke", action="store_true", help="1,000 and 10,000 rows")
    parser.add_argument("--trl-large", action="store_true", help="run TRL on the large file too")
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        return run_case(*options.case)
    few, many = (1_000, 10_000) if options.smoke else (100_000, 1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small, large = write_chats(folder / "small.jsonl", few), write_chats(folder / "large.jsonl", many)
        print("| Case | Time | Peak private memory | Tokens | Labels |\n|---|---:|---:|---:|---:|")
        first = measure(f"Ours, {few:,} chats", "ours", small, folder / "ours")
        second = measure(f"Ours, {many:,} chats", "ours", large, folder / "ours")
        measure(f"Ours, {many:,} chats, second start", "ours", large, folder / "ours")
        theirs = measure(f"TRL, {few:,} chats", "trl", small, folder / "trl")
        if options.trl_large:
            measure(f"TRL, {many:,} chats", "trl", large, folder / "trl")
    print(
        f"\nOn {len(os.sched_getaffinity(0))} cores, ten times the rows take {second[0] / first[0]:.1f} "
        f"times as long and {second[1] / first[1]:.2f} times the memory. On {few:,} rows TRL takes "
        f"{theirs[0] / first[0]:.1f} times as long as we do."
    )


if __name__ == "__main__":
    main()
