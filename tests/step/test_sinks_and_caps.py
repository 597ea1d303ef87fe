"""Each way of attending with sinks or a soft cap, against the whole score matrix."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_fsdp2_trainer.step import tiled_attention, tiles
from hf_fsdp2_trainer.step.sinks import FlashWithSinks
from tests import architectures
from tests.ranks import run_ranks
from tests.step.test_attention_and_head import packed_losses, random_examples


def scores_of(query, key, bounds, window, cap=None):
    """`[heads, tokens, tokens]`, from `[heads, tokens, width]`."""
    places = torch.arange(query.shape[1])
    owners, behind = torch.bucketize(places, bounds, right=True), places[:, None] - places
    seen = (owners[:, None] == owners) & (behind >= 0) & (behind < (window or len(places)))
    scores = query @ key.repeat_interleave(len(query) // len(key), 0).mT * query.shape[-1] ** -0.5
    return (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(~seen, -torch.inf)


def plainly(query, key, value, sinks, bounds, window, cap=None):
    """`[tokens, heads, width]`."""
    scores = scores_of(query, key, bounds, window, cap)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], -1)
    weights = scores.softmax(-1)[..., : query.shape[1]]
    return (weights @ value.repeat_interleave(len(query) // len(value), 0)).transpose(0, 1)


def inputs_for(lengths, with_sinks=True):
    torch.manual_seed(0)
    tensors = [torch.randn(heads, sum(lengths), 8, requires_grad=True) for heads in (4, 2, 2)]
    sinks = torch.randn(4, requires_grad=True) if with_sinks else None
    return *tensors, sinks, torch.tensor([0, *lengths]).cumsum(0)


def assert_same(ours, theirs, inputs):
    inputs = [each for each in inputs if each is not None]
    torch.testing.assert_close(*[(each, torch.autograd.grad(each.sin().sum(), inputs)) for each in (ours, theirs)])


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
    st.none() | st.integers(1, 12),
    st.sampled_from([None, 0.5, 50.0]),
    st.booleans(),
    st.sampled_from(["eager", "compiled", "no fused kernel"]),
)
def test_in_tiles(lengths, window, cap, with_sinks, mode):
    q, k, v, sinks, bounds = inputs_for(lengths, with_sinks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE_TOKENS", 4)
        patch.setattr(torch.compiler, "is_compiling", lambda: mode == "compiled")
        if mode == "no fused kernel":  # as on a GPU
            patch.setattr(tiled_attention, "_is_fused", lambda *_: False)
        ours = tiled_attention.attend_in_tiles(q[None], k[None], v[None], bounds, None, window, cap, sinks)[0]
        assert_same(ours, plainly(q, k, v, sinks, bounds, window, cap), (q, k, v, sinks))


def flash_forward(q, k, v, bounds, _bounds, _q, _k, _dropout, _causal, _debug, *, window_size_left, **_):
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    window = window_size_left + 1
    sums = scores_of(q, k, bounds, window).logsumexp(-1)
    return plainly(q, k, v, None, bounds, window).contiguous(), sums, *(torch.empty(0) for _ in range(3))


def flash_backward(grad, q, k, v, output, sums, bounds, *_, window_size_left, **__):
    """FlashAttention-2's Algorithm 2: the weights come from the sums, and their row term from the output."""
    grad, q, k, v, output = (each.transpose(0, 1) for each in (grad, q, k, v, output))
    weights = (scores_of(q, k, bounds, window_size_left + 1) - sums[..., None]).exp()
    k, v = k.repeat_interleave(2, 0), v.repeat_interleave(2, 0)
    by_score = weights * (grad @ v.mT - (grad * output).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    shared = (each.unflatten(0, (-1, 2)).sum(1) for each in (by_score.mT @ q, weights.mT @ grad))
    return tuple(each.transpose(0, 1) for each in (by_score @ k, *shared))


def test_flash_attention_with_sinks_on_a_stand_in_for_its_kernels():
    def work():
        torch.library.impl("aten::_flash_attention_forward", "cpu", flash_forward)
        torch.library.impl("aten::_flash_attention_backward", "cpu", flash_backward)
        q, k, v, sinks, bounds = inputs_for([9, 1, 14])
        for window in (None, 5):
            rows = (each.transpose(0, 1) for each in (q, k, v))
            ours = FlashWithSinks.apply(*rows, sinks, bounds, 14, None, ((window or 0) - 1, 0))
            assert_same(ours, plainly(q, k, v, sinks, bounds, window), (q, k, v, sinks))

    run_ranks(0, work)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", "qwen3_5_text", "llama4_text"])
def test_a_gpu_in_bf16_agrees_with_the_stock_model(name):
    def work():
        model = architectures.tiny_model(name, head_dim=64).cuda()
        examples = random_examples(9, 140, 2, 33)
        weights = [weight for key, weight in model.named_parameters() if key.endswith(("sinks", "k_proj.weight"))]
        alone = torch.stack([model(each[None].cuda(), labels=each[None].cuda()).loss for each in examples])
        theirs = torch.autograd.grad(alone.sum(), weights)
        packed = packed_losses(model.bfloat16(), examples, flash=True)
        torch.testing.assert_close(packed, alone, atol=5e-2, rtol=0)
        for ours, expected in zip(torch.autograd.grad(packed.sum(), weights), theirs, strict=True):
            assert (ours - expected).norm() < 0.15 * expected.norm()

    run_ranks(0, work, gpu=True)
