"""Tokens a second and peak memory, beside the stock Trainer (native FSDP2) and TRL's SFTTrainer.

    python benchmarks/speed.py --gsm8k gsm8k-train.jsonl --chats chats.json --bf16     # on two CPU ranks
    python benchmarks/speed.py --gsm8k ... --nproc 8 --architecture configs/models/llama-8b --batch-size 128

Each trainer first tries larger and larger micro-batches, the peers both padded and padding-free, until one is
clearly slower. Then all take turns with their fastest, and only those runs are reported. Every run has the same
allocator settings and the same examples in the same steps. It counts only if its losses and gradient norms are ours.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # ranks are forked, so this process must not start CUDA
sys.path.insert(0, str(Path(__file__).parents[1]))

import speed_trainers as contestants
import speed_work
import torch
import transformers
from transformers.utils import is_flash_attn_2_available

from tests.ranks import Ranks

PEERS = {"Trainer": contestants.stock, "SFTTrainer": contestants.sft}
MODES = ["padded", "flat"]
CLEARLY_SLOWER = 1.05
FP32_TOLERANCES = {"loss": 1e-4, "grad_norm": 1e-3}
BF16_TOLERANCES = {"loss": 1e-2, "grad_norm": 3e-2}  # native FSDP2 also rounds the rotary tables


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gsm8k", help="GSM8K as JSON Lines, with the columns question and answer")
    parser.add_argument("--chats", help="a JSON list of rows with `messages`; those of over 1,024 tokens are left out")
    parser.add_argument("--images", action="store_true", help="made-up pictures of six sizes, on a random Qwen2-VL")
    parser.add_argument("--tuning", nargs="+", default=["full"], choices=["full", "lora"])
    parser.add_argument("--recompute", nargs="+", default=["off"], choices=["off", "on"])
    parser.add_argument(
        "--bf16", action="store_true", help="mixed precision on CPU too; needs bf16 instructions to be fast"
    )
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--compile", action="store_true", help="also time us with sharding.compile")
    parser.add_argument("--model", default=speed_work.SMALL_MODEL)
    parser.add_argument("--architecture", help="a config.json's folder: random weights, with the model's tokenizer")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--batch-size", nargs="+", type=int, default=[16])
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[1, 2, 4, 8], help="for the peers")
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES, help="for the peers: flat is padding-free")
    parser.add_argument("--micro-batch-tokens", nargs="+", type=int, default=[1024, 2048, 4096], help="for us")
    parser.add_argument("--steps", type=int, help="timed, after one that is not (3 on CPU, 20 on GPUs)")
    parser.add_argument("--trial-steps", type=int, help="timed in the search for a micro-batch; by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runs", type=Path, help="a JSON Lines file that keeps each run, and spares those it has")
    options = parser.parse_args()
    options.work = [name for name in ("gsm8k", "chats", "images") if getattr(options, name)]
    if not options.work:
        parser.error("name some work: --gsm8k FILE, --chats FILE or --images")
    options.gpu = torch.cuda.is_available()
    options.bf16 |= options.gpu
    options.steps = options.steps or (20 if options.gpu else 3)  # loader workers get four steps ahead
    if options.gpu and not is_flash_attn_2_available():
        print("# flash-attn is not installed, so the peers are not at their best", file=sys.stderr)
    if options.runs and options.runs.exists():
        print(f"# Runs in {options.runs} are not repeated. Delete it after a change of code.", file=sys.stderr)
    return options


def on_ranks(options, work):
    return Ranks(options.nproc, work, gpu=options.gpu).results(timeout=3600)


def remembered(options, key, work):
    key = json.dumps([options.gpu, options.bf16, options.architecture, options.nproc, options.steps, *key])
    lines = options.runs.read_text().splitlines() if options.runs.exists() else []
    if key in (known := dict(map(json.loads, lines))):
        return known[key]
    result = work()
    print(f"# {key} {json.dumps(result)}", file=sys.stderr)
    if result:
        with options.runs.open("a") as file:
            print(json.dumps([key, result]), file=file)
    return result


class Race:
    """All trainers on one case."""

    def __init__(self, options, case):
        self.options, self.case, self.first = options, case, {}
        rows = case.work.rows[: case.work.batch_size * (1 + (options.trial_steps or options.steps))]
        self.trial = replace(case, work=replace(case.work, rows=rows))
        self.key = (case.work.name, case.work.batch_size, case.lora, case.recompute)

    def remembered(self, key, work):
        return remembered(self.options, (*self.key, *key), work)

    def tokens(self):
        """Real tokens in the timed steps."""

        def work():
            size = max(self.options.micro_batch_tokens)
            trainer = contestants.our_trainer(self.case, size, contestants.Clock(), _load_late=True)
            return sum(step.tokens for step in list(trainer.get_train_dataloader())[1:])

        return self.remembered(["tokens"], lambda: on_ranks(self.options, work)[0])

    def run(self, name, contestant, setting, number=None):
        """None if the run fails or its numbers are not those of the first such run, which is ours."""
        case = self.trial if number is None else self.case
        rows = len(case.work.rows)

        def work():
            try:
                results = on_ranks(self.options, lambda: contestant(case, *setting))
            except AssertionError as error:
                if rows not in self.first:
                    raise
                print(f"# {name} {setting} failed: {str(error).splitlines()[-1]}", file=sys.stderr)
                return None
            return results[0] | {key: max(each[key] for each in results) for key in ("seconds", "peak")}

        if (result := self.remembered([name, *setting, number, rows], work)) is None:
            return None
        first = self.first.setdefault(rows, result)
        for key, tolerance in (BF16_TOLERANCES if self.options.bf16 else FP32_TOLERANCES).items():
            if not all(abs(a - b) <= tolerance * a for a, b in zip(first[key], result[key], strict=True)):
                print(f"# {name} {setting} is left out: its {key} is not ours", file=sys.stderr)
                return None
        return result

    def fastest(self, name, contestant, ladders):
        """The best setting, if any ran. A ladder is a list of settings with ever larger micro-batches."""
        tried = {}
        for ladder in ladders:
            for rung, setting in enumerate(ladder):
                if setting not in tried:
                    tried[setting] = self.run(name, contestant, setting)
                times = [tried[each]["seconds"] for each in ladder[: rung + 1] if tried[each]]
                if not tried[setting] or times[-1] > CLEARLY_SLOWER * min(times):
                    break
        return min(filter(tried.get, tried), key=lambda setting: tried[setting]["seconds"], default=None)

    def results(self):
        """For each trainer that ran, its best setting and its runs."""
        options, work = self.options, self.case.work
        setting = self.fastest("ours", contestants.ours, [[(size,) for size in options.micro_batch_tokens]])
        entries = {"ours": (contestants.ours, setting, [])}
        if options.compile:
            entries["ours, compiled"] = (contestants.compiled, setting, [])
        sizes = [size for size in options.micro_batches if not work.batch_size % (size * options.nproc)]
        modes = ["padded"] if work.name == "images" else options.modes  # neither has a padding-free image collator
        ladders = [[(size, mode == "flat" and size > 1) for size in sizes] for mode in modes]
        for name in options.peers:
            if best := self.fastest(name, PEERS[name], ladders):
                entries[name] = (PEERS[name], best, [])
        return self.take_turns(entries)

    def take_turns(self, entries):
        """`entries` has each trainer's contestant, its setting, and a list for its runs."""
        for number in range(self.options.rounds):
            for name, (contestant, setting, runs) in entries.items():
                runs.append(self.run(name, contestant, setting, number))
        return {name: (setting, [run for run in runs if run]) for name, (_, setting, runs) in entries.items()}


