"""Tensor parallelism (Shoeybi et al., 2019) with sequence parallelism (Korthikanti et al., 2022).

Each rank of a group has some of attention's heads and some of the MLP's width. Everywhere else it has a piece of
the tokens, as in a context group: in the embedding, the norms, the residuals, the experts, the head and the loss.
So attention and the MLP begin by gathering the pieces, and end by adding up the ranks' results and cutting them.

A weight that is not split is sharded over all ranks. That adds up its gradient, whether a rank's share of it comes
from a piece of the tokens, as a block's norm's does, or from some of the heads, as `q_norm`'s does.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor.parallel import parallelize_module

from ..models.names import unwrap
from ..runtime.errors import UserError
from .blocks import Forward, wrap_forward
from .context import ContextGroup
from .layout import Layout
from .split_weights import Split, on_parts
from .tensor_plan import tensor_plan

# Not an argument, for the same reasons as attention's row.
_tokens = SimpleNamespace(in_pieces=False)


@contextmanager
def tokens_in_pieces() -> Iterator[None]:
    """The ranks of a group have equal pieces of one row. Activation checkpointing needs this in the backward pass too.

    Outside of it, as in `generate`, they all have the same inputs.
    """
    _tokens.in_pieces = True
    try:
        yield
    finally:
        _tokens.in_pieces = False


def apply_tensor_parallel(model: nn.Module, layout: Layout, *, fp8: bool) -> None:
    plan, group = tensor_plan(model, fp8=fp8), layout.tensor
    plan.check(group.size, layout.shards)

    def split(modules: list[nn.Module], dims: dict[str, int], summed: tuple[str, ...] = ()) -> None:
        for module in modules:
            parallelize_module(module, layout.axes["tensor"].mesh, Split(dims))
        wrap_forward(modules, lambda forward, _: on_parts(forward, tuple(dims), summed, group.size))

    # Of an adapter, the half on the split side is split. The other is small, and linear like the sum.
    split(_linears(plan.columns, "lora_B"), {"weight": 0, "bias": 0})
    split(_linears(plan.rows, "lora_A"), {"weight": 1}, summed=("bias",))
    split([half for half in _halves(plan.rows, "lora_B") if half.bias is not None], {}, summed=("bias",))
    split([module for module in plan.modules if isinstance(getattr(module, "sinks", None), Tensor)], {"sinks": 0})
    split([norm for module in plan.modules for norm in module.modules() if _has_row_for_each_head(norm)], {"weight": 0})
    wrap_forward(plan.modules, lambda forward, _: _gathering(forward, group))
    wrap_forward(plan.rows, lambda forward, _: _summing(forward, group))
    embedding = unwrap(model).get_input_embeddings()  # type: ignore[operator]
    embedding.register_forward_pre_hook(functools.partial(_check_same_inputs, group))


def _has_row_for_each_head(module: nn.Module) -> bool:
    """As Command R+'s `q_norm` does."""
    return "Norm" in type(module).__name__ and any(each.ndim == 2 for each in module.parameters(recurse=False))


def _halves(layers: list[Any], name: str) -> list[Any]:
    return [half for layer in layers for half in getattr(layer, name, {}).values()]


def _linears(layers: list[Any], half: str) -> list[nn.Module]:
    return [getattr(layer, "base_layer", layer) for layer in layers] + _halves(layers, half)


def _gathering(forward: Forward, group: ContextGroup) -> Forward:
    @functools.wraps(forward)
    def gathering(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _tokens.in_pieces:
            return forward(self, *args, **kwargs)
        if args:
            return forward(self, _along_tokens(group.gather, args[0]), *args[1:], **kwargs)
        return forward(self, **kwargs | {"hidden_states": _along_tokens(group.gather, kwargs["hidden_states"])})

    return gathering


def _summing(forward: Forward, group: ContextGroup) -> Forward:
    @functools.wraps(forward)
    def summing(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        share = forward(self, *args, **kwargs)
        return _along_tokens(group.scatter_sum, share) if _tokens.in_pieces else group.sum(share)

    return summing


def _along_tokens(collective: Forward, hidden: Tensor) -> Tensor:
    """`hidden` is one row, with or without an axis for the batch."""
    return collective(hidden.squeeze(0)).unsqueeze(0) if hidden.ndim == 3 else collective(hidden)


def _check_same_inputs(group: ContextGroup, embedding: nn.Module, args: Any) -> None:
    """The sum of results for different tokens would be nonsense, and nothing would show it."""
    if _tokens.in_pieces or not args:
        return
    ids = args[0].flatten()
    own = (ids * torch.arange(1, len(ids) + 1, device=ids.device)).sum() + len(ids)
    extremes = torch.stack([own, -own])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=group.group)
    if extremes.sum():
        raise UserError(
            f"With sharding.tensor_parallel={group.size}, each run of {group.size} ranks computes one result together, "
            "and they were given different tokens.\nGive them the same inputs and, for sampling, the same seed."
        )
