"""Which rows of a tensor a rank holds, and moving rows to and from rank 0.

Rows travel between hosts, point to point. That takes no device memory, and works with CPU offload.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from ..runtime import activity, ranks
from .stored import Stored, held, joined

T = TypeVar("T")

_DONE, _BUSY = -1, -2
_BUSY_SECONDS = 1.0


def model_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. Tied names give the same object."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # a forward with no backward leaves the root gathered
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def distinct(tensors: Mapping[str, T]) -> dict[str, T]:
    """Each tied tensor once, under its first name."""
    first: dict[int, str] = {}
    return {name: value for name, value in tensors.items() if first.setdefault(id(value), name) == name}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's rows, as a view."""
    with torch.no_grad():
        return torch.atleast_1d(tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The first row that this rank holds, and the one after its last. The last ranks may hold none."""
    start, stop = 0, tensor.shape[0] if tensor.ndim else 1
    if isinstance(tensor, DTensor):
        for axis, placement in enumerate(tensor.placements):
            if placement == Shard(0):
                each = -(-(stop - start) // tensor.device_mesh.size(axis))
                start = min(start + each * tensor.device_mesh.get_local_rank(axis), stop)
                stop = min(start + each, stop)
            elif not placement.is_replicate():
                raise NotImplementedError(f"only tensors sharded by rows are supported, not {placement}")
    return start, stop


def replica(tensor: torch.Tensor) -> tuple[int, int]:
    """Which of the ranks that hold the same rows this one is, and how many they are."""
    if not isinstance(tensor, DTensor):
        return ranks.rank(), ranks.world_size()
    index, count = 0, 1
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            size = tensor.device_mesh.size(axis)
            index, count = index * size + tensor.device_mesh.get_local_rank(axis), count * size
    return index, count


def send(rows: torch.Tensor, to: int) -> None:
    if rows.numel():
        dist.send(rows.cpu().contiguous().view(-1).view(torch.uint8), to, group=ranks.host_group())


def receive(shape: tuple[int, ...], dtype: torch.dtype, sender: int) -> torch.Tensor:
    rows = torch.empty(shape, dtype=dtype, device="cpu")
    if rows.numel():
        dist.recv(rows.view(-1).view(torch.uint8), sender, group=ranks.host_group())
    return rows


def lend_to_main(tensors: Mapping[str, torch.Tensor], work: Callable[[dict[str, Stored]], T]) -> T:
    """Run `work` on rank 0, where it can read any rows of `tensors` while the other ranks serve them."""
    shards = list(distinct(tensors).values())
    spans = ranks.gather([span(shard) if replica(shard)[0] == 0 else (0, 0) for shard in shards])
    if ranks.rank() != 0:
        while (request := receive((3,), torch.int64, 0).tolist())[0] != _DONE:
            index, start, stop = request
            activity.note()
            if index != _BUSY:
                send(local(shards[index])[start:stop], 0)

    def tell_all(word: int) -> None:
        for other in range(1, len(spans)):
            send(torch.tensor([word, 0, 0]), other)

    told = time.monotonic()

    def piece(index: int, owner: int, count: int) -> Stored:
        shard = shards[index]
        if owner == 0:
            return held(local(shard) if shard.ndim else shard)

        def read(start: int, stop: int) -> torch.Tensor:
            send(torch.tensor([index, start, stop]), owner)
            return receive((stop - start, *shard.shape[1:]), shard.dtype, owner)

        return Stored((count, *shard.shape[1:]), shard.dtype, read)

    def whole(index: int) -> Stored:
        owned = [(owner, *theirs[index]) for owner, theirs in enumerate(spans)]
        stored = joined([(a, piece(index, owner, b - a)) for owner, a, b in owned if b > a or owner == 0])

        def read(start: int, stop: int) -> torch.Tensor:
            nonlocal told
            if time.monotonic() - told > _BUSY_SECONDS:  # a replica is never asked for rows
                tell_all(_BUSY)
                told = time.monotonic()
            return stored.read(start, stop)

        return replace(stored, read=read)

    def borrow() -> T:
        try:
            stored = {id(shard): whole(index) for index, shard in enumerate(shards)}
            return work({name: stored[id(tensor)] for name, tensor in tensors.items()})
        finally:
            tell_all(_DONE)

    return ranks.on_main(borrow)
