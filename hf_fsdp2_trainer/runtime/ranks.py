"""Agreement between ranks, on the host. Everything here also works with no process group."""

import contextlib
import functools
import os
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from .errors import UserError
from .heartbeat import waiting

T = TypeVar("T")

# Downloads and tokenising take as long as they take. The heartbeat ends a wait for a rank that is lost.
_PATIENCE = timedelta(days=7)
_ARRIVAL = "HF_FSDP2_ARRIVAL_TIMEOUT"
_LONGEST_TIMEOUT = 10**9
"""Seconds. torch counts in nanoseconds, which overflow soon after."""

_visits: Counter[str] = Counter()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@functools.lru_cache(maxsize=1)
def _host_group_of(world: dist.ProcessGroup | None) -> Any:
    with waiting():
        return dist.new_group(backend="gloo", timeout=_PATIENCE)


def host_group() -> dist.ProcessGroup:
    """A gloo group of all ranks, for the main thread. Using it never waits for the device.

    Use it inside `waiting()`, since it has no time limit to speak of.
    """
    return _host_group_of(dist.group.WORLD)


def is_alone() -> bool:
    return world_size() == 1 or dist.get_backend() == "fake"


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if is_alone():
        return [value]
    values: list[Any] = [None] * world_size()
    with waiting():
        dist.all_gather_object(values, value, group=host_group())
    return values


def _broadcast(value: T, sender: int) -> T:
    """A gather would give each rank room for the largest value once for every rank."""
    if is_alone():
        return value
    values = [value]
    with waiting():
        dist.broadcast_object_list(values, src=sender, group=host_group())
    return values[0]


def scatter(values: list[T]) -> T:
    """This rank's entry in rank 0's list."""
    if is_alone():
        return values[0]
    own: list[Any] = [None]
    with waiting():
        dist.scatter_object_list(own, values if rank() == 0 else None, src=0, group=host_group())
    return own[0]


def _reduce(numbers: Sequence[float], op: dist.ReduceOp.RedOpType) -> list[float]:
    if is_alone():
        return list(numbers)
    tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    with waiting():
        dist.all_reduce(tensor, op, group=host_group())
    return tensor.tolist()


total = functools.partial(_reduce, op=dist.ReduceOp.SUM)
largest = functools.partial(_reduce, op=dist.ReduceOp.MAX)


def send(tensor: torch.Tensor, *receivers: int) -> None:
    with waiting():
        for sent in [dist.isend(tensor, receiver, group=host_group()) for receiver in receivers]:
            assert sent is not None
            sent.wait()


def receive(tensor: torch.Tensor, sender: int) -> None:
    """Fill `tensor` with what `sender` sends."""
    with waiting():
        dist.recv(tensor, sender, group=host_group())


def barrier() -> None:
    total([0])


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"rank {rank()} failed: {type(error).__name__}: {error}")


def together(work: Callable[[], T]) -> T:
    """Run `work`, which has no collective in it, on every rank. If it raises on one, it raises on all."""
    try:
        result = work()
    except Exception as error:
        _first_error(_portable(error))
        raise
    if (theirs := _first_error(None)) is not None:
        raise theirs
    return result


def _first_error(own: Exception | None) -> Exception | None:
    """That of the lowest rank which has one. If none has, only one number travels."""
    (from_the_end,) = largest([0 if own is None else world_size() - rank()])
    return _broadcast(own, world_size() - int(from_the_end)) if from_the_end else None


def on_main(work: Callable[[], T]) -> T:
    """Run `work` on rank 0. Every rank gets its result or its error."""
    return _broadcast(together(lambda: work() if rank() == 0 else cast(T, None)), 0)


def check_timeout(seconds: float) -> None:
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise UserError(
            f"training.ddp_timeout is {seconds}. Set it to the seconds that a rank may wait for another, from 1 to "
            f"{_LONGEST_TIMEOUT:,}. The default is 1800."
        )


def arrival_timeout() -> float:
    """How many seconds after rank 0 the other ranks may get to a call that needs them all."""
    text = os.environ.get(_ARRIVAL, "").strip() or "30"
    with contextlib.suppress(ValueError):
        if 0.001 <= float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    raise UserError(f"{_ARRIVAL} is {text!r}. Set it to a number of seconds above 0, such as 300.")


def expect_everyone(action: str, seconds: float | None = None) -> None:
    """Fail, where a collective would hang, if rank 0 is the only one to get here.

    The other ranks wait for rank 0 as long as it takes, since scripts often give it extra work.
    """
    if is_alone():
        return
    store = dist.distributed_c10d._get_default_store()
    key, seconds = f"hf_fsdp2/{action}/{_visits[action]}", seconds or arrival_timeout()
    if rank() != 0:
        if store.add(f"{key}/arrived", 1) == world_size() - 1:
            store.set(key, "all")
    else:
        try:
            store.wait([key], timedelta(seconds=seconds))
        except dist.DistError:
            raise UserError(
                f"{action} was called on rank 0, and {seconds:g} s later not on all other ranks. Each rank "
                "holds only a slice of the weights, so all must take part.\n"
                "Call it on every rank, outside any `if rank == 0`. Only rank 0 need use the result.\n"
                f"If the others are only late, set {_ARRIVAL} to more seconds."
            ) from None
    _visits[action] += 1