def report(options, case):
    race = Race(options, case)
    tokens = race.tokens()
    label = f"{case.work.name} ({case.work.batch_size}), {'LoRA' if case.lora else 'full'}"
    label += ", recomputed" * case.recompute
    if options.architecture:
        label += f", {Path(options.architecture).name}"
    for name, (setting, runs) in race.results().items():
        if not runs or len(runs) < options.rounds:
            print(f"# {name} has no row: {len(runs)} of its {options.rounds} runs count", file=sys.stderr)
            continue
        kind = "tokens" if len(setting) == 1 else "flat" if setting[1] else "padded"
        speeds = [tokens / run["seconds"] for run in runs]
        speed, peak = statistics.median(speeds), max(run["peak"] for run in runs) / 2**30
        spread = f" ({min(speeds):,.0f} to {max(speeds):,.0f})" * (len(runs) > 1)
        print(f"| {label} | {name} | {setting[0]} {kind} | {speed:,.0f}{spread} | {peak:.1f} |", flush=True)


def main():
    options = parse()
    transformers.logging.disable_progress_bar()
    print("| Work (batch) | Trainer | Micro-batch | Tokens/s (range) | Peak GiB |\n|---|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        options.runs = options.runs or Path(folder, "runs.jsonl")
        model = options.model
        if options.architecture:  # in a process of its own, so that its memory is not the ranks'
            (model,) = Ranks(0, lambda: speed_work.random_model(options.architecture, model, folder)).results(3600)
        for name, size in itertools.product(options.work, options.batch_size):
            arguments = (name, model, folder, size, options.steps, getattr(options, name))
            (work,) = Ranks(0, lambda arguments=arguments: speed_work.make(*arguments)).results()
            for tuning, recompute in itertools.product(options.tuning, options.recompute):
                report(options, contestants.Case(work, tuning == "lora", recompute == "on", options.gpu, options.bf16))


if __name__ == "__main__":
    main()
