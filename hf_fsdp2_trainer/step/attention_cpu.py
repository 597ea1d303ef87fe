"""Packed attention on CPU as one operator, so that there, as on a GPU, a compiled block has one graph."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def window_mask(query: Tensor, window: int | None) -> Tensor | None:
    length = query.shape[2]
    if not window or length <= window:
        return None
    seen = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    return query.new_zeros(length, length).masked_fill(~seen, -torch.inf)


def _spans(bounds: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(bounds.tolist())]


@torch.library.custom_op("hf_fsdp2::packed_attention", mutates_args=())
def attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor]:
    output, sums = _outputs(query, key, value, bounds, scale, window)
    for span in _spans(bounds):
        q, k, v = (tensor[:, :, span] for tensor in (query, key, value))
        mask = window_mask(q, window)
        attended, sums[:, :, span] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, mask is None, attn_mask=mask, scale=scale
        )
        output[:, span] = attended.transpose(1, 2)
    return output, sums


@attend_on_cpu.register_fake
def _outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.transpose(1, 2).shape), query.new_empty(query.shape[:3], dtype=torch.float32)


@torch.library.custom_op("hf_fsdp2::packed_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, saved: list[Tensor], bounds: Tensor, scale: float | None, window: int | None
) -> list[Tensor]:
    query, key, value, output, sums = saved
    grads = _gradients(grad, saved)
    for span in _spans(bounds):
        pieces = [t[:, :, span] for t in (grad.transpose(1, 2), query, key, value, output.transpose(1, 2), sums)]
        mask = window_mask(pieces[1], window)
        parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *pieces, 0.0, mask is None, attn_mask=mask, scale=scale
        )
        for whole, part in zip(grads, parts, strict=True):
            whole[:, :, span] = part
    return grads


@_backward.register_fake
def _gradients(grad: Tensor, saved: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in saved[:3]]


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    *saved, bounds = ctx.saved_tensors
    return (*_backward(grad, saved, bounds, *ctx.options), None, None, None)


attend_on_cpu.register_autograd(_differentiate, setup_context=_remember)
