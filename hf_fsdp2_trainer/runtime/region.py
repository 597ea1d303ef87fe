"""Where a rank's local tensor lies in the whole one, for any placement."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from . import ranks

Box = tuple[slice, ...]
Runs = tuple[range, ...]


@dataclass(frozen=True)
class Region:
    """The elements that one rank holds. A scalar counts as one row."""

    runs: tuple[Runs, ...]
    """For each dimension, the indices that are held, in their local order."""
    parts: tuple[int, ...]
    """For each dimension, a number that must divide it for the cuts to be even. 1 where it is not cut."""
    replica: int
    """Which of the ranks that hold these elements this one is."""
    replicas: int

    @staticmethod
    def of(tensor: torch.Tensor, shape: Sequence[int] | None = None) -> "Region":
        """This rank's part of `tensor`, or of a tensor of another `shape` that is placed like it.

        A plain tensor is the same on all ranks. So is a tensor on one slice of a mesh, on the other slices.
        """
        whole = tuple(tensor.shape if shape is None else shape) or (1,)
        if isinstance(tensor, DTensor):
            return _region(whole, tensor.placements, tensor.device_mesh, ranks.rank(), ranks.world_size())
        return _region(whole, (), None, ranks.rank(), ranks.world_size())

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the local tensor."""
        return tuple(sum(map(len, runs)) for runs in self.runs)

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Each box of elements: its place in the whole tensor, and in the local one. None for an empty shard."""

        def places(runs: Runs) -> list[tuple[slice, slice]]:
            ends = zip(runs, itertools.accumulate(map(len, runs)), strict=True)
            return [(slice(run.start, run.stop), slice(end - len(run), end)) for run, end in ends]

        for sides in itertools.product(*map(places, self.runs)):
            yield tuple(whole for whole, _ in sides), tuple(own for _, own in sides)


@functools.lru_cache(maxsize=1024)
def _region(shape: tuple[int, ...], placements: Any, mesh: DeviceMesh | None, rank: int, world_size: int) -> Region:
    runs: list[Runs] = [(range(size),) for size in shape]
    parts = [1] * len(shape)
    if mesh is None:
        return Region(tuple(runs), tuple(parts), rank, world_size)
    if mesh.get_coordinate() is None or any(placement.is_partial() for placement in placements):
        raise NotImplementedError(f"rank {rank} holds no final values of a tensor placed {placements} on {mesh}")
    replica, replicas = _slice_index(mesh, rank) if mesh.size() < world_size else 0, world_size // mesh.size()
    for axis, placement in enumerate(placements):
        size, place = mesh.size(axis), mesh.get_local_rank(axis)
        if placement.is_replicate() or size == 1 or not shape[placement.dim]:
            replica, replicas = replica * size + place, replicas * size
        else:
            # A strided shard is a chunk of each of the chunks that a later axis will make.
            dim, split = placement.dim, getattr(placement, "split_factor", 1)
            chunks = [_chunk(_chunk(runs[dim], split, index), size, place) for index in range(split)]
            runs[dim], parts[dim] = sum(chunks, ()), parts[dim] * size * split
    return Region(tuple(runs), tuple(parts), replica, replicas)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts: the last chunks may be short or empty."""
    each = -(-sum(map(len, runs)) // count)
    start, kept = each * index, []
    for run in runs:
        kept.append(run[max(start, 0) : max(start + each, 0)])
        start -= len(run)
    return tuple(run for run in kept if run)


def _slice_index(mesh: DeviceMesh, rank: int) -> int:
    """Which slice of a larger mesh this one is: the rank, counted without this mesh's axes."""
    groups = [sorted(dist.get_process_group_ranks(group)) for group in mesh.get_all_groups()]
    for stride, size in sorted(((each[1] - each[0], len(each)) for each in groups if len(each) > 1), reverse=True):
        rank = rank // (stride * size) * stride + rank % stride
    return rank


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, as a view."""
    with torch.no_grad():
        return torch.atleast_1d(tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def placed_like(tensor: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A tensor of this `shape`, placed like `tensor`, of which this rank holds `values`."""
    values = values if shape else values.reshape(())
    if isinstance(tensor, DTensor):
        whole = torch.empty(shape, device="meta")
        mesh, placements = tensor.device_mesh, tensor.placements
        values = DTensor.from_local(values, mesh, placements, shape=whole.shape, stride=whole.stride())
    return values.to(tensor.device)  # `from_local` moves them to the mesh's device, where offloaded shards are not
