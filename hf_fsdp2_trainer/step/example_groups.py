"""A layer that mixes tokens gets whole examples, as a batch. Everything around it runs on the packed row.

Examples of about one length share a call, padded at the end. A causal layer needs no mask for that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..data.batch.prefixes import SharedPrefixes

MOST_PADDING = 1 / 8
"""The share of a group's places that may be padding. Less would take more calls."""


def group_by_length(lengths: Sequence[int]) -> list[list[int]]:
    """Indices into `lengths`, with each group's longest first."""
    groups: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tokens += lengths[index]
        if groups and tokens >= (1 - MOST_PADDING) * (len(groups[-1]) + 1) * lengths[groups[-1][0]]:
            groups[-1].append(index)
        else:
            groups.append([index])
            tokens = lengths[index]
    return groups


def take_tokens(tensor: Tensor, places: Tensor) -> Tensor:
    """Of `[1, tokens, ...]`. As an embedding, since on a GPU its backward pass sums in fp32 and in a fixed order."""
    if not tensor.is_floating_point():
        return tensor.index_select(1, places)
    rows = embedding(places, tensor.reshape(tensor.shape[1], -1))
    return rows.view(1, -1, *tensor.shape[2:])


@dataclass(frozen=True)
class ExampleGroups:
    shapes: list[tuple[int, int]]
    """Each group's examples and padded length."""
    sources: Tensor
    """For each place in the groups, one after another, the token of the model's row that it holds."""
    results: Tensor
    """For each token of the model's row, its place in the groups."""

    @classmethod
    def of(cls, lengths: Sequence[int], prefixes: SharedPrefixes | None, device: torch.device) -> Self:
        starts = np.cumsum([0, *lengths])
        shapes, runs, places, filled = [], [], np.empty(starts[-1], dtype=np.int64), 0
        for group in group_by_length(lengths):
            longest = lengths[group[0]]
            shapes.append((len(group), longest))
            for index in group:
                runs.append(starts[index] + np.arange(longest).clip(max=lengths[index] - 1))
                places[starts[index] : starts[index + 1]] = filled + np.arange(lengths[index])
                filled += longest
        sources, results = torch.from_numpy(np.concatenate(runs).astype(np.int64)), torch.from_numpy(places)
        if prefixes is not None:
            sources, results = prefixes.spread[sources], results[prefixes.kept]
        return cls(shapes, sources.to(device, non_blocking=True), results.to(device, non_blocking=True))

    def run(self, layer: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`layer(*args, **kwargs)`, where each argument of the shape `[1, tokens, ...]` is dealt among the groups."""
        if len(self.shapes) == self.shapes[0][0] == 1:
            return layer(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        outputs = []
        for own in zip(*map(self._dealt, leaves), strict=True):
            own_args, own_kwargs = tree_unflatten(own, structure)
            outputs.append(layer(*own_args, **own_kwargs))
        if isinstance(outputs[0], Tensor):
            return self._joined(outputs)
        if len(outputs[0]) == 2:  # as attention returns: the second is its weights or its state, and is not used
            return self._joined([first for first, _ in outputs]), None
        return tuple(map(self._joined, zip(*outputs, strict=True)))

    def _dealt(self, value: Any) -> list[Any]:
        if not isinstance(value, Tensor) or value.shape[:2] != (1, len(self.results)):
            return [value] * len(self.shapes)
        parts = take_tokens(value, self.sources).squeeze(0).split([count * length for count, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def _joined(self, outputs: Sequence[Tensor]) -> Tensor:
        return take_tokens(torch.cat([output.flatten(0, 1) for output in outputs])[None], self.results)
