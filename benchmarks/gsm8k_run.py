"""A real run: the loss on held-out GSM8K before and after, and plain `from_pretrained`'s loss on the result.

python benchmarks/gsm8k_run.py gsm8k-train.jsonl gsm8k-test.jsonl
"""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import reference, tiny


def main(train, test):
    with tempfile.TemporaryDirectory() as out:
        settings = [
            f"data.train={train}",
            f"data.eval={test}",
            "data.columns={prompt: question, completion: answer}",
        ]
        settings += [
            "data.system=null",
            "data.eval_generations=0",
            "data.max_length=1024",
            "sharding.precision=mixed",
        ]
        settings += ["training.max_steps=12", f"training.output_dir={out}"]
        subprocess.run(
            [sys.executable, "-m", "hf_fsdp2_trainer.train", "quickstart", *settings, "--nproc=2"], check=True
        )
        before, *_, after = (
            line["eval_loss"] for line in tiny.read_jsonl(Path(out, "metrics.jsonl")) if "eval_loss" in line
        )
        model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
        chats = [
            {
                "messages": [
                    {"role": "user", "content": row["question"]},
                    {"role": "assistant", "content": row["answer"]},
                ]
            }
            for row in tiny.read_jsonl(Path(test))
        ]
        with torch.no_grad():
            plain = reference.mean_loss(model, [reference.tokenise(tokenizer, chat) for chat in chats])
    print(f"before {before:.4f}, after {after:.4f}, from_pretrained in {model.dtype} {plain:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
