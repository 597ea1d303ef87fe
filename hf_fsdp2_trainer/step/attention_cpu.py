"""Packed attention on CPU as one operator, so that there, as on a GPU, a compiled block has one graph."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .tiles import Tile, tiles_of


def _tiles(query: Tensor, bounds: Tensor, window: int | None) -> Iterator[Tile]:
    """Those of every example, by their places in the row."""
    for start, end in pairwise(bounds.tolist()):
        yield from tiles_of(query[:, :, start:end], window, offset=start)


@torch.library.custom_op("hf_fsdp2::packed_attention", mutates_args=())
def attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor]:
    output, sums = _outputs(query, key, value, bounds, scale, window)
    for rows, keys, mask in _tiles(query, bounds, window):
        attended, sums[:, :, rows] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query[:, :, rows], key[:, :, keys], value[:, :, keys], 0.0, mask is None, attn_mask=mask, scale=scale
        )
        output[:, rows] = attended.transpose(1, 2)
    return output, sums


@attend_on_cpu.register_fake
def _outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.transpose(1, 2).shape), query.new_empty(query.shape[:3], dtype=torch.float32)


@torch.library.custom_op("hf_fsdp2::packed_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, saved: list[Tensor], bounds: Tensor, scale: float | None, window: int | None
) -> list[Tensor]:
    query, key, value, output, sums = saved
    grads = [each.zero_() for each in _gradients(grad, saved)]
    tensors = grad.transpose(1, 2), query, key, value, output.transpose(1, 2), sums
    for rows, keys, mask in _tiles(query, bounds, window):
        pieces = [t[:, :, span] for t, span in zip(tensors, (rows, rows, keys, keys, rows, rows), strict=True)]
        parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *pieces, 0.0, mask is None, attn_mask=mask, scale=scale
        )
        for whole, part, span in zip(grads, parts, (rows, keys, keys), strict=True):
            whole[:, :, span] += part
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
