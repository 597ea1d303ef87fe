"""Packed attention, a tile at a time, for what no fused kernel does. The backward pass makes the scores again.

A compiled block sees it as one operator, so that it has one graph whatever the examples' lengths.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .sinks import add_sinks, sink_gradient
from .tiles import Tile, tiles_of


def attend_in_tiles(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    scale: float | None,
    window: int | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes `[1, heads, tokens, width]` and returns `[1, tokens, heads, width]`. `bounds` are on the host."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    attend: Any = _operator if torch.compiler.is_compiling() else _InTiles.apply
    return attend(query, key, value, sinks, bounds, scale, window, cap)[0]


def _is_fused(query: Tensor, value: Tensor, cap: float | None) -> bool:
    return query.device.type == "cpu" and not cap and query.shape[-1] == value.shape[-1]


def _tiles(query: Tensor, bounds: Tensor, window: int | None, *, fused: bool) -> Iterator[Tile]:
    """Those of every example, by their places in the row."""
    for start, end in pairwise(bounds.tolist()):
        yield from tiles_of(query[:, :, start:end], window, always=not fused, offset=start)


def _by_key_head(tensor: Tensor, key: Tensor) -> Tensor:
    """The query heads that share a key head become rows of one matrix, so that no key is copied."""
    return tensor.reshape(1, key.shape[1], -1, tensor.shape[-1])


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float, cap: float | None) -> Tensor:
    """`[1, heads, queries, keys]`, in fp32."""
    scores = (_by_key_head(q, k) @ k.mT).view(*q.shape[:3], -1).float()
    scores = (scores * (scale / cap)).tanh_().mul_(cap) if cap else scores * scale
    if mask is None:
        mask = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
    return scores.add_(mask)


def _tile(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    if _is_fused(q, v, cap):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, mask is None, attn_mask=mask, scale=scale
        )
    scores = _scores(q, k, mask, scale, cap)
    sums = scores.logsumexp(-1)
    weights = scores.sub_(sums[..., None]).exp_().to(v.dtype)
    return (_by_key_head(weights, k) @ v).view(*q.shape[:3], -1), sums


def _tile_gradients(pieces: list[Tensor], mask: Tensor | None, scale: float, cap: float | None) -> tuple[Tensor, ...]:
    grad, q, k, v, output, sums = pieces
    if _is_fused(q, v, cap):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *pieces, 0.0, mask is None, attn_mask=mask, scale=scale
        )
    scores = _scores(q, k, mask, scale, cap)
    weights = (scores - sums[..., None]).exp_()
    by_value = _by_key_head(weights.to(v.dtype), k).mT @ _by_key_head(grad, k)
    by_score = (_by_key_head(grad, k) @ v.mT).view_as(weights).float()
    by_score = weights.mul_(by_score - (grad.float() * output).sum(-1, keepdim=True))
    if cap:  # the slope of tanh, which comes to 0 where the mask has made a score infinite
        by_score *= scores.div_(cap).square_().neg_().add_(1).clamp_(min=0)
    by_score = _by_key_head(by_score.mul_(scale).to(q.dtype), k)
    return (by_score @ k).view(q.shape), by_score.mT @ _by_key_head(q, k), by_value


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each softmax's denominator."""
    output, sums = _empty_outputs(query, key, value)
    for rows, keys, mask in _tiles(query, bounds, window, fused=_is_fused(query, value, cap)):
        attended, sums[:, :, rows] = _tile(query[:, :, rows], key[:, :, keys], value[:, :, keys], mask, scale, cap)
        output[:, rows] = attended.transpose(1, 2)
    return (output, sums) if sinks is None else add_sinks(output, sums, sinks)


def _backward(
    grad: Tensor, saved: list[Tensor], bounds: Tensor, scale: float, window: int | None, cap: float | None
) -> list[Tensor]:
    query, key, value, output, sums = saved
    # A key is in many tiles, so its gradient is summed in fp32.
    grads = [query.new_zeros(query.shape), *(each.new_zeros(each.shape, dtype=sums.dtype) for each in (key, value))]
    tensors = grad.transpose(1, 2), query, key, value, output.transpose(1, 2), sums
    for rows, keys, mask in _tiles(query, bounds, window, fused=_is_fused(query, value, cap)):
        pieces = [t[:, :, span] for t, span in zip(tensors, (rows, rows, keys, keys, rows, rows), strict=True)]
        for whole, part, span in zip(grads, _tile_gradients(pieces, mask, scale, cap), (rows, keys, keys), strict=True):
            whole[:, :, span] += part
    return [each.to(query.dtype) for each in grads]


def _empty_outputs(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    heads, tokens = query.shape[1:3]
    return query.new_empty(1, tokens, heads, value.shape[-1]), query.new_empty(query.shape[:3], dtype=torch.float32)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.options = inputs[5:]


def _differentiate(backward: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *saved, sinks, bounds = ctx.saved_tensors
    by_sink = sink_gradient(grad, saved[3], saved[4], sinks) if ctx.needs_input_grad[3] else None
    return (*backward(grad, saved, bounds, *ctx.options), by_sink, None, None, None, None)


class _InTiles(torch.autograd.Function):
    """Outside a compiled block there is no operator, so the planner sees each tile's memory and work."""

    forward = staticmethod(_forward)
    setup_context = staticmethod(_remember)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return _differentiate(_backward, ctx, grads[0])


_operator = torch.library.custom_op("hf_fsdp2::packed_attention", _forward, mutates_args=())
_backward_operator = torch.library.custom_op("hf_fsdp2::packed_attention_backward", _backward, mutates_args=())
_operator.register_fake(_empty_outputs)
_backward_operator.register_fake(lambda grad, saved, *_: [each.new_empty(each.shape) for each in saved[:3]])
_operator.register_autograd(lambda ctx, grad, _: _differentiate(_backward_operator, ctx, grad), setup_context=_remember)
