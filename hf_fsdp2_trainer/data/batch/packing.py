"""Dealing one step's examples into micro-batches of equal cost."""

import heapq
from collections.abc import Sequence
from math import ceil

Round = list[list[int]]
"""One micro-batch for each rank, as positions in the step. Ranks wait for each other after every round."""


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


def _spread(
    order: list[int], lengths: Sequence[int], costs: Sequence[float], count: int, budget: int
) -> list[list[int]] | None:
    """Each example, dearest first, goes to the cheapest micro-batch with room for it."""
    bins: list[list[int]] = [[] for _ in range(count)]
    heap = [(0.0, 0, place) for place in range(count)]
    for index in order:
        full = []
        while heap and heap[0][1] + lengths[index] > budget:
            full.append(heapq.heappop(heap))
        if not heap:
            return None
        cost, tokens, place = heapq.heappop(heap)
        bins[place].append(index)
        for entry in (*full, (cost + costs[index], tokens + lengths[index], place)):
            heapq.heappush(heap, entry)
    return bins


def _first_fit(lengths: Sequence[int], budget: int) -> list[list[int]]:
    bins: list[list[int]] = []
    room: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = next((place for place, free in enumerate(room) if free >= lengths[index]), len(bins))
        if place == len(bins):
            bins.append([])
            room.append(budget)
        bins[place].append(index)
        room[place] -= lengths[index]
    return bins
