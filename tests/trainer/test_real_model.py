"""SmolLM2-135M on GSM8K, against the stock Trainer's figures and a plain loop."""

import functools

import pytest

from hf_fsdp2_trainer import FSDP2Trainer
from tests import reference, tiny
from tests.ranks import run_ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train(gsm8k, folder, ranks, steps, micro_batch_tokens):
    rows = tiny.write_jsonl(folder / "rows.jsonl", tiny.read_jsonl(gsm8k / "gsm8k-train.jsonl")[: 16 * steps])
    (folder / "recipe.yaml").write_text(f"""
model: {{name: {MODEL}}}
data:
  train: {rows}
  columns: {{prompt: question, completion: answer}}
  batch_size: 16
  shuffle: false
  micro_batch_tokens: {micro_batch_tokens}
sharding: {{precision: fp32, activation_checkpointing: none}}
training: {{output_dir: {folder / "out"}, lr_scheduler_type: constant, save_strategy: no}}
""")
    run_ranks(ranks, lambda: FSDP2Trainer.from_recipe(folder / "recipe.yaml").train().global_step)
    return tiny.read_jsonl(folder / "out" / "metrics.jsonl")


@functools.cache
def plain_loop(gsm8k):
    rows = [
        {
            "messages": [
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": row["answer"]},
            ]
        }
        for row in tiny.read_jsonl(gsm8k / "gsm8k-train.jsonl")[:48]
    ]
    return run_ranks(0, lambda: reference.train(MODEL, rows, 16, 1e-5)[:2])[0]


def test_the_first_step_is_the_stock_trainers(gsm8k, tmp_path):
    (line,) = train(gsm8k, tmp_path, 2, 1, 1024)
    assert line["loss"] == pytest.approx(1.3274, abs=5e-5)
    assert line["grad_norm"] == pytest.approx(5.32244, rel=1e-4)  # summed in fp64, it is 5.32257


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch_tokens", [512, 2048])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_three_steps_agree_with_a_plain_loop(gsm8k, tmp_path, ranks, micro_batch_tokens):
    lines = train(gsm8k, tmp_path, ranks, 3, micro_batch_tokens)
    losses, norms = plain_loop(gsm8k)
    print([(line["loss"], line["grad_norm"]) for line in lines], losses, norms)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)
