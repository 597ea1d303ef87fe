"""Expert parallelism (Lepikhin et al., 2020), with no capacity and so no dropped token.

Each rank of a group has a run of every layer's experts. A token travels once to each rank that has any of its
experts, and comes back as their weighted sum. The ranks keep their own examples, and FSDP shards a rank's experts
across the groups. Adapters are small, and stay sharded over all ranks: each computes with its own experts' rows.

The host waits for the device twice in a layer, since it must know how many tokens and rows there are.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import parallelize_module

from ..models.experts import ExpertLayer, expert_layers
from ..models.names import unwrap
from ..models.parts import part_of_module
from ..runtime.errors import UserError
from .blocks import Forward, wrap_forward
from .context import ContextGroup, choices, divisors, shares
from .grouped_experts import SortedTokens
from .layout import Layout
from .mlp_chunks import run_in_chunks
from .split_weights import Split

_assumed = SimpleNamespace(load=None)


@contextmanager
def assuming_load(load: int) -> Iterator[None]:
    """For fake tensors, which have no routing.

    Every token goes to as many ranks as it can, and this rank's experts get `load` times an even share of the choices.
    """
    _assumed.load = load
    try:
        yield
    finally:
        _assumed.load = None


def apply_expert_parallel(model: nn.Module, layout: Layout, *, chunk_tokens: int | None) -> None:
    layers, group = _divisible(model), layout.expert
    if not layers:
        name = getattr(getattr(unwrap(model), "config", None), "model_type", None) or type(unwrap(model)).__name__
        raise UserError(
            f"sharding.expert_parallel can't divide this {name} model: it has no experts in transformers' experts "
            "interface.\nSet it to 1."
        )
    for layer in layers:
        if layer.count % group.size:
            sizes = [size for size in expert_group_sizes(model) if layout.shards % size == 0]
            raise UserError(
                f"sharding.expert_parallel={group.size} does not divide the model's {layer.count} experts.\n"
                f"Set it to {choices(sizes)}."
            )
        own = layer.base.named_parameters(recurse=False)
        stacked = [name for name, weight in own if weight.ndim > 1 and len(weight) == layer.count]
        parallelize_module(layer.base, layout.axes["expert"].mesh, Split(dict.fromkeys(stacked, 0)))
    wrap_forward([layer.module for layer in layers], lambda *_: _travelling(group, chunk_tokens))


def expert_group_sizes(model: nn.Module) -> list[int]:
    """Those that the model's experts can be divided among."""
    return divisors(math.gcd(*(layer.count for layer in _divisible(model))) or 1)


def _divisible(model: nn.Module) -> list[ExpertLayer]:
    return [layer for name, layer in expert_layers(model).items() if part_of_module(model, name) == "language"]


def _travelling(group: ContextGroup, chunk_tokens: int | None) -> Forward:
    def forward(self: nn.Module, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        layer, places = ExpertLayer(self), torch.arange(group.size, device=hidden.device)
        goes = (chosen[..., None] // (layer.count // group.size) == places).any(1)
        sent, received = _counts(goes, chosen.shape[1], group)
        tokens = SortedTokens(torch.where(goes, places, group.size), group.size, kept=sum(sent))
        routes = torch.cat([chosen.float(), weights.float()], 1)  # as one tensor, which spares an exchange
        arrived = [group.exchange(tokens.rows(each), sent, received) for each in (hidden, routes)]
        run = functools.partial(_through_own_experts, layer, group)
        sums = run_in_chunks(run, arrived, chunk_tokens) if chunk_tokens else run(*arrived)
        del arrived
        return tokens.summed(group.exchange(sums, received, sent)).to(hidden.dtype)

    return forward


def _counts(goes: Tensor, per_token: int, group: ContextGroup) -> list[list[int]]:
    """How many tokens go to each rank, and how many come from each."""
    sent, ones = goes.sum(0), [1] * group.size
    both = torch.stack([sent, group.exchange(sent, ones, ones)])
    if not _assumed.load:
        return both.tolist()
    return [shares(len(goes) * min(group.size, load * per_token), group.size) for load in (1, _assumed.load)]


def _through_own_experts(layer: ExpertLayer, group: ContextGroup, hidden: Tensor, routes: Tensor) -> Tensor:
    """For each token, the weighted sum of those of its experts that are on this rank."""
    count, (chosen, weights) = layer.count // group.size, routes.chunk(2, 1)
    chosen, per_token = chosen.long() - group.rank * count, chosen.shape[1]
    is_own = (chosen >= 0) & (chosen < count)
    if _assumed.load:
        kept = math.ceil(len(hidden) * min(max(_assumed.load * per_token / group.size, 1), per_token, count))
    else:
        kept = int(is_own.sum())
    tokens = SortedTokens(torch.where(is_own, chosen, count), count, kept=kept)
    return tokens.summed(layer.compute(tokens.rows(hidden), tokens.counts, tokens.weights(weights), group.rank * count))
