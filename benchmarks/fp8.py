"""What `sharding.fp8` costs in evaluation loss, on SmolLM2-135M and the shortest problems of GSM8K.

    python benchmarks/fp8.py FOLDER [--lora]
    torchrun --nproc-per-node 3 benchmarks/fp8.py FOLDER --only fp8 --steps 4 --batch-size 6

FOLDER holds gsm8k-train.jsonl and gsm8k-test.jsonl. Both runs see the same examples in the same order. Each prints
its training losses, so that rank counts can be compared. A CPU emulates float8: it shows the numbers, not the speed.
"""

import argparse
import tempfile
from pathlib import Path

from low_precision import MODEL, shortest
from peft import LoraConfig
from transformers import TrainingArguments, set_seed

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.runtime import devices, ranks


def run(options, folder, fp8):
    """The evaluation loss before and after one epoch, and the training losses."""
    set_seed(0)
    trainer = FSDP2Trainer(
        model=options.model,
        args=TrainingArguments(
            folder,
            learning_rate=2e-4 if options.lora else 2e-5,
            num_train_epochs=1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        ),
        train_dataset=shortest(options.folder / "gsm8k-train.jsonl", options.steps * options.batch_size),
        eval_dataset=shortest(options.folder / "gsm8k-test.jsonl", options.test_rows),
        data=DataConfig(columns={"prompt": "question", "completion": "answer"}, batch_size=options.batch_size),
        sharding=ShardingConfig(precision="mixed", activation_checkpointing="none", compile="auto", fp8=fp8),
        peft_config=LoraConfig(r=16, lora_alpha=32) if options.lora else None,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.close()
    return before, after, [line["loss"] for line in trainer.state.log_history if "loss" in line]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--only", choices=["bf16", "fp8"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--test-rows", type=int, default=32)
    options = parser.parse_args()

    devices.start()
    ends = {}
    for name in [options.only] if options.only else ["bf16", "fp8"]:
        with tempfile.TemporaryDirectory() as folder:
            before, ends[name], curve = run(options, ranks.gather(folder)[0], fp8=name == "fp8")
            ranks.barrier()
        if ranks.rank() == 0:
            print(f"{name}: evaluation loss {before:.4f} to {ends[name]:.4f}")
            print(f"{name}: training losses {' '.join(f'{loss:.4f}' for loss in curve)}", flush=True)
    if len(ends) == 2 and ranks.rank() == 0:
        print(f"fp8 ends {ends['fp8'] / ends['bf16'] - 1:+.2%} from bf16")


if __name__ == "__main__":
    main()
