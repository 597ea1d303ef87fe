"""The ranks that share the tokens of one micro-batch, and their collectives. All are differentiable."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional


def divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]


def choices(values: Sequence[int]) -> str:
    """For a message: `1, 2 or 4`."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def shares(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one. None is larger than the first."""
    ends = [(total * part + parts - 1) // parts for part in range(1, parts)]
    return [end - start for start, end in pairwise([0, *ends, total])]


@dataclass(frozen=True)
class ContextGroup:
    """Neighbouring ranks, so that a group stays inside a node where it can. The default is a rank on its own."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, size: int, stride: int = 1) -> Self:
        """With a `stride`, its ranks are that far apart. Collective."""
        if size == 1:
            return cls()
        return cls(size, dist.get_rank() // stride % size, _subgroup(dist.group.WORLD, size, stride))

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the group, on each of its ranks. A loss that each then works out alike must be divided by `size`."""
        return _Sum.apply(tensor, self.group) if self.size > 1 else tensor

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """All-to-all. `sent` counts the rows for each rank in turn, and `received` those from each."""
        assert self.group is not None
        if torch.compiler.is_compiling():  # the one that the compiler knows, and keeps in order
            return functional.all_to_all_single_autograd(rows.contiguous(), list(received), list(sent), self.group)
        return _Exchange.apply(rows, list(sent), list(received), self.group)

    def gather(self, rows: Tensor) -> Tensor:
        """All-gather. Every rank has as many rows."""
        assert self.group is not None
        if torch.compiler.is_compiling():
            return functional.all_gather_single_autograd(rows.contiguous(), 0, self.group)
        return _Gather.apply(rows, self.group)

    def scatter_sum(self, rows: Tensor) -> Tensor:
        """Reduce-scatter: this rank's equal share of the rows, summed over the group."""
        assert self.group is not None
        if torch.compiler.is_compiling():
            return functional.reduce_scatter_single_autograd(rows.contiguous(), "sum", 0, self.group)
        return _ScatterSum.apply(rows, self.group)


ALONE = ContextGroup()


@functools.lru_cache(maxsize=8)  # each new group would keep a communicator, and its buffers, for good
def _subgroup(world: Any, size: int, stride: int) -> dist.ProcessGroup:
    """A group of its own even if it has all ranks: an exchange must not queue behind FSDP's prefetching."""
    members = torch.arange(dist.get_world_size()).view(-1, size, stride).transpose(1, 2).flatten(0, 1)
    own: Any = dist.new_subgroups_by_enumeration(members.tolist())[0]
    return own


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grads[0], ctx.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        whole = rows.new_empty(len(rows) * group.size(), *rows.shape[1:])
        dist.all_gather_single(whole, rows.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _ScatterSum.apply(grads[0], ctx.group), None


class _ScatterSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        own = rows.new_empty(len(rows) // group.size(), *rows.shape[1:])
        dist.reduce_scatter_single(own, rows.contiguous(), group=group)
        return own

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(grads[0], ctx.group), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(grads[0], *ctx.way_back), None, None, None


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result
