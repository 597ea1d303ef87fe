"""Pairs a second and peak memory in DPO, with the reference's work, beside TRL's DPOTrainer on native FSDP2.

    python benchmarks/speed_dpo.py --batch-size 8                    # about ten minutes on two CPU ranks
    python benchmarks/speed_dpo.py --nproc 8 --architecture configs/models/llama-8b --tokens 500 --batch-size 128

The rules are those of `speed.py`. Both have the same tokens, the same allocator settings and a first step that is not
timed. A prompt and each answer have from half to one and a half times `--tokens`, drawn apart.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import speed  # first: it sets up the threads and the path

# isort: split
import datasets
import speed_trainers as contestants
import speed_work
import torch
import transformers
import trl

from tests.parts import part
from tests.ranks import Ranks

# ChatML with no system prompt, which we would compute once for all pairs, and no line feed for TRL to score.
TEMPLATE = (
    "{% for message in messages %}{{ '\n' if not loop.first }}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>' }}{% endfor %}"
    "{{ '\n<|im_start|>assistant\n' if add_generation_prompt }}"
)
TEMPLATE_TOKENS = {"user": 9, "assistant": 1}


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=speed_work.SMALL_MODEL)
    parser.add_argument("--architecture", help="a config.json's folder: random weights, in place of SmolLM2")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=20, help="the mean length of a prompt, and of an answer")
    parser.add_argument("--batch-size", type=int, default=32, help="pairs")
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[1, 2, 4, 8], help="pairs, for TRL")
    parser.add_argument("--micro-batch-tokens", type=int, help="ours; by default, what holds a pair of 4,096")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one of very short pairs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runs", type=Path, help="a JSON Lines file that keeps each run, and spares those it has")
    parser.set_defaults(gpu=torch.cuda.is_available(), trial_steps=None)
    options = parser.parse_args()
    options.bf16 = options.gpu
    return options


def make_pairs(options):
    draw = random.Random(0)

    def turn(role, mean):
        words = max(round(mean * draw.uniform(0.5, 1.5)) - TEMPLATE_TOKENS[role], 2)
        return [{"role": role, "content": " ".join(draw.choices(speed_work.WORDS, k=words))}]

    means = [0] * options.batch_size + [options.tokens] * options.batch_size * options.steps
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{column: turn(role, mean) for column, role in roles.items()} for mean in means]


def tokenizer_of(case):
    return transformers.AutoTokenizer.from_pretrained(case.work.model, chat_template=TEMPLATE)


def ours(case, tokens):
    clock, scored = contestants.Clock(), []
    trainer = contestants.our_trainer(case, tokens, clock, objective="dpo", processing_class=tokenizer_of(case))
    feed = part(trainer, "feed")
    score_step = feed._score_step

    def timed(*arguments):
        score_step(*arguments)
        scored.append(time.perf_counter())

    feed._score_step = timed
    Path(trainer.args.output_dir, "_reference.npz").unlink(missing_ok=True)  # the run before left it
    trainer.train()
    assert len(scored) == len(clock.times)
    result = contestants.result_of(trainer, clock)
    return result | {"seconds": result["seconds"] + scored[-1] - scored[0], "reference": scored[-1] - scored[0]}


def theirs(case, micro_batch):
    clock = contestants.Clock()
    args, model = contestants.peer_arguments_and_model(case, micro_batch, trl.DPOConfig, max_length=None)
    rows = datasets.Dataset.from_list(case.work.rows)
    trainer = trl.DPOTrainer(
        model, args=args, train_dataset=rows, processing_class=tokenizer_of(case), callbacks=[clock]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return contestants.result_of(trainer, clock)


def main():
    options = parse()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        options.runs = options.runs or Path(folder, "runs.jsonl")
        model = options.model
        if options.architecture:
            (model,) = Ranks(0, lambda: speed_work.random_model(options.architecture, model, folder)).results(3600)
        work = speed_work.Work(f"pairs of {options.tokens}", model, make_pairs(options), options.batch_size)
        race = speed.Race(options, contestants.Case(work, options.lora, options.recompute, options.gpu, options.bf16))
        own = race.fastest("ours", ours, [[(options.micro_batch_tokens,)]])
        sizes = [size for size in options.micro_batches if not options.batch_size % (size * options.nproc)]
        best = race.fastest("DPOTrainer", theirs, [[(size,) for size in sorted(sizes, reverse=not options.gpu)]])
        if best is None:
            raise SystemExit("DPOTrainer has no run that counts.")
        results = race.take_turns({"ours": (ours, own, []), "DPOTrainer": (theirs, best, [])})
    print("| Trainer | Micro-batch | Runs | Pairs/s (range) | Peak GiB |\n|---|---|--:|--:|--:|")
    for name, ((size,), runs) in results.items():
        speeds = [options.batch_size * options.steps / run["seconds"] for run in runs]
        setting = f"{size} pairs" if name != "ours" else f"{size} tokens" if size else "the default"
        print(
            f"| {name} | {setting} | {len(runs)} | {statistics.median(speeds):.2f} ({min(speeds):.2f} to "
            f"{max(speeds):.2f}) | {max(run['peak'] for run in runs) / 2**30:.1f} |"
        )


if __name__ == "__main__":
    main()
