"""Examples in a micro-batch that begin alike, as with a system prompt, need those tokens computed only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

LEAST_SAVING = 0.04
"""Below this share of the tokens, the copies that attention needs cost about as much time and memory as is saved."""


@dataclass(frozen=True)
class SharedPrefixes:
    """Between the full row, which has every example whole, and the short one that the model is given."""

    kept: Tensor
    """For each place in the short row, its place in the full one."""
    spread: Tensor
    """For each place in the full row, the place in the short one that stands for it."""

    @classmethod
    def of_nothing(cls, tokens: int) -> "SharedPrefixes":
        """For a compiled block, which has one graph for rows that share and rows that don't."""
        return cls(torch.arange(tokens), torch.arange(tokens))


def share_prefixes(rows: Sequence[np.ndarray], least_saving: float = LEAST_SAVING) -> SharedPrefixes | None:
    """None if there is too little to gain."""
    starts = [0, *accumulate(map(len, rows))]
    source = np.arange(starts[-1])
    # In sorted order, a row has its longest common start with its neighbour.
    for before, row in pairwise(sorted(range(len(rows)), key=lambda index: rows[index].tobytes())):
        count = _common(rows[before], rows[row])
        source[starts[row] : starts[row] + count] = source[starts[before] : starts[before] + count]
    kept, spread = np.unique(source, return_inverse=True)
    if len(kept) > (1 - least_saving) * len(source):
        return None
    return SharedPrefixes(torch.from_numpy(kept), torch.from_numpy(spread))


def _common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
