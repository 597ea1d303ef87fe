"""The ranks that share the tokens of one micro-batch, and their collectives. Both are differentiable."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

from ..runtime.errors import UserError


def divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]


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
    def of(cls, size: int) -> Self:
        """Collective."""
        if (world_size := dist.get_world_size()) % size:
            *others, last = divisors(world_size)
            choices = f"{', '.join(map(str, others))} or {last}" if others else last
            raise UserError(
                f"sharding.context_parallel={size} does not divide the number of ranks, {world_size}.\n"
                f"Each group has that many ranks. Set it to {choices}, or use a multiple of {size} ranks."
            )
        return cls(size, dist.get_rank() % size, _subgroup(dist.group.WORLD, size)) if size > 1 else cls()

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the group, on each of its ranks. A loss that each then works out alike must be divided by `size`."""
        return _Sum.apply(tensor, self.group) if self.size > 1 else tensor

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """All-to-all. `sent` counts the rows for each rank in turn, and `received` those from each."""
        assert self.group is not None
        if torch.compiler.is_compiling():  # the one that the compiler knows, and keeps in order
            return all_to_all_single_autograd(rows.contiguous(), list(received), list(sent), self.group)
        return _Exchange.apply(rows, list(sent), list(received), self.group)


ALONE = ContextGroup()


@functools.lru_cache(maxsize=4)  # each new group would keep a communicator, and its buffers, for good
def _subgroup(world: Any, size: int) -> dist.ProcessGroup:
    """A group of its own even if it has all ranks: an exchange must not queue behind FSDP's prefetching."""
    return dist.new_subgroups(size)[0]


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
