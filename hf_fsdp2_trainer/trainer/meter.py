"""What has happened since the last log line."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..data.types import IGNORE
from ..runtime import devices, ranks
from ..runtime.gpus import peak_flops

_COUNTS = ("examples", "tokens", "label_tokens")


class Meter:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._peak_flops = peak_flops(devices.device_name(device))
        self._step_loss = torch.zeros((), device=device)
        self.restart()

    def restart(self) -> None:
        self._own = dict.fromkeys(_COUNTS, 0.0)
        """Counts of this rank's batches, still to be summed over the ranks."""
        self._sums = dict.fromkeys((*_COUNTS, "loss", "steps", "skipped_steps"), 0.0)
        self._flops = self._spared = self._waited = self._untimed_tokens = 0.0
        self._since = time.perf_counter()

    def count_step(self, examples: int, tokens: int, label_tokens: int, flops: float) -> None:
        """Counts that are over all ranks already."""
        for name, count in zip(_COUNTS, (examples, tokens, label_tokens), strict=True):
            self._sums[name] += count
        self._flops += flops

    def count_spared(self, flops: float) -> None:
        """What `count_step` was told of, but this rank did not have to compute."""
        self._spared += flops

    def count_batch(self, batch: Mapping[str, Any], *, shifts: bool) -> None:
        tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor) and value.ndim}
        self._own["examples"] += len(next(iter(tensors.values()), ()))
        if (mask := tensors.get("attention_mask")) is not None and mask.ndim == 2:
            self._own["tokens"] += int(mask.count_nonzero())
        elif "input_ids" in tensors:
            self._own["tokens"] += tensors["input_ids"].numel()
        if (labels := tensors.get("labels")) is not None:
            self._own["label_tokens"] += int(((labels[..., 1:] if shifts else labels) != IGNORE).sum())

    def add_loss(self, loss: Tensor) -> None:
        self._step_loss = self._step_loss + loss

    def take_step_loss(self) -> Tensor:
        """This rank's loss in the step that is ending."""
        loss, self._step_loss = self._step_loss, torch.zeros_like(self._step_loss)
        return loss

    def end_step(self, loss: float | None) -> None:
        """`loss` is over all ranks, and None for a step that was skipped."""
        self._sums["skipped_steps" if loss is None else "steps"] += 1
        self._sums["loss"] += loss or 0.0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluation does not count against the speed of training."""
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def state(self) -> dict[str, float]:
        """The sums over all ranks. Collective."""
        *counts, spared = ranks.total([*self._own.values(), self._spared])
        for name, count in zip(_COUNTS, counts, strict=True):
            self._sums[name] += count
        self._flops -= spared
        self._own, self._spared = dict.fromkeys(_COUNTS, 0.0), 0.0
        return dict(self._sums)

    def restore(self, state: Mapping[str, float]) -> None:
        self.restart()
        self._sums.update(state)
        self._untimed_tokens = self._sums["tokens"]

    def read(self) -> dict[str, float]:
        """What a training line adds to the stock one. Starts the next line. Collective."""
        devices.synchronize(self._device)
        sums = self.state()
        allocated, reserved = devices.peak_memory(self._device)
        seconds, waited, most_allocated, most_reserved = ranks.largest(
            [time.perf_counter() - self._since, self._waited, allocated, reserved or 0]
        )
        line: dict[str, float] = {name: int(sums[name]) for name in _COUNTS}
        line["tokens_per_second"] = (sums["tokens"] - self._untimed_tokens) / seconds
        line["data_wait_share"] = waited / seconds
        line["peak_memory_bytes"] = int(most_allocated)
        if reserved is not None:
            line["peak_reserved_bytes"] = int(most_reserved)
        if self._peak_flops and self._flops:
            line["mfu"] = self._flops / seconds / ranks.world_size() / self._peak_flops
        if sums["skipped_steps"]:
            line["skipped_steps"] = int(sums["skipped_steps"])
            line["loss"] = sums["loss"] / sums["steps"] if sums["steps"] else float("nan")
        self.restart()
        return line
