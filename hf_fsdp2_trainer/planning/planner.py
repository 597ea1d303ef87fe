"""From a trace to an answer."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..runtime.errors import UserError
from ..runtime.gpus import GPUS, Gpu
from .job import Job
from .speed import Batch, Speed, estimate
from .timeline import ACTIVATIONS, ALL_TO_ALL, peak, rise
from .trace import Trace, trace

GIB = 2**30

# What no trace can see. These are allowances, not measurements.
CONTEXT_BYTES = 1 * GIB
"""The CUDA context, loaded kernels and cuBLAS workspaces."""
NCCL_BYTES = 2 * GIB
FRAGMENTATION = 0.05
"""Of the peak: what the allocator has reserved and can't use."""
PROCESS_BYTES = 4 * GIB
"""On the host, for each rank: Python, the CUDA libraries and the loader."""
_BY_RING, _TENSOR = ("all_gather", "reduce_scatter"), "tensor_parallel"
_SAVE_SHARE = 0.8  # of the host's free memory, which the trainer will take for a save's copy
LONGEST_SHARE = 3 / 4
"""Of `max_length`: what the longest example of a step is taken to have, where `batch_tokens` sets the batch."""


@dataclass(frozen=True)
class Plan:
    job: Job
    trace: Trace
    overrides: dict[str, Any] = field(default_factory=dict)
    """What a search changed in the recipe."""

    @classmethod
    def of(cls, job: Job) -> "Plan":
        if job.sharding.fp8 and (card := job.hardware.card) and not card.fp8_flops:
            remedy = "Set it to false" if isinstance(job.hardware.gpu, str) else "Add fp8_tflops to its rates"
            raise UserError(
                f"sharding.fp8 can't be used on hardware.gpu ({job.hardware.gpu_name}), which has no float8.\n"
                f"{remedy}, or name a newer card."
            )
        return cls(job, trace(job))

    @cached_property
    def reference(self) -> Trace | None:
        """Of DPO's reference pass."""
        return trace(self.job.of_reference(), scoring=True) if self.job.objective.name == "dpo" else None

    @cached_property
    def balanced(self) -> Trace:
        """For the speed. Tokens travel as far as in `trace`, but every rank's experts have the same work."""
        return trace(self.job, load=1) if self.job.sharding.expert_parallel > 1 else self.trace

    @cached_property
    def balanced_reference(self) -> Trace | None:
        divided = self.reference and self.job.sharding.expert_parallel > 1
        return trace(self.job.of_reference(), scoring=True, load=1) if divided else self.reference

    def _peak(self, *, on_host: bool) -> dict[str, int]:
        """Another model as the reference has the memory to itself, and may need more than training does."""
        traces = filter(None, [self.trace, self.reference if self.job.objective.reference else None])
        return max((peak(each.spans, on_host=on_host) for each in traces), key=lambda kinds: sum(kinds.values()))

    @cached_property
    def breakdown(self) -> dict[str, int]:
        return self._peak(on_host=False)

    @property
    def peak_bytes(self) -> int:
        return sum(self.breakdown.values())

    @property
    def block_bytes(self) -> int:
        """The most that one block adds to the activations at any moment."""
        return max((rise(span, ACTIVATIONS) for span in self.trace.spans if span.in_block), default=0)

    @property
    def reserve_bytes(self) -> int:
        return CONTEXT_BYTES + NCCL_BYTES * (self.job.hardware.gpus > 1) + int(FRAGMENTATION * self.peak_bytes)

    @property
    def spare_bytes(self) -> int:
        """On one GPU. Negative when it does not fit."""
        return self.job.hardware.memory_bytes - self.peak_bytes - self.reserve_bytes

    @cached_property
    def node_bytes(self) -> int:
        """Host memory for all the ranks of a node, while no save is running."""
        return (PROCESS_BYTES + sum(self._peak(on_host=True).values())) * self.job.hardware.ranks_per_node

    @property
    def save_bytes(self) -> int:
        """One rank's copy of its part of a checkpoint, which is written in the background."""
        saves = self.job.value("training.save_strategy") != "no"
        return self.trace.checkpoint_bytes // self.job.hardware.gpus if saves else 0

    @property
    def host_bytes(self) -> int:
        return self.node_bytes // self.job.hardware.ranks_per_node + self.save_bytes

    @property
    def fits_host(self) -> bool:
        """With no room for a save's copy, the trainer waits for the save instead. So that is not needed."""
        return self.node_bytes <= (self.job.hardware.host_memory_bytes or math.inf)

    @property
    def saves_in_background(self) -> bool:
        free = (self.job.hardware.host_memory_bytes or math.inf) - self.node_bytes
        return self.save_bytes * self.job.hardware.ranks_per_node <= _SAVE_SHARE * free

    @property
    def fits(self) -> bool:
        return self.spare_bytes >= 0 and self.fits_host

    @property
    def batch(self) -> Batch:
        """With no data to look at, a `batch_size` counts the longest examples."""
        data, longest = self.job.data, self.job.longest
        count, length = (data.batch_size, longest) if data.batch_size else (data.batch_tokens or 0, 1)
        # An example is not divided among groups, so a step lasts at least as long as its longest.
        fullest = max(math.ceil(count / self.groups) * length, min(count * length, int(LONGEST_SHARE * longest)))
        passes = math.ceil(fullest / self.trace.tokens)
        return Batch(count * length, passes, fullest / passes / self.trace.tokens)

    @property
    def groups(self) -> int:
        """How many micro-batches run at a time."""
        return self.job.hardware.gpus // self.job.sharding.group_size

    @property
    def busy_groups(self) -> float:
        """How many of them a step has work for. It may be more than there are."""
        data = self.job.data
        return data.batch_size or max(1, (data.batch_tokens or 0) / (LONGEST_SHARE * self.job.longest))

    @property
    def traffic(self) -> dict[str, int]:
        """Bytes that one GPU sends in a step, by collective, and that it exchanges with the host.

        A tensor group's all-gathers and reduce-scatters are counted apart from FSDP's.
        """
        sent: Counter[str] = Counter()
        batch = self.batch
        for span in self.trace.spans:
            for transfer, count in span.work.sent.items():
                name = _TENSOR if transfer.blocking and transfer.name in _BY_RING else transfer.name
                sent[name] += int(count * batch.runs(span) * (batch.fill if transfer.blocking else 1))
            sent["host"] += int(span.work.link_bytes * batch.runs(span))
        return {name: sent[name] for name in (*_BY_RING, "all_reduce", ALL_TO_ALL, _TENSOR, "host")}

    def speed(self, gpu: Gpu | None = None, batch: Batch | None = None, trace: Trace | None = None) -> Speed:
        """On the job's GPU. Settings for a job that names none are ranked on an H100."""
        hardware, trace = self.job.hardware, trace or self.balanced
        gpu = gpu or hardware.card or GPUS["H100"]
        return estimate(trace.spans, batch or self.batch, hardware, gpu, compiled=trace.compiled)
