"""The linear attention of Qwen3.5 and Qwen3-Next on a packed row (Yang et al., 2024, "Gated Delta Networks").

transformers keeps packed examples apart only with the kernels of flash-linear-attention. Without them, this takes the
place of its loop: the projections run once on the row, and the examples' chunks go through the recurrence side by side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad, softplus, threshold
from transformers.activations import ACT2FN
from transformers.utils.import_utils import is_flash_linear_attention_available

from ..data.batch.prefixes import SharedPrefixes
from .example_groups import take_tokens

_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
GPU_CHUNK, CPU_CHUNK = 64, 32
"""Tokens. Shorter chunks take less arithmetic, and more steps one after another."""
_NEGLIGIBLE = -30.0
"""A decay below `exp` of this, 1e-13, is 0. Products of such numbers are subnormal, which a CPU is very slow at."""


def has_packed_form(layer: nn.Module, device: torch.device) -> bool:
    own_kernels = device.type == "cuda" and is_flash_linear_attention_available()
    return type(layer).__name__ in _CLASSES and not own_kernels


@dataclass(frozen=True)
class ChunkPlaces:
    """Three orders of a row's tokens: the model's, one with zeros before each example, and chunks.

    The chunks are every example's first, then every second one, and so on, with the longest example first.
    """

    chunk: int
    counts: list[int]
    """How many examples have a first chunk, a second one, and so on."""
    spaced: Tensor
    """For each place in the row with zeros, a token of the model's row, or the count of them for a zero."""
    convolved: Tensor
    """For each place in the chunks, its place in the convolution of that row."""
    sources: Tensor
    """For each place in the chunks, a token of the model's row. An example's last token fills its last chunk."""
    results: Tensor
    """For each token of the model's row, its place in the chunks."""

    @classmethod
    def of(
        cls, lengths: Sequence[int], prefixes: SharedPrefixes | None, device: torch.device, kernel: int, chunk: int
    ) -> Self:
        sizes, gap = np.array(lengths), kernel - 1
        starts, owners = sizes.cumsum() - sizes, np.arange(len(sizes)).repeat(sizes)
        tokens = np.arange(len(owners))
        order = np.argsort(-sizes, kind="stable")
        steps, ranks = np.nonzero(np.arange(0, sizes.max(), chunk)[:, None] < sizes[order])
        examples = order[ranks, None]
        within = steps[:, None] * chunk + np.arange(chunk)
        sources = (starts[examples] + np.minimum(within, sizes[examples] - 1)).ravel()
        real = np.flatnonzero(within < sizes[examples])
        results = real[np.argsort(sources[real])]
        spaced = np.full(len(tokens) + gap * len(sizes), -1)
        spaced[tokens + gap * (owners + 1)] = tokens
        convolved = sources + gap * owners[sources]
        places = [torch.from_numpy(each.astype(np.int64)) for each in (spaced, convolved, sources, results)]
        if prefixes is None:
            places[0] = places[0] % (len(tokens) + 1)
        else:
            places[0] = pad(prefixes.spread, (0, 1), value=len(prefixes.kept))[places[0]]
            places[2:] = prefixes.spread[places[2]], places[3][prefixes.kept]
        return cls(chunk, np.bincount(steps).tolist(), *(each.to(device, non_blocking=True) for each in places))


def delta_net(layer: Any, hidden: Tensor, places: ChunkPlaces) -> Tensor:
    """What `layer` gives each example of the `[1, tokens, width]` row."""
    mixed, gate, rates, decays = _projections(layer, hidden)
    spaced = take_tokens(pad(mixed, (0, 0, 0, 1)), places.spaced)
    # With the channels last, as they lie, so that nothing is transposed.
    mixed = conv2d(spaced.mT[:, :, None], layer.conv1d.weight[:, :, None], layer.conv1d.bias, groups=mixed.shape[-1])
    mixed = ACT2FN[layer.activation](take_tokens(mixed[:, :, 0].mT, places.convolved))
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    decays = -layer.A_log.float().exp() * softplus(decays.float() + layer.dt_bias)
    rates, decays = (take_tokens(each, places.sources) for each in (rates.sigmoid(), decays))
    query, key = (_unit(_by_head(each, layer.num_k_heads, places.chunk)) for each in (query, key))
    value, rates, decays = (_by_head(each, layer.num_v_heads, places.chunk) for each in (value, rates, decays))
    with torch.autocast(hidden.device.type, enabled=False):
        output = _delta_rule(query, key, value, rates[..., 0], decays[..., 0], places.counts)
    output = (output * layer.head_k_dim**-0.5).to(hidden.dtype).transpose(1, 2).reshape(1, -1, layer.value_dim)
    output = take_tokens(output, places.results).view(-1, layer.head_v_dim)
    return layer.out_proj(layer.norm(output, gate.reshape_as(output)).view(1, -1, layer.value_dim))


def _projections(layer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values side by side; the output's gate; and the raw learning rates and decays."""
    if hasattr(layer, "in_proj_qkv"):
        return tuple(getattr(layer, f"in_proj_{name}")(hidden) for name in ("qkv", "z", "b", "a"))
    *mixed, gate, rates, decays = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
    )
    return torch.cat([each.flatten(2) for each in mixed], dim=-1), gate, rates, decays


def _by_head(tensor: Tensor, heads: int, chunk: int) -> Tensor:
    """`[chunks, heads, chunk, width]`, in fp32."""
    return tensor[0].unflatten(0, (-1, chunk)).unflatten(2, (heads, -1)).transpose(1, 2).contiguous().float()


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _decay(logarithm: Tensor) -> Tensor:
    return threshold(logarithm, _NEGLIGIBLE, -torch.inf).exp()


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, rates: Tensor, decays: Tensor, counts: list[int]) -> Tensor:
    """At each token the state decays, and moves towards giving that token's value for its key."""
    heads, total = value.shape[1], decays.cumsum(-1)
    similar, scores = key @ key.mT, query @ key.mT
    if (sharing := heads // key.shape[1]) > 1:
        query, key, similar, scores = (each.repeat_interleave(sharing, 1) for each in (query, key, similar, scores))
    ahead = total.new_full(scores.shape[-2:], -torch.inf).triu_(1)
    between = _decay(total[..., :, None] - total[..., None, :] + ahead)
    # What each token writes depends on what those before it in the chunk wrote. The decays factor out of that system.
    system = similar * rates[..., None]
    solved = torch.linalg.solve_triangular(system, rates.diag_embed(), upper=False, unitriangular=True) * between
    from_start, to_end = _decay(total)[..., None], _decay(total[..., -1:] - total)[..., None]
    tensors = query * from_start, key * from_start, key * to_end, value, solved, scores * between, from_start[:, :, -1:]
    steps = zip(*(each.flatten(0, 1).split([count * heads for count in counts]) for each in tensors), strict=True)
    outputs: list[Tensor] = []
    state = None
    for later, (q, reading, writing, v, solve, score, kept) in zip([*counts[1:], 0], steps, strict=True):
        written = solve @ (v if state is None else torch.baddbmm(v, reading, state, alpha=-1))
        outputs.append(score @ written if state is None else torch.baddbmm(score @ written, q, state))
        if rows := later * heads:  # the examples that go on
            state = writing[:rows].mT @ written[:rows] + (0 if state is None else state[:rows] * kept[:rows])
    return torch.cat(outputs).view_as(value)
