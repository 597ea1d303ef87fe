"""Experts as grouped matrix products: tokens are sorted by expert, computed, and summed back into their places."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from ..models.experts import LLAMA4_EXPERTS, ExpertLayer, expert_layers
from ..runtime.errors import UserError
from .blocks import wrap_forward


def apply_grouped_experts(model: nn.Module, blocks: list[nn.Module]) -> None:
    layers = expert_layers(model)
    for name, layer in layers.items():
        if any(inner is not layer.module and inner in blocks for inner in layer.module.modules()):
            raise UserError(
                f"sharding.blocks would shard {name} apart from its adapters.\nName the layer that holds the experts."
            )
    wrap_forward([layer.module for layer in layers.values()], lambda *_: _grouped)
    dense = [name for name, layer in layers.items() if type(layer.base).__name__ == LLAMA4_EXPERTS]
    wrap_forward([model.get_submodule(name.rpartition(".")[0]) for name in dense], lambda *_: _sparse_llama4)


class SortedTokens:
    """One row for each choice of an expert by a token, in the order of the experts. Nothing waits for the device."""

    def __init__(self, chosen: Tensor, experts: int, kept: int | None = None) -> None:
        """`chosen` is `[tokens, experts for each]`. If only so many choices are `kept`, the others are `experts`."""
        ids, order = chosen.flatten().sort(stable=True)
        self._order = order if kept is None else order[:kept].clone()
        self.counts = torch.searchsorted(ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)).diff()
        self._tokens = (self._order // chosen.shape[1]).int()
        self._starts: Tensor | None = None
        if kept is None:
            self._places = order.scatter(0, order, torch.arange(ids.shape[0], device=ids.device)).view(chosen.shape)
        else:
            tokens, self._places = self._tokens.sort(stable=True)
            self._starts = torch.searchsorted(tokens, torch.arange(len(chosen), dtype=tokens.dtype, device=ids.device))

    def rows(self, hidden: Tensor) -> Tensor:
        return _Spread.apply(hidden, self._tokens, self._places, self._starts)

    def weights(self, of_choices: Tensor) -> Tensor:
        return of_choices.flatten().index_select(0, self._order)

    def summed(self, rows: Tensor) -> Tensor:
        """Each token's rows, added up."""
        return _Collect.apply(rows, self._tokens, self._places, self._starts)


def _grouped(self: nn.Module, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    layer = ExpertLayer(self)
    tokens = SortedTokens(chosen, layer.count)
    return tokens.summed(layer.compute(tokens.rows(hidden), tokens.counts, tokens.weights(weights))).to(hidden.dtype)


def _sparse_llama4(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """transformers sends every token through every expert, with a weight of 0 for those that it did not choose."""
    hidden = hidden.flatten(0, -2)
    scores, logits = self.router(hidden)
    weights, chosen = scores.topk(self.top_k)
    return self.shared_expert(hidden) + self.experts(hidden, chosen, weights), logits


def _sum_rows(rows: Tensor, places: Tensor, starts: Tensor | None) -> Tensor:
    """In fp32 and in a fixed order, which `index_add` is not on a GPU, and with no copy of the rows.

    `places` has a row for each token or, where their counts differ, a run for each from its place in `starts`.
    """
    if starts is not None and not rows.numel():
        return rows.new_zeros(len(starts), rows.shape[1])
    if torch.compiler.is_compiling() or not rows.numel():
        return rows[places].sum(1, dtype=rows.dtype)
    return embedding_bag(places, rows.detach().contiguous(), starts, mode="sum").to(rows.dtype)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, places: Tensor, starts: Tensor | None) -> Tensor:
        ctx.save_for_backward(places, starts)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return _sum_rows(grad, *ctx.saved_tensors), None, None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor, starts: Tensor | None) -> Tensor:
        ctx.tokens = tokens  # not saved, or a checkpointed block would be computed again as far as this
        return _sum_rows(rows, places, starts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return grad.index_select(0, ctx.tokens), None, None, None
