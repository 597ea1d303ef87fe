"""A sharded model's tensors, and moving their shards to and from rank 0.

They travel between hosts, point to point. That takes no device memory, and works with CPU offload.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ..runtime import activity, ranks
from ..runtime.region import Region, local
from .stored import Stored, corner, held, joined

T = TypeVar("T")

_DONE, _BUSY = -1, -2
_BUSY_SECONDS = 1.0


def reshard(model: nn.Module) -> None:
    """Drop what is gathered, so that `model.parameters()` are the shards again."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def model_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. Tied names give the same object."""
    reshard(model)  # a forward with no backward leaves the root gathered
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def distinct(tensors: Mapping[str, T]) -> dict[str, T]:
    """Each tied tensor once, under its first name."""
    first: dict[int, str] = {}
    return {name: value for name, value in tensors.items() if first.setdefault(id(value), name) == name}


def send(rows: torch.Tensor, to: int) -> None:
    if rows.numel():
        ranks.send(rows.cpu().contiguous().view(-1).view(torch.uint8), to)


def receive(shape: tuple[int, ...], dtype: torch.dtype, sender: int) -> torch.Tensor:
    rows = torch.empty(shape, dtype=dtype, device="cpu")
    if rows.numel():
        ranks.receive(rows.view(-1).view(torch.uint8), sender)
    return rows


def lend_to_main(tensors: Mapping[str, torch.Tensor], work: Callable[[dict[str, Stored]], T]) -> T:
    """Run `work` on rank 0, where it can read any rows of `tensors` while the other ranks serve them."""
    shards = list(distinct(tensors).values())
    regions = ranks.gather([Region.of(shard) for shard in shards])
    if ranks.rank() != 0:
        while (request := receive((3,), torch.int64, 0).tolist())[0] != _DONE:
            index, start, stop = request
            activity.note()
            if index != _BUSY:
                send(local(shards[index])[start:stop], 0)

    def tell_all(word: int) -> None:
        for other in range(1, len(regions)):
            send(torch.tensor([word, 0, 0]), other)

    told = time.monotonic()

    def shard_of(owner: int, index: int) -> Stored:
        shard, shape = shards[index], regions[owner][index].shape
        if owner == 0:
            return held(local(shard) if shard.ndim else local(shard)[0])

        def read(start: int, stop: int) -> torch.Tensor:
            send(torch.tensor([index, start, stop]), owner)
            return receive((stop - start, *shape[1:]), shard.dtype, owner)

        return Stored(shape, shard.dtype, read)

    def whole(index: int) -> Stored:
        owners = [(owner, theirs[index]) for owner, theirs in enumerate(regions) if theirs[index].replica == 0]
        stored = joined([(corner(at), shard_of(o, index).box(own)) for o, each in owners for at, own in each.boxes()])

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
