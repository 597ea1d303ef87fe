"""Dealing one step's examples into micro-batches of equal cost."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from math import ceil, inf

Round = list[list[int]]
"""One micro-batch for each rank, as positions in the step. Ranks wait for each other after every round."""
_Bin = tuple[float, int, int, int]
"""Two values that rank a micro-batch, its place, and its tokens."""
_NO_BIN: _Bin = (inf, 0, 0, 0)


def deal(lengths: Sequence[int], costs: Sequence[float], ranks: int, budget: int | None) -> list[Round]:
    """As few rounds as we can find, with at most `budget` tokens in a micro-batch. None packs nothing.

    Every rank works out the same answer. A micro-batch may be empty.
    """
    order = sorted(range(len(lengths)), key=lambda index: -costs[index])
    bins = [[index] for index in order] if budget is None else _pack(order, lengths, costs, ranks, budget)
    bins += [[] for _ in range(-len(bins) % ranks)]
    # A round takes as long as its dearest micro-batch, so like goes with like.
    bins.sort(key=lambda members: -sum(costs[index] for index in members))
    return [[sorted(members) for members in bins[start : start + ranks]] for start in range(0, len(bins), ranks)]


def busy_and_elapsed(rounds: list[Round], costs: Sequence[float]) -> tuple[float, float]:
    """The mean cost of a rank's share, and the cost that the step lasts."""
    loads = [[sum(costs[index] for index in members) for members in round_] for round_ in rounds]
    return sum(sum(load) / len(load) for load in loads), sum(max(load) for load in loads)


def _pack(order: list[int], lengths: Sequence[int], costs: Sequence[float], ranks: int, budget: int) -> list[list[int]]:
    if max(lengths, default=0) > budget:
        raise ValueError(f"an example of {max(lengths)} tokens is over the budget of {budget}")
    fewest = ceil(sum(lengths) / (budget * ranks))
    if (even := _spread(order, lengths, costs, fewest * ranks, budget)) is not None:
        return even
    tight = _first_fit(lengths, budget)
    return _spread(order, lengths, costs, ceil(len(tight) / ranks) * ranks, budget) or tight


class _OpenBins:
    """Finds the first in rank of the bins that have room for an example, in logarithmic time.

    A bin is filed under the longest of `lengths` that it has room for. A tree over those holds the first bin of
    each run of them.
    """

    def __init__(self, lengths: Sequence[int], budget: int, count: int) -> None:
        self._lengths, self._budget = sorted(set(lengths)), budget
        self._leaves = 1 << len(self._lengths).bit_length()
        self._heaps: list[list[_Bin]] = [[] for _ in range(self._leaves)]
        self._tree = [_NO_BIN] * (2 * self._leaves)
        self._heaps[-1] = [(0, 0, place, 0) for place in range(count)]
        self._renew(self._leaves - 1)

    def take(self, length: int) -> _Bin | None:
        first = self._tree[1]
        if first[-1] + length > self._budget:
            node = self._leaves + bisect_right(self._lengths, length)
            first = self._tree[node]
            while node > 1:
                if not node % 2:
                    first = min(first, self._tree[node + 1])
                node //= 2
        if first is _NO_BIN:
            return None
        heapq.heappop(self._heaps[leaf := self._leaf_of(first)])
        self._renew(leaf)
        return first

    def put(self, bin_: _Bin) -> None:
        heapq.heappush(self._heaps[leaf := self._leaf_of(bin_)], bin_)
        self._renew(leaf)

    def _leaf_of(self, bin_: _Bin) -> int:
        fitting = bisect_right(self._lengths, self._budget - bin_[-1])
        return self._leaves - 1 if fitting == len(self._lengths) else fitting

    def _renew(self, leaf: int) -> None:
        tree, node = self._tree, self._leaves + leaf
        first = self._heaps[leaf][0] if self._heaps[leaf] else _NO_BIN
        while node and tree[node] is not first:
            tree[node] = first
            if (sibling := tree[node ^ 1]) < first:
                first = sibling
            node //= 2


def _spread(
    order: list[int], lengths: Sequence[int], costs: Sequence[float], count: int, budget: int
) -> list[list[int]] | None:
    """Each example, dearest first, goes to the cheapest micro-batch with room for it."""
    bins: list[list[int]] = [[] for _ in range(count)]
    open_bins = _OpenBins(lengths, budget, count)
    for index in order:
        if (found := open_bins.take(lengths[index])) is None:
            return None
        cost, _, place, tokens = found
        bins[place].append(index)
        open_bins.put((cost + costs[index], tokens + lengths[index], place, tokens + lengths[index]))
    return bins


def _first_fit(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Each example, longest first, goes to the first micro-batch with room for it."""
    bins: list[list[int]] = [[] for _ in lengths]
    open_bins = _OpenBins(lengths, budget, len(bins))
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        found = open_bins.take(lengths[index])
        assert found is not None
        _, _, place, tokens = found
        bins[place].append(index)
        open_bins.put((0, 0, place, tokens + lengths[index]))
    return [members for members in bins if members]
