"""What the trainer costs over a bare loop that does the same arithmetic.

    python benchmarks/overhead.py --gsm8k gsm8k-train.jsonl

After each of the trainer's steps, the bare loop repeats it on the same model, with batches that were made
beforehand. So both meet the same machine, however much its speed drifts. The learning rate is 0, and both
must give the same losses and gradient norms. The model is SmolLM2 at a sixteenth of its width: its steps take
seconds, as a GPU's do, which magnifies the trainer's share.
"""

import argparse
import itertools
import math
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # ranks are forked, so this process must not start CUDA
sys.path.insert(0, str(Path(__file__).parents[1]))

import speed_trainers
import speed_work
import torch
import transformers

from hf_fsdp2_trainer.parallel import gradients
from hf_fsdp2_trainer.runtime import devices
from tests.parts import part
from tests.ranks import Ranks

NARROW = {"hidden_size": 36, "head_dim": 4, "intermediate_size": 96}


class BareLoop(transformers.TrainerCallback):
    """Everything between two of its turns is the trainer's: loading, the step, callbacks and the log line."""

    def __init__(self):
        self.times, self.numbers = [], []

    def follow(self, trainer):
        self.trainer, self.optimizer = trainer, trainer.create_optimizer()
        self.steps = iter(list(trainer.get_train_dataloader()))

    def now(self):
        devices.synchronize(self.trainer.args.device)
        return time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        trainer, start = self.trainer, self.now()
        loss = part(trainer, "feed").runner.train(next(self.steps))["loss"]
        norm, loss = gradients.norm_and_loss(trainer.model, part(trainer, "sharded").layout, loss)
        gradients.clip(trainer.model, norm, trainer.args.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.numbers.append((loss.item(), norm.item()))
        self.times.append((start, self.now()))


def pairs(case, tokens):
    """Seconds of each step but the first: the trainer's, and the bare loop's."""
    loop = BareLoop()
    trainer = speed_trainers.our_trainer(case, tokens, loop)
    trainer.args.learning_rate = 0.0
    loop.follow(trainer)
    trainer.train()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    for line, (loss, norm) in zip(lines, loop.numbers, strict=True):
        assert math.isclose(line["loss"], loss, rel_tol=1e-4), (line, loss)
        assert math.isclose(line["grad_norm"], norm, rel_tol=1e-3), (line, norm)
    return [(start - before, end - start) for (_, before), (start, end) in itertools.pairwise(loop.times)]


def extra(times):
    return sum(trainer for trainer, _ in times) / sum(bare for _, bare in times) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", required=True, help="GSM8K as JSON Lines, with the columns question and answer")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:

        def make():
            transformers.AutoConfig.from_pretrained(speed_work.SMALL_MODEL, **NARROW).save_pretrained(folder)
            model = speed_work.random_model(folder, speed_work.SMALL_MODEL, folder)
            return speed_work.make("gsm8k", model, folder, options.batch_size, options.steps, options.gsm8k)

        case = speed_trainers.Case(Ranks(0, make).results()[0], lora=False, recompute=False, gpu=gpu, bf16=gpu)
        times = Ranks(options.nproc, lambda: pairs(case, 2048), gpu=gpu).results(timeout=3600)[0]
    draw = random.Random(0)
    low, *_, high = statistics.quantiles([extra(draw.choices(times, k=len(times))) for _ in range(2000)], n=40)
    print(
        f"{len(times)} pairs of steps. A bare step takes {statistics.mean(bare for _, bare in times):.2f} s, and "
        f"the trainer's {extra(times):+.1%} (95% bootstrap interval {low:+.1%} to {high:+.1%})."
    )


if __name__ == "__main__":
    main()
