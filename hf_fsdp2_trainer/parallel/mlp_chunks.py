"""A block's MLP, on a few tokens at a time. Only one chunk's wide activations ever exist."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..models.experts import expert_layers
from ..models.parts import part_of_module
from ..models.routers import wants_router_logits
from ..runtime.errors import UserError
from .blocks import Forward, wrap_forward
from .context import shares

_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp")


def apply_mlp_chunks(model: nn.Module, blocks: list[nn.Module], tokens: int, *, packed: bool = False) -> None:
    problem = why_not_chunkable(model, blocks)
    if wants_router_logits(model) and not packed:  # our own step joins them
        problem = problem or "its output_router_logits would be those of single chunks"
    if problem:
        raise UserError(f"sharding.mlp_chunk_tokens can't be used with this model: {problem}.\nSet it to null.")
    # The ranks of an expert group would exchange unequal numbers of chunks. They cut the tokens that arrive instead.
    mlps = [mlp for mlp in _mlps(model, blocks) if not any(each.is_divided for each in expert_layers(mlp).values())]
    wrap_forward(mlps, lambda forward, mlp: _in_chunks(forward, tokens, has_experts=bool(expert_layers(mlp))))
    experts = [layer.module for mlp in mlps for layer in expert_layers(mlp).values()]
    wrap_forward(experts, lambda forward, _: _experts_in_chunks(forward, tokens))


def _mlps(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Those of the language model."""
    named = {block: name for name, block in model.named_modules()}
    own = [block for block in blocks if part_of_module(model, named[block]) == "language"]
    return [child for block in own for name, child in block.named_children() if name in _NAMES]


def why_not_chunkable(model: nn.Module, blocks: list[nn.Module]) -> str | None:
    if not (mlps := _mlps(model, blocks)):
        return f"its blocks have no module called {' or '.join(_NAMES)}"
    if any(len(inspect.signature(mlp.forward).parameters) != 1 for mlp in mlps):
        return "its MLP takes more than the hidden states"
    if any(isinstance(module, nn.Conv1d | nn.Conv2d) for mlp in mlps for module in mlp.modules()):
        return "its MLP has a convolution, which mixes tokens"
    return None


def _in_chunks(forward: Forward, tokens: int, *, has_experts: bool) -> Forward:
    @functools.wraps(forward)
    def in_chunks(self: nn.Module, hidden: Tensor) -> Any:
        run, row = functools.partial(forward, self), hidden.flatten(0, -2)[None]
        if torch.compiler.is_compiling():
            if has_experts:
                return run(hidden)
            outputs = [checkpoint(run, each, use_reentrant=False) for each in row.split(_few(row.shape[1], tokens), 1)]
        elif torch.is_grad_enabled():
            outputs = _checkpoint_each(run, [(chunk,) for chunk in row.split(tokens, 1)])
        else:
            outputs = [run(chunk) for chunk in row.split(tokens, 1)]
        if isinstance(outputs[0], Tensor):
            return torch.cat(outputs, -2).view_as(hidden)
        first, *scores = (torch.cat(parts, -2) for parts in zip(*outputs, strict=True))  # a router's, for each token
        return first.view_as(hidden), *scores

    return in_chunks


def _experts_in_chunks(forward: Forward, tokens: int) -> Forward:
    """When compiled, only the experts run in chunks: what hooks note of the router can't leave two checkpoints."""

    @functools.wraps(forward)
    def in_chunks(self: nn.Module, *inputs: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return forward(self, *inputs)
        run, sizes = functools.partial(forward, self), _few(inputs[0].shape[0], tokens)
        chunks = zip(*(each.split(sizes) for each in inputs), strict=True)
        return torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in chunks])

    return in_chunks


def run_in_chunks(run: Forward, inputs: list[Tensor], tokens: int) -> Tensor:
    """Not compiled. Each of `inputs` has a row for each token."""
    chunks = list(zip(*(each.split(tokens) for each in inputs), strict=True))
    return torch.cat(_checkpoint_each(run, chunks) if torch.is_grad_enabled() else [run(*chunk) for chunk in chunks])


def _few(total: int, tokens: int) -> list[int]:
    """The sizes of compiled chunks. Each count is a graph, so it is a power of two."""
    count = 1
    while count * tokens < total:
        count *= 2
    return shares(total, count)


def _checkpoint_each(run: Forward, chunks: list[tuple[Tensor, ...]]) -> list[Any]:
    """Every chunk is saved before the first one runs.

    A checkpointed block is computed again only as far as the last tensor that it saved. So that pass stops short
    of the MLP, which runs twice in all, as it does without chunks, and not three times.
    """
    anchor = chunks[0][0].new_empty(0).requires_grad_()
    holders = [_Holder.apply(anchor, *(each.detach() for each in chunk)) for chunk in chunks]
    learning = [each.requires_grad for each in chunks[0]]
    # `checkpoint` saves no tensor that is in a list, and still finds the device whose random state it must keep.
    return [
        checkpoint(functools.partial(_run_held, run, [chunk], learning), [holder], use_reentrant=False)
        for chunk, holder in zip(chunks, holders, strict=True)
    ]


class _Holder(torch.autograd.Function):
    """Saves tensors as any operation would, through activation checkpointing or offload. It is in no graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *chunk: Tensor) -> Tensor:
        ctx.save_for_backward(*chunk)
        return anchor.clone()


def _run_held(run: Forward, fresh: list[tuple[Tensor, ...]], learning: list[bool], holder: list[Any]) -> Any:
    """The forward pass takes the chunk out of `fresh`. The backward pass gets it from its holder."""
    if fresh:
        return run(*fresh.pop())
    held = zip(holder[0].grad_fn.saved_tensors, learning, strict=True)
    return run(*(each.detach().requires_grad_(learns) for each, learns in held))
