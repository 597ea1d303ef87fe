"""A published mixture of experts learns GSM8K with LoRA on its experts, on two ranks.

Prints the held-out loss before and after, and plain `from_pretrained`'s loss on the merged folder.
Fails unless the loss falls and the last two agree to 1%: both are computed in bf16.

python benchmarks/experts_run.py gsm8k-train.jsonl gsm8k-test.jsonl
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_fsdp2_trainer.commands import export
from tests import reference, tiny

BATCH = 4
SYSTEM = "Solve the problem."  # the template's own system prompt has today's date in it


def as_chats(path, count):
    return [
        {
            "messages": [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": row["answer"]},
            ]
        }
        for row in tiny.read_jsonl(path)[:count]
    ]


def write_recipe(folder, options):
    recipe = {
        "model": {"name": options.model, "config": {"output_router_logits": True, "router_aux_loss_coef": 0.001}},
        "lora": {
            "r": 8,
            "lora_alpha": 16,
            "target_modules": [],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        },
        "data": {
            "train": str(tiny.write_jsonl(folder / "train.jsonl", as_chats(options.train, BATCH * options.steps))),
            "eval": str(tiny.write_jsonl(folder / "test.jsonl", as_chats(options.test, options.held_out))),
            "batch_size": BATCH,
            "max_length": 1024,
        },
        "sharding": {"precision": "mixed", "activation_checkpointing": "none"},
        "training": {
            "output_dir": str(folder / "adapter"),
            "learning_rate": 5e-4,
            "warmup_steps": 0,
            "max_steps": options.steps,
            "eval_on_start": True,
            "logging_steps": 1,
            "save_strategy": "no",
        },
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def main(options):
    with tempfile.TemporaryDirectory() as name:
        folder = options.out or Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "hf_fsdp2_trainer.train", write_recipe(folder, options), "--nproc=2"]
        subprocess.run(command, check=True)
        lines = tiny.read_jsonl(folder / "adapter" / "metrics.jsonl")
        before, *_, after = (line["eval_loss"] for line in lines if "eval_loss" in line)
        print([line for line in lines if "balancing_loss" in line][-1], flush=True)
        export.run(folder / "adapter", folder / "merged", merge=True)
        model = AutoModelForCausalLM.from_pretrained(folder / "merged")
        tokenizer = AutoTokenizer.from_pretrained(folder / "merged")
        examples = [reference.tokenise(tokenizer, chat) for chat in tiny.read_jsonl(folder / "test.jsonl")]
        with torch.no_grad():
            merged = reference.mean_loss(model, examples)
    print(f"before {before:.4f}, after {after:.4f}, merged under from_pretrained in {model.dtype} {merged:.4f}")
    if not (after < before and abs(merged - after) <= 0.01 * after):
        raise SystemExit("The held-out loss did not fall, or the merged folder gives another.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--held-out", type=int, default=16)
    parser.add_argument("--out", type=Path, help="a folder to keep the adapter and the merged model in")
    main(parser.parse_args())
