"""Keeps what the backward pass needs in host memory.

Copies run on a stream of their own, beside the arithmetic. All device memory is taken and given back on the
compute stream, and only after that stream has waited for the copy. So there is no `record_stream`, and the
peak does not depend on how far the host runs ahead of the device.
"""

import functools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime.region import local

_SMALLEST = 4096  # bytes that are worth a copy
_IN_FLIGHT = 2  # copies to the host that the arithmetic may run ahead of


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    return module.Stream() if device.type == "cpu" else module.Stream(device)


def _copy_beside(target: torch.Tensor, source: torch.Tensor, device: torch.device) -> Any:
    """Copy once the work that is queued so far is done, and return the event that marks the end."""
    module, stream = torch.get_device_module(device), _copy_stream(device)
    stream.wait_stream(module.current_stream(device))
    with module.stream(stream):
        target.copy_(source, non_blocking=True)
    return stream.record_event()


def _wait(event: Any, device: torch.device) -> None:
    torch.get_device_module(device).current_stream(device).wait_event(event)


def host_buffer(like: torch.Tensor) -> torch.Tensor:
    """The planner counts what this function allocates as host memory."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=not like.is_cpu)


class _HostCopy:
    """One storage, on the host. Saved tensors that are views of it share the copy."""

    def __init__(self, flat: torch.Tensor, earlier: "_HostCopy | None") -> None:
        self._arrival: Any = None
        self._fetched: torch.Tensor | None = None
        self._earlier = weakref.ref(earlier) if earlier else None
        self.device = flat.device
        self._host = host_buffer(flat)
        self.departure = _copy_beside(self._host, flat, self.device)

    def _start_fetch(self) -> torch.Tensor:
        if self._fetched is None:
            self._fetched = torch.empty(self._host.shape, dtype=self._host.dtype, device=self.device)
            self._arrival = _copy_beside(self._fetched, self._host, self.device)
        return self._fetched

    def fetch(self) -> torch.Tensor:
        flat = self._start_fetch()
        # The backward pass asks for things in the reverse of the order in which they were saved.
        if earlier := self._earlier and self._earlier():
            earlier._start_fetch()
        _wait(self._arrival, self.device)
        return flat

    def __del__(self) -> None:
        if self._arrival is not None:  # it may have been fetched ahead and never asked for
            _wait(self._arrival, self.device)


class _Offloader:
    def __init__(self) -> None:
        self._leaving: deque[tuple[torch.Tensor, Any]] = deque()
        self._known = WeakIdKeyDictionary()
        self._last: _HostCopy | None = None
        self._weights = WeakIdKeyDictionary()

    def note_weights(self, block: nn.Module, args: Any) -> None:
        """Their storage is all that tells a rank's part of a split weight, or a compiled block's view of one."""
        for weight in block.parameters():
            self._weights[local(weight).untyped_storage()] = True

    def pack(self, tensor: torch.Tensor) -> Any:
        # Gathered weights are FSDP's to free and refill.
        weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if weight or tensor.layout != torch.strided or tensor.nbytes < _SMALLEST:
            return tensor.detach()
        storage, state = tensor.untyped_storage(), (tensor.dtype, tensor._version)
        if storage in self._weights:
            return tensor.detach()
        copies = self._known.setdefault(storage, weakref.WeakValueDictionary())
        if (parked := copies.get(state)) is None:
            flat = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            parked = copies[state] = self._last = _HostCopy(flat, self._last)
            self._leaving.append((flat, parked.departure))
            self._release(keep=_IN_FLIGHT)
        return parked, tensor.shape, tensor.stride(), tensor.storage_offset()

    @staticmethod
    def unpack(packed: Any) -> torch.Tensor:
        if isinstance(packed, torch.Tensor):
            return packed
        parked, *view = packed
        return parked.fetch().as_strided(*view)

    def _release(self, keep: int) -> None:
        while len(self._leaving) > keep:
            flat, departure = self._leaving.popleft()
            _wait(departure, flat.device)

    def close(self) -> None:
        self._release(keep=0)
        self._last = None


@contextmanager
def offloading(blocks: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Around a forward pass. Under activation checkpointing, what is saved, and so moved, is each block's input."""
    offloader = _Offloader()
    with ExitStack() as stack:
        stack.callback(offloader.close)
        for block in blocks:  # after FSDP's hook, which gathers the weights
            stack.enter_context(block.register_forward_pre_hook(offloader.note_weights))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(offloader.pack, offloader.unpack))
        yield
