"""Activation checkpointing and compilation of a block.

A block is given a subclass of its own class, as `fully_shard` does, and no wrapper module. So parameters
keep their names, and the blocks of one class share one compiled function.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


def rewrite_blocks(
    blocks: Iterable[nn.Module], mode: str, compile_options: dict[str, Any] | None, autocast: str | None
) -> None:
    """`mode` is `sharding.activation_checkpointing`; `compile_options` go to `torch.compile`.

    `autocast` is a device type, for blocks that need it even when the root's `forward` is bypassed.
    """
    if mode == "none" and compile_options is None and autocast is None:
        return
    subclasses: dict[type, type] = {}
    for block in blocks:
        own = type(block)
        if own not in subclasses:
            forward = own.forward if mode == "none" else _recomputed(own.forward, mode, _width(block))
            if compile_options is not None:
                forward = _compiled(forward, own.forward, compile_options)
            if autocast is not None:
                forward = _under_autocast(forward, autocast)
            subclasses[own] = type(own.__name__, (own,), {"forward": forward, "__module__": own.__module__})
        block.__class__ = subclasses[own]


def _under_autocast(forward: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, torch.bfloat16):
            return forward(*args, **kwargs)

    return run


def _width(block: nn.Module) -> int:
    """The size of the hidden state: what most of a block's matrices have as one side."""
    sides = [side for weight in block.parameters() if weight.ndim == 2 for side in weight.shape]
    norms = [len(weight) for weight in block.parameters() if weight.ndim == 1]
    return max(sides or [0], key=lambda side: (side in norms, sides.count(side)))


def _recomputed(forward: Callable[..., Any], mode: str, width: int) -> Callable[..., Any]:
    options: dict[str, Any] = {"use_reentrant": False}
    if mode == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _selective(width))

    @functools.wraps(forward)
    def recomputed(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A second pass would add to a cache again.
        if not torch.is_grad_enabled() or kwargs.get("cache") is not None:
            return forward(self, *args, **kwargs)
        return checkpoint(functools.partial(forward, self, **kwargs), *args, **options)

    return recomputed


def _selective(width: int) -> Callable[..., CheckpointPolicy]:
    """Keep attention and its projections: dear to compute and narrow. The wide MLP is computed again."""
    products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if op in products:
            inputs, outputs = args[-1].shape
            keep = outputs <= inputs <= 2 * width
        else:
            keep = "attention" in str(op) or "varlen_attn" in str(op)
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return policy


def _compiled(forward: Callable[..., Any], eager: Callable[..., Any], options: dict[str, Any]) -> Any:
    # Without this, a block under recomputation is left uncompiled in silence.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    compiled = torch.compile(forward, **options)

    @functools.wraps(eager)
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # evaluation and generation would each need graphs of their own
            return eager(self, *args, **kwargs)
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
