"""Tokens a second and peak memory on one GPU, beside the stock Trainer. Needs no download.

    python benchmarks/one_gpu.py
    python benchmarks/one_gpu.py --architecture configs/models/llama-70b --blocks 1

The model has random weights at a real width, and few blocks. The chats are made up, of 90 to 2,000 tokens. The trainers
take turns. A run that would end after `--minutes` is stopped, and the table has the runs until then.
"""

import argparse
import functools
import importlib.util
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import speed  # first: it sets up the threads and the path

# isort: split
import speed_trainers as contestants
import speed_work
import torch
import transformers
from transformers.utils import is_flash_attn_2_available

from tests import tiny
from tests.ranks import Ranks

FP8_LOSS_TOLERANCE = 3e-2


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--architecture", default=Path(__file__).parents[1] / "configs/models/llama-8b")
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--micro-batch-tokens", type=int, default=8192, help="for us")
    parser.add_argument("--steps", type=int, default=8, help="timed, after one that is not")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--cpu", action="store_true", help="try the script out on a CPU, with a small --architecture")
    options = parser.parse_args()
    if not (options.cpu or torch.cuda.is_available()):
        parser.error("there is no GPU here. speed.py measures on CPU ranks.")
    return options


def write_model(options, folder):
    """The tokenizer has one token for each byte. The head keeps its real size."""
    tokenizer = tiny.byte_tokenizer()
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.from_pretrained(options.architecture, num_hidden_layers=options.blocks, **ids)
    torch.manual_seed(0)
    with torch.device("cpu" if options.cpu else "cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def made_up_chats(count):
    """Their lengths are even on a log scale, and two thirds of each is answers."""
    draw = random.Random(0)
    lengths = [round(90 * (2000 / 90) ** draw.random()) - 42 for _ in range(count)]
    return [
        speed_work.chat(*("".join(draw.choices("abcdefgh", k=length * share // 6)) for share in (1, 2, 1, 2)))
        for length in lengths
    ]


def entrants(options):
    """Without flash-attn, a padding-free row would pay for a square mask."""
    ours = functools.partial(contestants.ours, tokens=options.micro_batch_tokens)
    flat = is_flash_attn_2_available()
    chosen = {"ours": ours}
    for size in (8, 16) if flat else (2, 8):
        stock = functools.partial(contestants.stock, micro_batch=size, padding_free=flat)
        chosen[f"Trainer, {size} {'flat' if flat else 'padded'}"] = stock
    chosen["ours, compiled"] = functools.partial(ours, compile=True)
    if importlib.util.find_spec("torchao") and (options.cpu or torch.cuda.get_device_capability() >= (8, 9)):
        chosen["ours, compiled, fp8"] = functools.partial(ours, compile=True, fp8=True)
    else:
        print("# fp8 is left out: it needs torchao, and a GPU with float8", file=sys.stderr)
    return chosen


def take_turns(options, case, deadline):
    chosen = entrants(options)
    runs = {name: [] for name in chosen}
    for name in list(chosen) * options.rounds:
        if name not in chosen or (left := deadline - time.monotonic()) <= 0:
            continue
        try:
            runs[name] += Ranks(0, functools.partial(chosen[name], case), gpu=case.gpu).results(timeout=left)
        except AssertionError as error:
            print(
                f"# {name} {'ran out of time' if time.monotonic() > deadline else f'failed: {error}'}", file=sys.stderr
            )
            del chosen[name]
    return runs


def report(runs, tokens):
    """Returns whether every trainer ran, and had our losses."""
    print("| Trainer | Runs | Tokens/s (range) | Peak GiB | Largest gap to our loss |\n|---|--:|--:|--:|--:|")
    good = all(runs.values())
    for name, own in runs.items():
        if not own or not runs["ours"]:
            print(f"| {name} | 0 | | | |")
            continue
        speeds = [tokens / run["seconds"] for run in own]
        gap = max(abs(b / a - 1) for run in own for a, b in zip(runs["ours"][0]["loss"], run["loss"], strict=True))
        good &= gap <= (FP8_LOSS_TOLERANCE if "fp8" in name else speed.BF16_TOLERANCES["loss"])
        print(
            f"| {name} | {len(own)} | {statistics.median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f}) "
            f"| {max(run['peak'] for run in own) / 2**30:.1f} | {gap:.1e} |"
        )
    return good


def main():
    options = parse()
    deadline = time.monotonic() + options.minutes * 60
    # With no launcher, the stock Trainer would take every GPU that it sees. With one, it would pay for DDP.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        Ranks(0, functools.partial(write_model, options, folder), gpu=not options.cpu).results()
        rows = made_up_chats(options.batch_size * (options.steps + 1))
        work = speed_work.Work("chats", folder, rows, options.batch_size)
        tokens = sum(len(row["input_ids"]) for row in speed_work.tokenised(work)[options.batch_size :])
        case = contestants.Case(work, lora=False, recompute=False, gpu=not options.cpu, bf16=True)
        if not report(take_turns(options, case, deadline), tokens):
            raise SystemExit("A trainer has no run, or its losses are not ours.")


if __name__ == "__main__":
    main()
