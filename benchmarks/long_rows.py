"""Time and memory for one very long row. Prints a Markdown table. Linux only.

    python benchmarks/long_rows.py [--smoke]

Each case runs in a forked process, after the imports. Memory is the rise of its resident peak.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import re
import tempfile
import time
from pathlib import Path

from prepare_data import MODEL, WORDS

from hf_fsdp2_trainer.commands import inspect
from hf_fsdp2_trainer.commands.prepare import read_inputs
from hf_fsdp2_trainer.recipe.loading import load_recipe


def words(count):
    """Each is one token."""
    return " ".join(random.choices(WORDS, k=count))


def chat(tokens):
    """With its header, a turn has about 100 tokens."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[turn % 2], "content": words(95)} for turn in range(tokens // 200 * 2)]}


def kibibytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(label, recipe):
    before, start = kibibytes("VmRSS"), time.perf_counter()
    *_, prepared = read_inputs(recipe, 0, None)
    prepared_at, peak = time.perf_counter(), kibibytes("VmHWM")
    with contextlib.redirect_stdout(io.StringIO()):
        inspect.run(recipe)
    cells = [
        label,
        f"{prepared.train.lengths.sum():,}",
        f"{prepared_at - start:.1f} s, {(peak - before) / 1024:,.0f} MiB",
        f"{time.perf_counter() - prepared_at:.1f} s, {(kibibytes('VmHWM') - before) / 1024:,.0f} MiB",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smoke", action="store_true", help="rows of a hundredth of the size")
    scale = 100 if parser.parse_args().smoke else 1
    random.seed(0)
    cases = [("A short chat", chat(200), 4096)]
    cases += [("An answer of 10 MB, cut", {"prompt": "Q", "completion": words(2_000_000 // scale)}, 4096)]
    for tokens in (250_000 // scale, 1_000_000 // scale):
        cases += [("One text", {"text": words(tokens)}, 2**20), (f"{tokens // 100:,} turns", chat(tokens), 2**20)]
    print("| Row | Tokens kept | Preparing | Then `inspect` |\n|---|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for label, row, max_length in cases:
            (path := Path(scratch, "row.jsonl")).write_text(json.dumps(row))
            data = {"train": str(path), "max_length": max_length, "cache_dir": scratch}
            sections = {"model": {"name": MODEL}, "data": data, "training": {"output_dir": scratch}}
            (path := Path(scratch, "recipe.yaml")).write_text(json.dumps(sections))
            process = multiprocessing.get_context("fork").Process(target=measure, args=(label, load_recipe(path)))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{label} failed.")


if __name__ == "__main__":
    main()
