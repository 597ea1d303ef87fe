"""A block keeps its input, and computes the rest again in the backward pass."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from .blocks import Forward, wrap_forward
from .fp8 import has_float8

_LARGEST = torch.ops.aten.max.default  # one number, for which float8 reads a whole weight or input


def apply_activation_checkpointing(blocks: list[nn.Module], mode: str) -> None:
    """`mode` is `full` or `selective`."""
    wrap_forward(blocks, lambda forward, block: _checkpointed(forward, _policy(block, mode)))


def _policy(block: nn.Module, mode: str) -> Callable[..., CheckpointPolicy] | None:
    if mode == "selective":
        return _selective(_width(block), _parts(block))
    return _only_largest if has_float8(block) else None


def _width(block: nn.Module) -> int:
    """The size of the hidden state: what most of a block's matrices have as one side."""
    sides = [side for weight in block.parameters() if weight.ndim == 2 for side in weight.shape]
    norms = [len(weight) for weight in block.parameters() if weight.ndim == 1]
    return max(sides or [0], key=lambda side: (side in norms, sides.count(side)))


def _parts(block: nn.Module) -> int:
    """Among how many ranks tensor parallelism has split the block's linear layers."""
    weights = [layer.weight for layer in block.modules() if isinstance(layer, nn.Linear)]
    return max((weight.device_mesh.size() for weight in weights if isinstance(weight, DTensor)), default=1)


def _checkpointed(forward: Forward, policy: Callable[..., CheckpointPolicy] | None) -> Forward:
    options: dict[str, Any] = {"use_reentrant": False}
    if policy:
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, policy)
        # What a policy keeps is not offloaded. Newer versions of torch warn unless they are told so.
        if "respect_saved_tensors_hooks" in inspect.signature(checkpoint).parameters:
            options["respect_saved_tensors_hooks"] = False

    @functools.wraps(forward)
    def checkpointed(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A second pass would add to a cache again.
        if not torch.is_grad_enabled() or kwargs.get("cache") is not None:
            return forward(self, *args, **kwargs)
        if any(isinstance(each, torch.Tensor) for each in args):
            return checkpoint(functools.partial(forward, self, **kwargs), *args, **options)
        # `checkpoint` sees only positional tensors. They tell it which GPU's random state to keep for dropout, and
        # they are what activation offload moves.
        tensors = {name: value for name, value in kwargs.items() if isinstance(value, torch.Tensor)}
        others = {name: value for name, value in kwargs.items() if name not in tensors}
        run = functools.partial(forward, self, *args, **others)
        return checkpoint(functools.partial(_by_keyword, run, list(tensors)), *tensors.values(), **options)

    return checkpointed


def _by_keyword(run: Forward, names: list[str], *tensors: torch.Tensor) -> Any:
    return run(**dict(zip(names, tensors, strict=True)))


def _only_largest(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if op is _LARGEST else CheckpointPolicy.PREFER_RECOMPUTE


def _selective(width: int, parts: int) -> Callable[..., CheckpointPolicy]:
    """Keep attention and its projections: dear to compute and narrow. The wide MLP is computed again.

    So is the last projection of attention in several `parts`, whose output has all tokens and the whole width.
    """
    products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten._scaled_mm.default)

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if op in products:
            inputs, outputs = args[2 if op is torch.ops.aten.addmm.default else 1].shape
            keep = outputs * parts <= inputs <= 2 * width
        else:
            keep = op is _LARGEST or "attention" in str(op) or "varlen_attn" in str(op)
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return policy
