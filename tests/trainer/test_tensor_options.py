"""Other settings beside `sharding.tensor_parallel`, against the same run under plain FSDP."""

import pytest
import torch

from hf_fsdp2_trainer.commands import export
from tests.checkpoint.runs import assert_close_run, assert_same_run, result, run, write_recipe
from tests.ranks import run_ranks
from tests.weights import test_quantised

pytestmark = pytest.mark.slow

SHORT, SPLIT = ["training.max_steps=3", "training.adam_epsilon=1e-4"], "sharding.tensor_parallel=2"
BEST = ["eval_strategy=steps", "eval_steps=1", "save_steps=1", "load_best_model_at_end=true", "greater_is_better=true"]
OPTIONS = {
    "tokens": ["model.add_tokens=['#1#']", "lora.r=2"],
    "copies": ["lora={r: 2, modules_to_save: [lm_head, post_attention_layernorm], bias: all, use_rslora: true}"],
    "ends": ["lora={r: 2, target_modules: [embed_tokens, lm_head, o_proj], rank_pattern: {o_proj: 1}}"],
    "stream": ["data.streaming=true", "training.optim=adagrad", "model.freeze=[embeddings]"],
    "best": [*(f"training.{each}" for each in BEST), "training.optim=adamw_torch", "sharding.checkpointed_blocks=1"],
}


def test_each_gives_the_run_of_plain_fsdp(tmp_path):
    recipe = write_recipe(tmp_path, attention_bias=True)

    def work():
        for name, settings in OPTIONS.items():
            run(recipe, tmp_path / name / "plain", *SHORT, *settings)
            run(recipe, tmp_path / name / "split", *SHORT, *settings, SPLIT)

    run_ranks(2, work)
    for name in OPTIONS:
        plain, split = tmp_path / name / "plain", tmp_path / name / "split"
        assert_close_run(split, plain)
        torch.testing.assert_close(result(split), result(plain), atol=2e-5, rtol=1e-4)
    for side in ("plain", "split"):
        export.run(str(tmp_path / "copies" / side / "checkpoint-3"), str(tmp_path / side), merge=True)
    torch.testing.assert_close(result(tmp_path / "split"), result(tmp_path / "plain"), atol=2e-5, rtol=1e-4)


def test_random_draws_resume_bit_for_bit(tmp_path):
    recipe = write_recipe(tmp_path, attention_dropout=0.1)
    settings = [*SHORT, SPLIT, "lora={r: 2, lora_dropout: 0.2}"]

    def work():
        run(recipe, tmp_path / "whole", *settings)
        run(recipe, tmp_path / "stopped", *settings, stop_at=1)
        run(recipe, tmp_path / "stopped", *settings)

    run_ranks(2, work)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.parametrize("make", [test_quantised.gpt_oss, test_quantised.qwen3_moe])
def test_a_quantised_checkpoint_loads(tmp_path, make):
    recipe, settings = write_recipe(tmp_path), [*SHORT, f"model.name={make(tmp_path / 'packed')}"]
    run_ranks(2, lambda: [run(recipe, tmp_path / str(size), *settings, f"{SPLIT[:-1]}{size}") for size in (1, 2)])
    assert_close_run(tmp_path / "2", tmp_path / "1")
