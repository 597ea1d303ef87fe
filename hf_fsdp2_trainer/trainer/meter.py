"""What has happened since the last log line."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..data.batch.loader import Step
from ..data.types import IGNORE
from ..parallel.layout import Layout
from ..runtime import devices, ranks
from ..runtime.gpus import peak_flops
from ..step.runner import add_to

_COUNTS = ("examples", "tokens", "label_tokens")
_SUMS = (*_COUNTS, "loss", "steps", "skipped_steps")


class Meter:
    def __init__(self, layout: Layout) -> None:
        self._device, self._world_size, self._rank = layout.device, layout.world_size, layout.rank
        self._peak_flops = peak_flops(devices.device_name(layout.device))
        self._step_loss = torch.zeros((), device=layout.device)
        self._step_metrics: dict[str, Tensor] = {}
        self._line: dict[str, float] = {}
        self.restart()

    def restart(self) -> None:
        self.skipped_in_a_row = 0
        self._begin_line()

    def _begin_line(self) -> None:
        self._own = dict.fromkeys(_COUNTS, 0.0)
        """Counts of this rank's batches, still to be summed over the ranks."""
        self._metrics: dict[str, Tensor] = {}
        """The same for the objective's metrics."""
        self._sums = dict.fromkeys(_SUMS, 0.0)
        self._flops = self._spared = self._waited = self._untimed_tokens = 0.0
        self._since = time.perf_counter()

    def count_step(self, step: Step, flops: float, spared: float, metrics: dict[str, Tensor]) -> None:
        """`flops` is over all ranks. `spared` is the part of them that this rank's shared prefixes save."""
        for name in _COUNTS:
            self._sums[name] += getattr(step, name)
        self._flops, self._spared, self._step_metrics = self._flops + flops, self._spared + spared, metrics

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
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if loss is None else 0
        self._sums["skipped_steps" if loss is None else "steps"] += 1
        if loss is not None:
            self._sums["loss"] += loss
            add_to(self._metrics, self._step_metrics, 1 / self._world_size)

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

    def _summed(self) -> dict[str, float]:
        own = self._own | {name: value.item() for name, value in self._metrics.items()}
        *totals, spared = ranks.total([*own.values(), self._spared])
        for name, total in zip(own, totals, strict=True):
            self._sums[name] = self._sums.get(name, 0.0) + total
        self._flops -= spared
        self._own, self._metrics, self._spared = dict.fromkeys(_COUNTS, 0.0), {}, 0.0
        return dict(self._sums)

    def state(self) -> dict[str, Any]:
        """For a checkpoint. Collective."""
        return {"meter": self._summed(), "skipped_in_a_row": self.skipped_in_a_row}

    def restore(self, saved: Mapping[str, Any], unlogged_loss: Tensor) -> float:
        """From `state.json`, so that the next line covers what it would have. Returns the mean unlogged loss."""
        self._begin_line()
        self._sums.update(saved["carried"]["meter"])
        self._untimed_tokens, self.skipped_in_a_row = self._sums["tokens"], saved["carried"]["skipped_in_a_row"]
        losses = saved["unlogged_loss"]
        mean = sum(losses) / len(losses)
        unlogged_loss.fill_(losses[self._rank] if len(losses) == self._world_size else mean)
        return mean

    def end_line(self) -> None:
        """Work out what a training line adds to the stock one. Collective."""
        devices.synchronize(self._device)
        sums = self._summed()
        allocated, reserved = devices.peak_memory(self._device)
        seconds, waited, most_allocated, most_reserved = ranks.largest(
            [time.perf_counter() - self._since, self._waited, allocated, reserved or 0]
        )
        line: dict[str, float] = {name: int(sums[name]) for name in _COUNTS}
        line |= {name: total / sums["steps"] for name, total in sums.items() if name not in _SUMS}
        line["tokens_per_second"] = (sums["tokens"] - self._untimed_tokens) / seconds
        line["data_wait_share"] = waited / seconds
        line["peak_memory_bytes"] = int(most_allocated)
        if reserved is not None:
            line["peak_reserved_bytes"] = int(most_reserved)
        if self._peak_flops and self._flops:
            line["mfu"] = self._flops / seconds / self._world_size / self._peak_flops
        if sums["skipped_steps"]:
            line["skipped_steps"] = int(sums["skipped_steps"])
            line["loss"] = sums["loss"] / sums["steps"] if sums["steps"] else float("nan")
        self._line = line
        self._begin_line()

    def take_line(self) -> dict[str, float]:
        line, self._line = self._line, {}
        return line
