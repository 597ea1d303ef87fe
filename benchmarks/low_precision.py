"""What the settings that change the numbers cost in evaluation loss, on SmolLM2-135M and GSM8K.

    python benchmarks/low_precision.py FOLDER

FOLDER holds gsm8k-train.jsonl and gsm8k-test.jsonl. All runs see the same examples in the same order: the
shortest problems, to keep five runs within about seven minutes of one core.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig
from transformers import TrainingArguments, set_seed

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class NearestRounding(FSDP2Trainer):
    """What we don't offer: torch's own AdamW on bf16 weights."""

    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.args.learning_rate, weight_decay=0, fused=True)
        return self.optimizer


# name: trainer, sharding, optimizer, with LoRA
RUNS = {
    "fp32 AdamW": (FSDP2Trainer, {"precision": "fp32"}, "adamw_torch_fused", False),
    "bf16, stochastic rounding, 8-bit states": (
        FSDP2Trainer,
        {"precision": "bf16"},
        "adamw_torch_8bit",
        False,
    ),
    "bf16, rounded to nearest": (NearestRounding, {"precision": "bf16"}, "adamw_torch_fused", False),
    "LoRA": (FSDP2Trainer, {"precision": "mixed"}, "adamw_torch_fused", True),
    "QLoRA": (FSDP2Trainer, {"precision": "mixed", "quantize": "nf4"}, "adamw_torch_fused", True),
}


def shortest(path, count):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return sorted(rows, key=lambda row: len(row["question"]) + len(row["answer"]))[:count]


def losses(run, train_rows, test_rows, batch_size):
    """The evaluation loss before and after one epoch."""
    kind, sharding, optimizer, lora = run
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = kind(
            model=MODEL,
            args=TrainingArguments(
                folder,
                learning_rate=2e-4 if lora else 1e-5,
                lr_scheduler_type="constant",
                num_train_epochs=1,
                optim=optimizer,
                save_strategy="no",
                disable_tqdm=True,
            ),
            train_dataset=train_rows,
            eval_dataset=test_rows,
            data=DataConfig(columns={"prompt": "question", "completion": "answer"}, batch_size=batch_size),
            sharding=ShardingConfig(activation_checkpointing="none", **sharding),
            peft_config=LoraConfig(r=16, lora_alpha=32) if lora else None,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
        trainer.close()
    return before, after


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--test-rows", type=int, default=16)
    options = parser.parse_args()
    train_rows = shortest(options.folder / "gsm8k-train.jsonl", options.steps * options.batch_size)
    test_rows = shortest(options.folder / "gsm8k-test.jsonl", options.test_rows)

    results = {name: losses(run, train_rows, test_rows, options.batch_size) for name, run in RUNS.items()}
    print("| Run | Loss before | Loss after | Against |\n| --- | --- | --- | --- |")
    for name, (before, after) in results.items():
        reference = "LoRA" if RUNS[name][3] else "fp32 AdamW"
        gap = "" if name == reference else f"{after / results[reference][1] - 1:+.1%} on {reference}"
        print(f"| {name} | {before:.4f} | {after:.4f} | {gap} |")


if __name__ == "__main__":
    main()
