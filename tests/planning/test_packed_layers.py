"""Sinks, soft caps and recurrent layers are traced like any others, and keep no `[tokens, tokens]` scores."""

import pytest

from tests import architectures
from tests.planning.commands import plan_json

TOKENS, HEADS = 8192, 4


@pytest.mark.parametrize(
    "name",
    [
        "gpt_oss",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma2", "qwen3_5_text", "lfm2", "llama4_text")),
    ],
)
def test_memory_grows_with_the_tokens_and_not_their_square(tmp_path, name):
    architectures.tiny_config(name, max_position_embeddings=2 * TOKENS).save_pretrained(tmp_path)
    data = [f"data.max_length={TOKENS}", f"data.micro_batch_tokens={2 * TOKENS}", "data.batch_tokens=null"]
    result = plan_json("llama-8b-full", f"model.name={tmp_path}", *data, "data.batch_size=16")
    assert result["peak_bytes"] < HEADS * TOKENS**2 * 2  # one example's scores in bf16
