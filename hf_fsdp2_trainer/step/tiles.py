"""Where attention needs a mask, it takes a few queries at a time, so that no mask is `[tokens, tokens]`."""

from typing import NamedTuple

import torch
from torch import Tensor

TILE_TOKENS = 512


class Tile(NamedTuple):
    queries: slice
    keys: slice
    mask: Tensor | None
    """To add to the scores. None is causal."""


def tiles_of(query: Tensor, window: int | None, *, always: bool = False, offset: int = 0) -> list[Tile]:
    """For one example, which starts at `offset`. Unless `always`, one that needs no mask is one tile."""
    length = query.shape[2]
    reach = min(window or length, length) - 1
    if reach == length - 1 and not (always and length > TILE_TOKENS):
        return [Tile(slice(offset, offset + length), slice(offset, offset + length), None)]
    rows = min(TILE_TOKENS, length)
    seen = torch.ones(rows, reach + rows, dtype=torch.bool, device=query.device).triu_().tril_(reach)
    band = query.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
    tiles = []
    for start in range(0, length, rows):
        first, end = max(0, start - reach), min(start + rows, length)
        mask = band[: end - start, reach - (start - first) : reach + end - start]
        tiles.append(Tile(slice(offset + start, offset + end), slice(offset + first, offset + end), mask))
    return tiles
