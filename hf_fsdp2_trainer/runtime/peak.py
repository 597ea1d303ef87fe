"""The most memory that a stretch of work holds on a device, beyond what was held before it."""

import ctypes
import threading
from typing import Self

import torch

_SAMPLE_SECONDS = 0.002


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("arena", "ordblks", "smblks", "hblks", "mapped", "usmblks", "fsmblks", "used", "fordblks", "top")
    )


def can_measure(device: torch.device) -> bool:
    return device.type != "cpu" or hasattr(ctypes.CDLL(None), "mallinfo2")


class Peak:
    """A GPU's allocator keeps the count. On a CPU, a thread samples what malloc has handed out."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._done = device, threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self.bytes = self._most = 0

    def __enter__(self) -> Self:
        self._before = self._held()
        self.restart()
        if self._device.type == "cpu":
            self._sampler.start()
        return self

    def restart(self) -> None:
        """Forget the peak so far."""
        self._most = self._held()
        if self._device.type != "cpu":
            torch.get_device_module(self._device).reset_peak_memory_stats(self._device)

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._device.type == "cpu":
            self._sampler.join()
        else:
            self._most = torch.get_device_module(self._device).max_memory_allocated(self._device)
        self.bytes = self._most - self._before

    def _held(self) -> int:
        if self._device.type != "cpu":
            return torch.get_device_module(self._device).memory_allocated(self._device)
        info = ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo2", ctypes.CDLL(None)))()
        return info.mapped + info.used

    def _sample(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            self._most = max(self._held(), self._most)
