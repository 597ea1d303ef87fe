"""Attention over a long example holds no `[tokens, tokens]` tensor, and has the numbers of the model's own."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer.step import tiles
from tests import tiny
from tests.step.test_attention_and_head import packed_losses, random_examples

LATENT = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "kv_lora_rank": 8, "q_lora_rank": 8}
LATENT |= {"head_dim": 4, "num_key_value_heads": 4, "first_k_dense_replace": 2}


class Watch(TorchDispatchMode):
    """The longest that the last two sides of any tensor both are."""

    side = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.ndim > 1:
                self.side = max(self.side, min(tensor.shape[-2:]))
        return result


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 700}),
        ("deepseek_v3", LATENT),
        ("llama", {"attention_dropout": 1e-9}),
        ("gemma2", {"attn_logit_softcapping": 0.5, "num_key_value_heads": 4}),
        ("gpt_oss", {"num_local_experts": 4, "layer_types": ["full_attention"]}),
    ],
    ids=["causal", "window", "narrow values", "dropout", "soft cap", "sinks"],
)
def test_no_tensor_is_tokens_by_tokens(tmp_path, family, changes):
    folder = tiny.save_model(tmp_path, family, num_hidden_layers=1, **changes)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").train()
    [example], weights = random_examples(1200), list(model.parameters())
    with Watch() as watch:
        ours = packed_losses(model, [example])[0]
        grads = torch.autograd.grad(ours, weights)
    assert watch.side <= tiles.TILE_TOKENS
    theirs = model(input_ids=example[None], labels=example[None]).loss
    torch.testing.assert_close((ours, grads), (theirs, torch.autograd.grad(theirs, weights)), atol=1e-6, rtol=1e-5)
