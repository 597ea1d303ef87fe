"""`torch.compile`, block by block."""

import functools
from typing import Any

import torch
from torch import nn

from .blocks import Forward, wrap_forward


def apply_compile(blocks: list[nn.Module], options: dict[str, Any]) -> None:
    wrap_forward(blocks, lambda forward, _: _compiled(forward, options))


def _compiled(forward: Forward, options: dict[str, Any]) -> Forward:
    # Without this, a block under activation checkpointing is left uncompiled in silence.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    compiled = torch.compile(forward, **options)

    @functools.wraps(forward)
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # evaluation and generation would each need graphs of their own
            return forward(self, *args, **kwargs)
        _mark_lengths((args, kwargs))
        return compiled(self, *args, **kwargs)

    return run


def _mark_lengths(inputs: Any) -> None:
    """Compile for all lengths from the start. The last axis of a float tensor is a width, and stays fixed."""
    for tensor in torch.utils._pytree.tree_leaves(inputs):
        if isinstance(tensor, torch.Tensor):
            for axis in range(tensor.ndim - tensor.is_floating_point()):
                if tensor.shape[axis] > 1:
                    torch._dynamo.maybe_mark_dynamic(tensor, axis)
