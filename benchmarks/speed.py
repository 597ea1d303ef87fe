"""Tokens a second and peak memory, beside the stock Trainer (native FSDP2) and TRL's SFTTrainer.

    python benchmarks/speed.py --gsm8k gsm8k-train.jsonl                       # everything, on two CPU ranks
    python benchmarks/speed.py --gsm8k ... --nproc 8 --architecture configs/models/llama-8b --batch-size 128

Each peer first tries its micro-batch sizes, padded and padding-free, and then all take turns with their
fastest. Every run has the same examples in the same steps, and counts only if its losses are ours.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # ranks are forked, so this process must not start CUDA
sys.path.insert(0, str(Path(__file__).parents[1]))

import speed_trainers as contestants
import speed_work
import torch
import transformers

from hf_fsdp2_trainer import runtime
from tests.ranks import Ranks

PEERS = {"Trainer": contestants.stock, "SFTTrainer": contestants.sft}


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", nargs="+", default=speed_work.NAMES, choices=speed_work.NAMES)
    parser.add_argument("--gsm8k", help="GSM8K as JSON Lines, with the columns question and answer")
    parser.add_argument("--tuning", nargs="+", default=["full", "lora"], choices=["full", "lora"])
    parser.add_argument("--recompute", nargs="+", default=["off", "on"], choices=["off", "on"])
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--bare", action="store_true", help="also time our arithmetic with no Trainer")
    parser.add_argument("--architecture", help="a config.json's folder: random weights, in place of SmolLM2")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[1, 2, 4, 8], help="for the peers")
    parser.add_argument("--micro-batch-tokens", type=int, default=1024, help="for us")
    parser.add_argument("--steps", type=int, default=2, help="timed, after one that is not")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if "gsm8k" in options.work and not options.gsm8k:
        parser.error("pass --gsm8k FILE, or name the other workloads in --work")
    options.gpu = torch.cuda.is_available()
    return options


def on_ranks(options, work):
    return Ranks(options.nproc, work, gpu=options.gpu).results(timeout=3600)


def multiply_rate(options):
    """Operations a second in a large matrix product, summed over ranks that all work at once."""

    def work():
        device = runtime.start()
        size, dtype = (8192, torch.bfloat16) if options.gpu else (2048, torch.float32)
        matrix, times = torch.randn(size, size, dtype=dtype, device=device), []
        for _ in range(8):
            start = time.perf_counter()
            matrix @ matrix
            runtime.synchronize(device)
            times.append(time.perf_counter() - start)
        return 2 * size**3 / statistics.median(times)

    return sum(on_ranks(options, work))


def counts(options, case):
    """Real tokens in the timed steps, and the operations that they need with no waste or recomputation."""

    def work():
        trainer = contestants.our_trainer(case, options.micro_batch_tokens, contestants.Clock(), _load_late=True)
        steps = list(trainer.get_train_dataloader())[1:]
        return sum(step.tokens for step in steps), sum(map(trainer.tuned.flops, steps))

    return on_ranks(options, work)[0]


def measure(options, case, name, contestant, setting, losses=None):
    """None if the run fails or its losses are not ours."""
    try:
        results = on_ranks(options, lambda: contestant(case, *setting))
    except AssertionError as error:
        if losses is None:
            raise
        print(f"# {name} {setting} failed: {str(error).splitlines()[-1]}", file=sys.stderr)
        return None
    result = {key: max(each[key] for each in results) for key in ("seconds", "peak")} | {"losses": results[0]["losses"]}
    print(f"# {name} {setting} {json.dumps(result)}", file=sys.stderr)
    tolerance = 2e-2 if options.gpu else 1e-3
    if losses and any(abs(a - b) > tolerance * a for a, b in zip(losses, result["losses"], strict=True)):
        print(f"# {name} {setting} is left out: its losses are not ours", file=sys.stderr)
        return None
    return result


def compare(options, case, rate):
    tokens, flops = counts(options, case)
    entries = {"ours": (contestants.ours, (options.micro_batch_tokens,))}
    first = measure(options, case, "ours", *entries["ours"])
    runs = {"ours": [first]}
    if options.bare:
        entries["ours, no Trainer"] = (contestants.bare, (options.micro_batch_tokens,))
    for name in options.peers:
        sizes = [size for size in options.micro_batches if not options.batch_size % (size * options.nproc)]
        settings = [(size, False) for size in sizes]
        if case.work.name != "images":  # neither has a padding-free collator for images
            settings += [(size, True) for size in sizes if size > 1]
        tried = {each: measure(options, case, name, PEERS[name], each, first["losses"]) for each in settings}
        if good := {setting: result for setting, result in tried.items() if result}:
            best = min(good, key=lambda setting: good[setting]["seconds"])
            entries[name], runs[name] = (PEERS[name], best), [good[best]]
    for number in range(1, options.rounds + 1):
        for name, (contestant, setting) in entries.items():
            if len(runs.setdefault(name, [])) < number:
                runs[name].append(measure(options, case, name, contestant, setting, first["losses"]))
    label = f"{case.work.name}, {'LoRA' if case.lora else 'full'}{', recomputed' * case.recompute}"
    for name, results in runs.items():
        setting = entries[name][1]
        described = (
            f"{setting[0]} tokens" if len(setting) == 1 else f"{setting[0]} {'flat' if setting[1] else 'padded'}"
        )
        speeds = [tokens / result["seconds"] for result in results]
        speed, peak = statistics.median(speeds), max(result["peak"] for result in results) / 2**30
        print(
            f"| {label} | {name} | {described} | {speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f}) "
            f"| {peak:.1f} | {speed * flops / tokens / rate:.0%} |",
            flush=True,
        )


def main():
    options = parse()
    transformers.logging.disable_progress_bar()
    rate = multiply_rate(options)
    print(f"Matrix products run at {rate / 1e9:,.0f} GFLOP/s over {options.nproc} ranks.\n")
    print("| Work | Trainer | Micro-batch | Tokens/s (range) | Peak GiB | Share of that rate |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        model = speed_work.SMALL_MODEL
        if options.architecture:  # in a process of its own, so that its memory is not the ranks'
            (model,) = Ranks(0, lambda: speed_work.random_model(options.architecture, folder)).results(3600)
        for name in options.work:
            (work,) = Ranks(
                0,
                lambda name=name: speed_work.make(
                    name, model, folder, options.batch_size, options.steps, options.gsm8k
                ),
            ).results()
            for tuning, recompute in itertools.product(options.tuning, options.recompute):
                compare(options, contestants.Case(work, tuning == "lora", recompute == "on", options.gpu), rate)


if __name__ == "__main__":
    main()
