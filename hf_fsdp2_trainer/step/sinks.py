"""Attention sinks: each head has one more score in its softmax, which has no value.

A kernel that knows nothing of them returns the logarithm of each softmax's denominator, here called `sums`. Adding the
sink to it rescales the output. The kernel's backward pass makes its weights as `exp(score - sums)`, so it is exact
when it is given the new sums and the new output. Autograd through the rescaling would be wrong, since the kernels
ignore the gradient of their sums.
"""

from typing import Any

import torch
import torch.nn.attention.varlen  # registers its operators
from torch import Tensor


def add_sinks(output: Tensor, sums: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """`output` is `[..., tokens, heads, width]`, `sums` is `[..., heads, tokens]` and `sinks` is `[heads]`."""
    with_sinks = torch.logaddexp(sums, sinks.float()[:, None])
    return (output * (sums - with_sinks).exp().mT[..., None]).to(output.dtype), with_sinks


def sink_gradient(grad: Tensor, output: Tensor, sums: Tensor, sinks: Tensor) -> Tensor:
    """`output` and `sums` are those that `add_sinks` returned."""
    taken = (sinks.float()[:, None] - sums).exp()
    return -(taken.mT * (grad.float() * output).sum(-1)).flatten(0, -2).sum(0).to(sinks.dtype)


class FlashWithSinks(torch.autograd.Function):
    """`varlen_attn`'s own two operators, on `[tokens, heads, width]`. It keeps what they keep."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, key, value, sinks, bounds, longest, scale, window_size = inputs
        ctx.options = longest, window_size == (-1, 0), scale, list(window_size)
        output, sums, random_state = torch.ops.torch_attn._varlen_attn(
            query, key, value, bounds, bounds, longest, *ctx.options
        )
        output, sums = add_sinks(output, sums, sinks)
        ctx.save_for_backward(query, key, value, output, sums, sinks, bounds, random_state)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        *saved, sinks, bounds, random_state = ctx.saved_tensors
        longest, causal, scale, window_size = ctx.options
        by_input = torch.ops.torch_attn._varlen_attn_backward(
            grads[0], *saved, bounds, bounds, longest, longest, causal, random_state, scale, window_size
        )
        by_sink = sink_gradient(grads[0], saved[3], saved[4], sinks) if ctx.needs_input_grad[3] else None
        return (*by_input, by_sink, None, None, None, None)
